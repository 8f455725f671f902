"""Whether predicted risks are the right size, from a score table (see `life_table`) and its groups' predictions."""

from collections.abc import Sequence
from math import pi, sqrt

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import brentq
from torch import Tensor

from surlon.survival.metrics.groups import quantile_labels
from surlon.survival.metrics.intervals import Z, wilson
from surlon.survival.metrics.life_table import (
    EVENT,
    at_risk,
    censoring_survival,
    greenwood_variance,
    is_known,
    kaplan_meier,
)
from surlon.survival.metrics.results import CalibrationGroup

_MAX_GROUPS = 10
_PATIENTS_IN_GROUP = 30
_LARGEST_LOG_HAZARD_RATIO = 300.0


def observed_risk(table: Tensor, last: int) -> Tensor:
    """1 − S(t), by Kaplan-Meier over all groups."""
    return 1 - kaplan_meier(table.sum(0))[last]


def observed_over_expected(table: Tensor, last: int, predicted: Tensor) -> Tensor:
    """The Kaplan-Meier risk over the mean predicted risk. `predicted` is each group's mean."""
    sizes = table.sum((1, 2))
    return observed_risk(table, last) * sizes.sum() / (sizes @ predicted)


def reference_brier(table: Tensor, last: int) -> Tensor:
    """The Brier score of predicting the cohort's Kaplan-Meier survival for everyone, with the model's weights."""
    pooled = table.sum(0)
    survival, followed = kaplan_meier(pooled)[last], censoring_survival(pooled)[: last + 1]
    cases, controls = (pooled[: last + 1, EVENT] / followed).sum(), pooled[last + 1 :].sum() / followed[-1]
    return (survival**2 * cases + (1 - survival) ** 2 * controls) / pooled.sum()


def calibration_slope(table: Tensor, last: int, log_hazard: NDArray[np.float64]) -> tuple[float, float] | None:
    """The Cox coefficient of each group's mean log(−log S(t)), with follow-up cut at t, and its standard error.

    1 is ideal; less means that predictions are too extreme. Ties follow Efron. None if the likelihood has no maximum.
    Van Houwelingen, Statistics in Medicine 2000.
    """
    if (spread := np.ptp(log_hazard)) < 1e-8:
        return None
    x = (log_hazard - log_hazard.mean()) / spread
    events, risk_sets = table[:, : last + 1, EVENT].numpy(), at_risk(table)[:, : last + 1].numpy()
    tied = events.sum(0).round().astype(np.int64)
    interval = np.repeat(np.arange(last + 1), tied)
    already_gone = (np.arange(len(interval)) - (tied.cumsum() - tied)[interval]) / tied[interval]
    observed = x @ events.sum(1)

    def score_and_information(slope: float) -> tuple[float, float]:
        moments = np.exp(slope * x) * x ** np.arange(3)[:, None]
        total, first, second = (moments @ risk_sets)[:, interval] - already_gone * (moments @ events)[:, interval]
        return observed - (first / total).sum(), (second / total - (first / total) ** 2).sum()

    limit = _LARGEST_LOG_HAZARD_RATIO
    if score_and_information(-limit)[0] < 1e-6 or score_and_information(limit)[0] > -1e-6:
        return None
    slope = brentq(lambda slope: score_and_information(slope)[0], -limit, limit, xtol=1e-8)
    return slope / spread, score_and_information(slope)[1] ** -0.5 / spread


def join_groups(table: Tensor, parts: int) -> tuple[NDArray[np.int64], Tensor]:
    """The quantile labels that occur, and a matrix that adds the score groups up into them."""
    labels = quantile_labels(table.sum((1, 2)).numpy(), parts)
    return np.unique(labels), torch.from_numpy(np.unique(labels)[:, None] == labels).double()


def _parts(patients: float) -> int:
    return int(np.clip(patients // _PATIENTS_IN_GROUP, 1, _MAX_GROUPS))


def calibration_groups(
    table: Tensor, last: int, predicted: Tensor, landmark: float, horizon: float
) -> list[CalibrationGroup]:
    """Up to ten groups by predicted risk. One whose follow-up ends before the horizon has no risk, and is left out."""
    _, join = join_groups(table, _parts(table.sum().item()))
    joined = torch.tensordot(join, table, 1)
    sizes = joined.sum((1, 2))
    columns = (
        sizes,
        join @ (table.sum((1, 2)) * predicted) / sizes,
        1 - kaplan_meier(joined)[:, last],
        greenwood_variance(joined)[:, last].sqrt(),
        joined[:, last:].sum((1, 2)) + joined[:, :last, EVENT].sum(1),
    )
    return [_group(landmark, horizon, *row) for row in torch.stack(columns, 1)[is_known(joined)[:, last]].tolist()]


def _group(
    landmark: float, horizon: float, patients: float, predicted: float, observed: float, error: float, known: float
) -> CalibrationGroup:
    lower, upper = wilson(observed, error, round(known))
    return CalibrationGroup(
        landmark=landmark,
        horizon=horizon,
        patients=round(patients),
        predicted=predicted,
        observed=observed,
        standard_error=error,
        lower=min(lower, observed),
        upper=max(upper, observed),
    )


def pool_groups(groups: Sequence[CalibrationGroup]) -> list[CalibrationGroup]:
    """The groups of several test sets at one landmark and horizon, as up to ten groups by predicted risk."""
    rows = sorted((group.predicted, group.observed, group.standard_error, group.patients) for group in groups)
    predicted, observed, error, sizes = np.array(rows).T
    labels = quantile_labels(sizes, _parts(sizes.sum()))
    pooled = []
    for label in np.unique(labels):
        patients = sizes[labels == label].sum()
        weight = sizes * (labels == label) / patients
        means = weight @ predicted, min(weight @ observed, 1.0), float(np.linalg.norm(weight * error))
        pooled.append(_group(groups[0].landmark, groups[0].horizon, patients, *means, patients))
    return pooled


def calibration_error(groups: Sequence[CalibrationGroup]) -> tuple[float, float, float]:
    """Σ_g (n_g / n) |observed_g − predicted_g|, with its lower and upper bound.

    Noise alone adds up to Σ_g (n_g / n) σ_g √(2/π) to the estimate and never lowers it on average, so the lower
    bound gives that back. σ_g is read from the width of the group's interval, which stays open at 0 and 1.
    """
    weight = np.array([group.patients for group in groups]) / sum(group.patients for group in groups)
    noise = weight * [(group.upper - group.lower) / (2 * Z) for group in groups]
    value = float(weight @ [abs(group.observed - group.predicted) for group in groups])
    reach = Z * float(np.linalg.norm(noise))
    return value, max(0.0, value - noise.sum() * sqrt(2 / pi) - reach), min(1.0, value + reach)
