"""Whether predicted risks are the right size, from a score table (see `life_table`) and its groups' predictions."""

from collections.abc import Sequence
from math import pi

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr
from torch import Tensor

from surlon.survival.metrics.groups import quantile_labels
from surlon.survival.metrics.intervals import Z, jackknife_by_group, wilson
from surlon.survival.metrics.life_table import (
    EVENT,
    aalen_johansen,
    exits,
    has_entry,
    is_known,
    outcomes_known,
    represented,
    share,
)
from surlon.survival.metrics.results import CalibrationGroup

_MAX_GROUPS = 10
_PATIENTS_IN_GROUP = 30
_ERRORS_TRIED = 2000


def observed_risk(table: Tensor, last: int, column: int = EVENT) -> Tensor:
    """The Aalen-Johansen risk over all groups."""
    return aalen_johansen(table.sum(0), column)[last]


def expected_risk(table: Tensor, last: int, predicted: Tensor) -> Tensor:
    """The mean predicted risk. `predicted` is each group's mean."""
    sizes = represented(table, last)
    return sizes @ predicted / sizes.sum()


def observed_over_expected(table: Tensor, last: int, predicted: Tensor, column: int = EVENT) -> Tensor:
    return observed_risk(table, last, column) / expected_risk(table, last, predicted)


def join_groups(table: Tensor, parts: int) -> tuple[NDArray[np.int64], Tensor]:
    """The quantile labels that occur, and a matrix that adds the score groups up into them."""
    labels = quantile_labels(exits(table).sum(1).numpy(), parts)
    return np.unique(labels), torch.from_numpy(np.unique(labels)[:, None] == labels).double()


def _parts(patients: float) -> int:
    return int(np.clip(patients // _PATIENTS_IN_GROUP, 1, _MAX_GROUPS))


def calibration_groups(
    table: Tensor, last: int, predicted: Tensor, landmark: float, horizon: float
) -> list[CalibrationGroup]:
    """Up to ten groups by predicted risk. One whose follow-up ends before the horizon has no risk, and is left out."""
    _, join = join_groups(table, _parts(exits(table).sum().item()))
    joined, sizes = torch.tensordot(join, table, 1), represented(table, last)
    columns = (
        exits(joined).sum(1),
        share(join @ (sizes * predicted), join @ sizes),
        *jackknife_by_group(lambda counts: aalen_johansen(counts)[:, last], joined),
        outcomes_known(joined, last),
        join @ sizes,
    )
    rows = torch.stack(columns, 1)[is_known(joined)[:, last] & (columns[-1] > 0)].tolist()
    return [_group(landmark, horizon, row[:-1], row[-1] if has_entry(table) else None) for row in rows]


def _group(landmark: float, horizon: float, figures: Sequence[float], stands_for: float | None) -> CalibrationGroup:
    patients, predicted, observed, error, known = figures
    lower, upper = wilson(observed, error, max(round(known), 1))
    return CalibrationGroup(
        landmark=landmark,
        horizon=horizon,
        patients=round(patients),
        predicted=predicted,
        observed=observed,
        standard_error=error,
        lower=min(lower, observed),
        upper=max(upper, observed),
        represented=stands_for,
    )


def pool_groups(groups: Sequence[CalibrationGroup]) -> list[CalibrationGroup]:
    """The groups of several test sets at one landmark and horizon, as up to ten groups by predicted risk."""
    rows = sorted((each.predicted, each.observed, each.standard_error, each.patients, each.weight) for each in groups)
    predicted, observed, error, sizes, weights = np.array(rows).T
    labels, weighted = quantile_labels(sizes, _parts(sizes.sum())), (weights != sizes).any()
    pooled = []
    for members in np.unique(labels)[:, None] == labels:
        patients, total = sizes[members].sum(), weights[members].sum()
        weight = weights * members / total
        means = weight @ predicted, min(weight @ observed, 1.0), float(np.linalg.norm(weight * error))
        figures = patients, *means, patients
        pooled.append(_group(groups[0].landmark, groups[0].horizon, figures, total if weighted else None))
    return pooled


def calibration_error(groups: Sequence[CalibrationGroup]) -> tuple[float, float, float]:
    """θ = Σ_g (n_g / n) |true risk_g − predicted_g|, with its lower and upper bound.

    With observed risks, the sum T is B = Σ_g (n_g / n) σ_g √(2/π) even for a perfect model. If the groups' true errors
    scatter like their noise, T's mean is √(θ² + B²), so the estimate is √(T² − B²), or 0. The interval holds each θ
    that a likelihood-ratio test accepts, which keeps its coverage at θ = 0 (Feldman and Cousins, Physical Review 1998).
    """
    weight = np.array([group.weight for group in groups]) / sum(group.weight for group in groups)
    noise = weight * [_noise(group) for group in groups]
    found = float(weight @ [abs(group.observed - group.predicted) for group in groups])
    floor, spread = max(noise.sum() * (2 / pi) ** 0.5, 1e-12), max(float(np.linalg.norm(noise)), 1e-12)
    value = max(found**2 - floor**2, 0) ** 0.5

    tried = np.linspace(max(found - floor - 3 * spread, 0), max(found, floor) + 3 * spread, _ERRORS_TRIED)
    mean, signal = np.hypot(tried, floor), tried**2 / (tried**2 + floor**2)
    # Near 0, taking sizes folds the noise: its variance falls to 1 − 2/π of the whole.
    error = spread * np.sqrt((1 - 2 / pi * (np.sqrt(1 - signal**2) + signal * np.arcsin(signal))) / (1 - signal + 1e-9))
    error = np.where(signal < 1 - 1e-5, error, spread)
    seen, expected = (found - floor) / error, (mean - floor) / error
    ratio = np.sqrt(np.maximum((seen - expected) ** 2 - np.minimum(seen, 0) ** 2, 0))
    below = np.where(ratio <= expected, ratio, (ratio**2 + expected**2) / np.maximum(2 * expected, 1e-12))
    accepted = np.append(tried[ndtr(-ratio) + ndtr(-below) >= 2 * ndtr(-Z)], value)
    return value, float(accepted.min()), min(float(accepted.max()), 1.0)


def _noise(group: CalibrationGroup) -> float:
    """σ of the observed risk, at a true risk halfway to the prediction: the group's own error is 0 without events."""
    bound = max(group.lower, group.upper, key=lambda bound: abs(bound - group.observed))
    per_trial = (bound - group.observed) ** 2 / Z**2 / max(bound * (1 - bound), 1e-12)  # Wilson's interval, inverted.
    risk = (group.observed + group.predicted) / 2
    return max(risk * (1 - risk) * per_trial, 0) ** 0.5
