"""Isotonic calibration: for each landmark and horizon, a rising map from predicted risk to observed risk."""

from collections.abc import Callable
from typing import Self

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.survival.grid import Schedule

_CHANCE = 0.01
_SMALLEST_SURVIVAL = 1e-300


def isotonic_knots(predicted: Floats, observed: Floats, error: Floats, patients: Floats) -> Floats:
    """(2, knots) predicted and calibrated risk, from bins in order of predicted risk. No knots if chance explains them.

    Each bin's risk moves from the predicted towards the observed by the share of Σ ((observed − predicted) / error)²
    that exceeds chance, so a few validation patients cannot spoil a model. Bins out of order are then pooled, and a
    pool is one knot at its centre, which keeps distinct risks distinct.
    """
    # Imported here because `predict` loads this module, and these take half as long to import as torch.
    from scipy.optimize import isotonic_regression
    from scipy.special import chdtri

    misfit, chance = (((observed - predicted) / error) ** 2).sum(), chdtri(max(len(predicted), 1), _CHANCE)
    if misfit <= chance:
        return np.empty((2, 0))
    fit = isotonic_regression(predicted + (1 - chance / misfit) * (observed - predicted), weights=patients)
    first = fit.blocks[:-1]
    return np.stack([np.add.reduceat(patients * predicted, first) / fit.weights, fit.x[first]])


class Calibration(Bundle):
    knots: Array
    """(landmarks, horizons, 2, knots) predicted and calibrated risk. Each map runs from (0, 0) to (1, 1)."""

    @classmethod
    def of(cls, maps: list[list[Floats]]) -> Self:
        """From `isotonic_knots` for each landmark and horizon."""
        knots = np.ones((len(maps), len(maps[0]), 2, 2 + max(each.shape[1] for row in maps for each in row)))
        knots[..., 0] = 0
        for landmark, horizon in np.ndindex(knots.shape[:2]):
            inner = maps[landmark][horizon]
            knots[landmark, horizon, :, 1 : 1 + inner.shape[1]] = inner
        return cls(knots=knots)

    def __str__(self) -> str:
        moved = (self.knots[:, :, 0] != self.knots[:, :, 1]).any(axis=2)
        return f"changes {moved.sum()} of {moved.size} pairs of landmark and horizon"

    def apply(
        self, prediction: Schedule, at: Floats, survival: Callable[[Floats], Floats]
    ) -> Callable[[Floats], Floats]:
        """`survival`, calibrated, for predictions made at each time in `at`. It never rises with the horizon.

        Between landmarks, the two maps' risks are mixed by distance. Between horizons, and past the last, the model's
        own cumulative hazard is stretched to pass through the calibrated values.
        """
        raw = survival(np.array(prediction.horizons))
        risk = np.zeros(raw.shape)
        for maps, only_here in zip(self.knots, np.eye(len(self.knots)), strict=True):
            mapped = [np.interp(1 - column, *knots) for column, knots in zip(raw.T, maps, strict=True)]
            risk += np.interp(at, prediction.starts, only_here)[:, None] * np.column_stack(mapped)
        risk = np.maximum.accumulate(risk, axis=1)
        before, after = (np.pad(_hazard(values), ((0, 0), (1, 0))) for values in (raw, 1 - risk))
        gained, wanted = np.diff(before), np.diff(after)
        stretch = np.divide(wanted, gained, out=np.zeros(gained.shape), where=gained > 0)
        beyond = np.divide(after[:, -1], before[:, -1], out=np.ones(len(raw)), where=before[:, -1] > 0)
        stretch = np.column_stack([stretch, beyond])

        def calibrated(horizons: Floats) -> Floats:
            passed = np.searchsorted(prediction.horizons, horizons, side="right")
            since = np.maximum(_hazard(survival(horizons)) - before[:, passed], 0)
            return np.exp(-after[:, passed] - stretch[:, passed] * since)

        return calibrated


def _hazard(survival: Floats) -> Floats:
    return -np.log(np.clip(survival, _SMALLEST_SURVIVAL, 1))
