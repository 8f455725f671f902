"""Proportional hazards, fitted by the full likelihood with a piecewise-constant baseline.

The partial likelihood cannot be clipped, because its risk sets couple the patients. This one has a term for each, and
gives the same estimate as the pieces get fine.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.models.objectives.base import SeparableObjective, Targets, objective_of
from surlon.models.objectives.cox import Cox
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline, PiecewiseHazard
from surlon.survival.outcome import Outcome


@dataclass(frozen=True, eq=False)
class FullLikelihood(Cox, SeparableObjective):
    """Σ_k share_k·exp(a_k + r) − event_k·(a_k + r), with a_k the log of piece k's cumulative baseline hazard."""

    hazard: PiecewiseHazard

    @classmethod
    def on(cls, study: Study, hazard: PiecewiseHazard) -> Self:
        return cls(study, hazard.on_grid(study.prediction), hazard)

    def targets(self, landmark: NDArray[np.int64], outcome: Outcome) -> Targets:
        """The landmark, (n, L) as a one-hot row; then `Outcome.exposure`."""
        starts = np.array(self.study.prediction.starts)
        exposure = outcome.since(starts[landmark]).exposure(self.hazard.pieces)
        return tuple(map(torch.tensor, (np.eye(len(starts))[landmark], *exposure)))

    @property
    def targets_key(self) -> Hashable:
        return self.hazard.pieces

    def row_losses(self, outputs: Tensor, targets: Targets, shift: Tensor | float = 0) -> Tensor:
        landmark, share, event = targets
        log_hazard = torch.tensor(self.hazard.log_hazard, dtype=share.dtype, device=share.device)
        log_rate = (landmark[..., None] * log_hazard).sum(1) + shift + outputs[:, :1]
        return (share * log_rate.exp() - event * log_rate).sum(-1)


class FittedLikelihood(Cox, SeparableObjective):
    """The full likelihood on a Breslow baseline, whose level is free in a few periods with like numbers of events.

    At the score that the baseline was fitted to, its gradient is that of the partial likelihood.
    """

    shifts = 4
    couples_rows = False

    def targets(self, landmark: NDArray[np.int64], outcome: Outcome) -> Targets:
        """(n, periods) the baseline hazard that the row was exposed to, and 1 in the period of its event."""
        edges, cumulative = self.baseline.edges, self.baseline.cumulative_hazard
        ends = self._period_bounds()[landmark, 1:-1]
        bounds = [each[:, None] for each in outcome.hazard_bounds(edges, cumulative, landmark)]
        unseen, exposure = (np.diff(np.minimum(own, ends), prepend=0, append=own) for own in bounds)
        period = (ends < bounds[1]).sum(1, keepdims=True) == np.arange(self.shifts)
        event = period & outcome.on_grid(edges)[1][:, None]
        return torch.tensor(exposure - unseen), torch.tensor(event, dtype=torch.float64)

    def row_losses(self, outputs: Tensor, targets: Targets, shift: Tensor | float = 0) -> Tensor:
        exposure, event = targets
        log_rate = shift + outputs[:, :1]
        return (exposure * log_rate.exp() - event * log_rate).sum(-1)

    def shifts_on(self, other: Baseline, shifts: NDArray[np.floating]) -> NDArray[np.float64]:
        """(n, periods) those under which each period of `other` holds as much hazard as this baseline under `shifts`.

        Both baselines are on one grid, and rise at the same times.
        """
        own, theirs = self._period_bounds(), replace(self, baseline=other)._period_bounds()
        curves = (np.pad(each.cumulative_hazard, ((0, 0), (1, 0))) for each in (other, self.baseline))
        reached = np.array(list(map(np.interp, theirs, *curves)))
        shared = np.minimum(own[:, 1:, None], reached[:, None, 1:]) - np.maximum(
            own[:, :-1, None], reached[:, None, :-1]
        )
        return np.log(np.exp(shifts) @ shared.clip(0).sum(axis=0) / np.diff(theirs).sum(axis=0))

    def _period_bounds(self) -> NDArray[np.float64]:
        """(landmarks, periods + 1) in cumulative hazard."""
        last = self.baseline.cumulative_hazard[:, -1:]
        return np.hstack([-np.log1p(np.expm1(-last) * np.arange(self.shifts) / self.shifts), last])


def objective_on(study: Study, baseline: Baseline) -> SeparableObjective:
    """What a network descends in an exact study."""
    own = objective_of(study)
    return (own if issubclass(own, SeparableObjective) else FittedLikelihood)(study, baseline)


def residuals(score: Tensor, log_hazard: Tensor, share: Tensor, event: Tensor) -> Tensor:
    """(…, K) expected less observed events: the derivative of the loss in a_k + r."""
    return share * torch.exp(log_hazard + score[..., None]) - event


def separable_objective(study: Study, hazard: PiecewiseHazard) -> SeparableObjective:
    """The study's own objective if it has one term a row, and otherwise the full likelihood."""
    own = objective_of(study)
    return (own if issubclass(own, SeparableObjective) else FullLikelihood).on(study, hazard)
