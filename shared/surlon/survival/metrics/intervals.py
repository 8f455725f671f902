"""Standard errors from counts, and 95% intervals from standard errors."""

from collections.abc import Callable
from math import exp, sqrt

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from surlon.survival.metrics.results import Estimate

_UPPER_TAIL = 0.975
Z = float(ndtri(_UPPER_TAIL))


def jackknife(statistic: Callable[[Tensor], Tensor], counts: Tensor) -> tuple[float, float]:
    """A statistic θ of disjoint counts n_c, and its standard error √Σ_c n_c (∂θ/∂n_c − its mean)².

    This is the infinitesimal jackknife (Jaeckel 1972): what resampling the patients gives to first order, for one
    backward pass. It includes the error of the censoring weights.
    """
    with torch.enable_grad():
        cells = counts.detach().requires_grad_()
        value = statistic(cells)
        (influence,) = torch.autograd.grad(value, cells)
    influence = influence - (counts * influence).sum() / counts.sum()
    return value.item(), (counts * influence**2).sum().sqrt().item()


def wilson(value: float, standard_error: float, support: int, quantile: float = Z) -> tuple[float, float]:
    """Wilson's interval for a proportion, with the number of trials that would give this standard error.

    At 0 or 1 the standard error is zero and says nothing, so `support` is the number of trials.
    """
    spread = value * (1 - value)
    pull = (quantile * standard_error) ** 2 / spread if spread > 1e-12 else Z**2 / support
    reach = sqrt(pull * max(spread, 0) + pull**2 / 4)
    return max(0.0, (value + pull / 2 - reach) / (1 + pull)), min(1.0, (value + pull / 2 + reach) / (1 + pull))


def with_interval(row: Estimate) -> Estimate:
    """`row` with bounds from its standard error: Student's t on the metric's own scale."""
    if row.value is None or row.standard_error is None:
        return row
    if row.support < 2:
        return row.noting("too few events or survivors for an interval")
    value, error, quantile = row.value, row.standard_error, float(stdtrit(row.support - 1, _UPPER_TAIL))
    if row.metric == "calibration_slope":
        lower, upper = value - quantile * error, value + quantile * error
    elif row.metric == "observed_over_expected":
        lower, upper = value * exp(-quantile * error / value), value * exp(quantile * error / value)
    elif value > 1:  # Weighting can lift a very poor Brier score above 1.
        lower, upper = max(0.0, value - quantile * error), value + quantile * error
    else:
        lower, upper = wilson(value, error, row.support, quantile)
    return row.replace(lower=min(lower, value), upper=max(upper, value))
