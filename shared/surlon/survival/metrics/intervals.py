"""Standard errors from counts, and 95% intervals from standard errors."""

from collections.abc import Callable
from math import exp, sqrt
from typing import TypeVar

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from surlon.survival.metrics.life_table import ENTERED, at_risk, exits, has_entry, share
from surlon.survival.metrics.results import Decision, Figure

Row = TypeVar("Row", bound=Figure)
_UPPER_TAIL = 0.975
Z = float(ndtri(_UPPER_TAIL))


def jackknife(statistic: Callable[[Tensor], Tensor], table: Tensor) -> tuple[float, float]:
    """A statistic θ of a score table, and its standard error √Σ_i (∂θ/∂(patient i's weight) − its mean)².

    This is the infinitesimal jackknife (Jaeckel 1972): what resampling the patients gives to first order, for one
    backward pass. It includes the error of the weights for censoring and entry.
    """
    value, total, squares = _influence(statistic, table)
    return value.item(), sqrt(max((squares.sum() - total.sum() ** 2 / exits(table).sum()).item(), 0))


def jackknife_by_group(statistic: Callable[[Tensor], Tensor], table: Tensor) -> tuple[Tensor, Tensor]:
    """`jackknife` of (groups,) statistics that each read only their own group."""
    values, total, squares = _influence(statistic, table)
    return values, (squares - share(total**2, exits(table).sum(1))).clamp(min=0).sqrt()


def _influence(statistic: Callable[[Tensor], Tensor], table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The statistic, and (groups,) the sum and the sum of squares of the patients' influences on it."""
    with torch.enable_grad():
        cells = table.detach().requires_grad_()
        value = statistic(cells)
        (influence,) = torch.autograd.grad(value.sum(), cells)
    summed = table * influence
    squares = (summed * influence).sum((1, 2))
    if has_entry(table):
        squares += 2 * (_mean_at_risk(table, summed[..., ENTERED]) * exits(summed)).sum(1)
    return value.detach(), summed.sum((1, 2)), squares


def _mean_at_risk(table: Tensor, entering: Tensor) -> Tensor:
    """(groups, intervals) the mean, over each risk set, of what patients bring on `entering`.

    A late entrant is in two cells, and the table does not say which entry goes with which exit. As in Greenwood's
    formula, anyone in a group's risk set is taken to be as likely to leave as any other.
    """
    risk_set = at_risk(table)
    mean, carried = share(entering, risk_set), share(risk_set - table[..., ENTERED], risk_set)
    # mean[k] += carried[k] · mean[k − 1], in steps that double.
    for step in (2**power for power in range((table.shape[1] - 1).bit_length())):
        mean[:, step:] += carried[:, step:] * mean[:, :-step]
        carried[:, step:] = carried[:, step:] * carried[:, :-step]
    return mean


def wilson(value: float, standard_error: float, support: int, quantile: float = Z) -> tuple[float, float]:
    """Wilson's interval for a proportion, with the number of trials that would give this standard error.

    At 0 or 1 the standard error is zero and says nothing, so `support` is the number of trials.
    """
    spread = value * (1 - value)
    pull = (quantile * standard_error) ** 2 / spread if spread > 1e-12 else Z**2 / support
    reach = sqrt(pull * max(spread, 0) + pull**2 / 4)
    return max(0.0, (value + pull / 2 - reach) / (1 + pull)), min(1.0, (value + pull / 2 + reach) / (1 + pull))


def with_value(row: Row, value: float, error: float, support: int, note: str = "") -> Row:
    return with_interval(row.replace(value=float(value), standard_error=float(error), support=support, note=note))


def with_interval(row: Row) -> Row:
    """`row` with bounds from its standard error: Student's t on the metric's own scale."""
    if row.value is None or row.standard_error is None:
        return row
    if row.support < 2:
        return row.noting("too few events or survivors for an interval")
    value, error, quantile = row.value, row.standard_error, float(stdtrit(row.support - 1, _UPPER_TAIL))
    if row.metric == "calibration_slope":
        lower, upper = value - quantile * error, value + quantile * error
    elif row.metric.endswith("observed_over_expected"):
        lower, upper = (value * exp(side * quantile * error / value) if value else 0.0 for side in (-1, 1))
    elif row.metric == "scaled_brier":
        lower, upper = value - quantile * error, min(value + quantile * error, 1.0)
    elif isinstance(row, Decision) and row.metric.startswith("net_benefit"):
        # On this scale it lies between 0 and 1, and that of treating everyone is the observed risk.
        least, scale = row.threshold, 1 - row.threshold
        bounds = wilson(least + scale * value, scale * error, row.support, quantile)
        lower, upper = ((bound - least) / scale for bound in bounds)
    else:
        lower, upper = wilson(value, error, row.support, quantile)
    return row.replace(lower=min(lower, value), upper=max(upper, value))
