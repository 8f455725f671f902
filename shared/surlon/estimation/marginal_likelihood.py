"""Gaussian priors on a narrow design's coefficients, chosen by the marginal likelihood of its score statistic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats

_SWEEPS, _DAMPING = 8, 0.7


class Grouping(NamedTuple):
    labels: NDArray[Any]
    """(coefficients,) those with one label share a factor on their prior scale."""
    firmness: float


@dataclass(frozen=True, eq=False)
class Evidence:
    """The score statistic at zero is normal, with variance φ·(I + I·S²·I) for prior scales S.

    The dispersion φ exceeds 1 where a patient stands at several landmarks.
    """

    score: Floats
    information: Floats
    dispersion: float

    @classmethod
    def of(cls, sums: Floats, information: Floats) -> Self:
        """From one selection's `ScoreSums`."""
        return cls(sums[0], information, max(sums[1].sum() / max(information.trace(), 1e-300), 1e-9))

    def centred(self, totals: Floats) -> Self:
        """Less what the baseline takes up. `totals` is the last row of `Information`.

        The features' means are rounded, and in a sum of many features those errors would pass for information.
        """
        return replace(self, information=self.information - np.outer(totals[:-1], totals[:-1]) / totals[-1])

    def with_mixes(self, mixes: Floats) -> Self:
        """About the coefficients of a `Prior` that has them."""
        both = np.vstack([np.eye(len(self.score)), mixes])
        return replace(self, score=both @ self.score, information=both @ self.information @ both.T)

    def curvature(self, scale: Floats) -> Floats:
        return self.information * np.outer(scale, scale)

    def best_precision(self, scale: Floats, precisions: Floats) -> float:
        """Of those given, for coefficients in units of `scale`."""
        sizes, axes = np.linalg.eigh(self.curvature(scale))
        real = sizes > 1e-9 * sizes[-1]
        sizes, along = sizes[real], (self.score * scale) @ axes[:, real]
        variance = self.dispersion * sizes * (1 + sizes / precisions[:, None])
        return float(precisions[(np.log(variance) + along**2 / variance).sum(1).round(6).argmin()])

    def fitted_scales(self, guess: Floats, precisions: Floats, groupings: Sequence[Grouping]) -> Floats:
        """`guess` at its best precision, times a factor for each group that a coefficient is in.

        A factor f has the log prior −firmness·(f + 1/f), which holds it near 1 until the outcomes say otherwise. Each
        update is MacKay's: a group's squared coefficients against the number of them that the data determine.
        """
        scale = guess / np.sqrt(self.best_precision(guess, precisions))
        groups = [np.unique(labels, return_inverse=True)[1] for labels, _ in groupings]
        factors = [np.ones(group.max() + 1) for group in groups]
        for _ in range(_SWEEPS):
            for group, factor, (_, firmness) in zip(groups, factors, groupings, strict=True):
                posterior = np.linalg.inv(self.curvature(scale) + np.eye(len(scale)))
                squares = np.bincount(group, (posterior @ (self.score * scale)) ** 2) / self.dispersion
                determined = np.bincount(group, 1 - posterior.diagonal())
                step = ((squares + firmness / factor) / (determined + firmness * factor)) ** (_DAMPING / 2)
                factor *= step
                scale = scale * step[group]
        return scale
