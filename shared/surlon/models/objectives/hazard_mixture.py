"""A mixture of discrete-time hazards, each a multiple of one baseline.

The baseline jumps at the edges of the study's time grid. Component k multiplies the jumps in period j by
exp(score + shape_kj), so S(t) = Σ_k π_k exp(−Σ_j exposure_j(t) · exp(score + shape_kj)), where exposure_j(t) is the
baseline's hazard in period j up to t. With every shape at zero this is the Cox model.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.models.network import bound_score
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline


class Mixture(NamedTuple):
    score: Tensor
    """(n,) the progression score: the patient's log hazard ratio, averaged over components and periods."""
    log_weights: Tensor
    """(n, components) log π."""
    shapes: Tensor
    """(n, components, periods) how each component departs from the score."""

    @classmethod
    def of(cls, outputs: Tensor, components: int) -> Self:
        """From (n, outputs): the whole score, then the network's other outputs."""
        log_weights = outputs[:, 1 : 1 + components].log_softmax(1)
        shapes = outputs[:, 1 + components :].unflatten(1, (components, -1))
        # Otherwise risk could hide in the shapes, and the score would no longer rank patients.
        level = (log_weights.exp() * shapes.mean(2)).sum(1)
        return cls(outputs[:, 0], log_weights, shapes - level[:, None, None])

    @property
    def log_ratios(self) -> Tensor:
        """(n, components, periods) each component's log hazard ratio to the baseline."""
        return bound_score(self.score[:, None, None] + self.shapes)

    def cumulative_hazards(self, exposure: Tensor) -> Tensor:
        """(n, times, periods) → (n, times, components)."""
        return exposure @ self.log_ratios.exp().mT

    def risk(self, exposure: Tensor) -> Tensor:
        """(n, times, periods) → (n, times) 1 − S(t), exact when it is small."""
        return (-torch.expm1(-self.cumulative_hazards(exposure)) * self.log_weights.exp()[:, None]).sum(2)

    def log_survival(self, exposure: Tensor) -> Tensor:
        """(n, times, periods) → (n, times) log S(t), exact when S is small."""
        return (self.log_weights[:, None] - self.cumulative_hazards(exposure)).logsumexp(2)


def period_ends(study: Study) -> Floats:
    """When each period but the last ends, counted from the time of prediction."""
    return np.linspace(0, study.prediction.horizons[-1], study.model.promise.periods + 1)[1:]


def by_period(hazard: Floats, at_period_ends: Floats) -> Floats:
    """(n, times, periods) from the baseline's cumulative hazard (n, times) and the same at `period_ends`."""
    return np.diff(np.minimum(hazard[..., None], at_period_ends[:, None]), prepend=0, append=hazard[..., None])


def exposure_until(
    study: Study, baseline: Baseline, at: Floats, horizons: Floats, equivalent: Floats | None = None
) -> Floats:
    """(n, horizons, periods) for predictions made at each time in `at`."""
    ahead = horizons, period_ends(study)
    return by_period(*(baseline.between(study.prediction, at, each, equivalent) for each in ahead))
