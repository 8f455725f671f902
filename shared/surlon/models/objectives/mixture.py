"""PROMISE-AD's objective: a mixture of hazards, and its five losses.

Three are one term a row. Ranking and balance couple the rows, so they are taken within a site, and private training
leaves them out.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from surlon.core.arrays import Floats
from surlon.models.objectives.base import SeparableObjective, Targets
from surlon.models.objectives.hazard_mixture import Mixture, by_period, exposure_until, period_ends
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.grid import snap
from surlon.survival.outcome import Outcome

_SMALLEST_RISK = 1e-30


class MixtureTargets(NamedTuple):
    """What happened to each row, measured against a baseline."""

    landmark: Tensor
    """(n,) a position among the study's landmarks."""
    interval: Tensor
    """(n, 2) where follow-up begins and ends on the time grid."""
    event: Tensor
    """(n, periods) 1 in the period of the event."""
    exposure: Tensor
    """(n, 2, periods) until entry, and until the end of follow-up."""
    horizon_exposure: Tensor
    """(n, horizons, periods)"""
    case: Tensor
    """(n, horizons) 1 if the event came by the horizon."""
    control: Tensor
    """(n, horizons) 1 if follow-up went beyond it."""

    @classmethod
    def of(cls, study: Study, baseline: Baseline, landmark: NDArray[np.int64], outcome: Outcome) -> Self:
        starts, horizons = np.array(study.prediction.starts), np.array(study.prediction.horizons)
        ends, horizon_times = (snap(starts[:, None] + ahead)[landmark] for ahead in (period_ends(study), horizons))
        time, (interval, event) = outcome.time, outcome.on_grid(baseline.edges)
        period = (ends < baseline.edges[interval, None]).sum(1)
        at_ends = baseline.between(study.prediction, starts, period_ends(study))[landmark]
        horizon_exposure = exposure_until(study, baseline, starts, horizons)[landmark]
        # Past all follow-up only cases would be seen, and before the baseline's first jump no risk can be learnt.
        usable = (horizon_times <= snap(baseline.follow_up)[landmark, None]) & horizon_exposure.any(axis=2)
        # Nor are those who enter late a sample of the landmark's patients: they had to survive until then.
        usable &= ~outcome.enters_after(starts[landmark])[:, None]
        hazards = outcome.hazard_bounds(baseline.edges, baseline.cumulative_hazard, landmark)
        measures = (
            event[:, None] & (period[:, None] == np.arange(ends.shape[1] + 1)),
            by_period(np.column_stack(hazards), at_ends),
            horizon_exposure,
            usable & event[:, None] & (time[:, None] <= horizon_times),
            usable & (time[:, None] > horizon_times),
        )
        floats = (torch.tensor(measure, dtype=torch.float64) for measure in measures)
        followed = np.column_stack([outcome.first_interval(baseline.edges), interval])
        return cls(torch.tensor(landmark), torch.tensor(followed), *floats)


def survival_loss(mixture: Mixture, targets: MixtureTargets) -> Tensor:
    """(n,) −log Σ_k π_k · ratio_k(T)^δ · S_k(T) / S(entry): the likelihood, less the baseline's fixed jump."""
    at_event = (mixture.log_ratios * targets.event[:, None]).sum(2)
    entered, left = (mixture.log_weights[:, None] - mixture.cumulative_hazards(targets.exposure)).unbind(1)
    return entered.logsumexp(1) - (left + at_event).logsumexp(1)


def focal_loss(mixture: Mixture, targets: MixtureTargets, gamma: float, event_weight: float) -> Tensor:
    """(n,) the mean over horizons of −w·y·(1 − R)^γ·log R − (1 − y)·R^γ·log(1 − R), and 0 where y is unknown."""
    log_risk = mixture.risk(targets.horizon_exposure).clamp(min=_SMALLEST_RISK).log()
    log_survival = mixture.log_survival(targets.horizon_exposure)
    cases = event_weight * targets.case * (gamma * log_survival).exp() * log_risk
    return -(cases + targets.control * (gamma * log_risk).exp() * log_survival).mean(1)


def smoothness_loss(mixture: Mixture) -> Tensor:
    """(n,) the squared steps in log hazard ratio from one period to the next, averaged over components."""
    return mixture.shapes.diff(dim=2).square().sum(2).mean(1)


def ranking_loss(mixture: Mixture, targets: MixtureTargets) -> Tensor:
    """Σ over events i of the mean of log(1 + exp(s_j − s_i)) over the rows j of that landmark who outlasted i."""
    first = targets.event.any(1).nonzero()[:, 0]
    (entered, left), at = targets.interval.T, targets.interval[first, 1:]
    later = (targets.landmark[first, None] == targets.landmark) & (entered <= at) & (at < left)
    pairs = functional.softplus(mixture.score - mixture.score[first, None]) * later
    return (pairs.sum(1) / later.sum(1).clamp(min=1)).sum()


def balance_loss(mixture: Mixture) -> Tensor:
    """n · KL(mean π ‖ uniform): zero when the components are used alike, however sure each row is of its own."""
    rows, components = mixture.log_weights.shape
    log_share = mixture.log_weights.logsumexp(0) - np.log(rows)
    return rows * (log_share.exp() * (log_share + np.log(components))).sum()


class MixtureHazards(SeparableObjective):
    proportional = False

    @classmethod
    def output_count(cls, study: Study) -> int:
        """The score, each component's logit, and its shape."""
        return 1 + study.model.promise.components * (study.model.promise.periods + 2)

    def survival(self, outputs: Tensor, at: Floats, horizons: Floats, equivalent: Floats) -> Floats:
        exposure = torch.from_numpy(exposure_until(self.study, self.baseline, at, horizons, equivalent))
        return self._mixture(outputs).log_survival(exposure).exp().clamp(max=1).numpy()

    def targets(self, landmark: NDArray[np.int64], outcome: Outcome) -> Targets:
        return tuple(MixtureTargets.of(self.study, self.baseline, landmark, outcome))

    def row_losses(self, outputs: Tensor, targets: Targets, shift: Tensor | float = 0) -> Tensor:
        """The baseline stays fixed: the components' shapes do what a shift would."""
        settings, mixture, own = self.study.model.promise, self._mixture(outputs), MixtureTargets(*targets)
        return (
            settings.survival_weight * survival_loss(mixture, own)
            + settings.focal_weight * focal_loss(mixture, own, settings.focal_gamma, settings.focal_event_weight)
            + settings.smoothness_weight * smoothness_loss(mixture)
        )

    def site_loss(self, outputs: Tensor, targets: Targets, shift: Tensor | float = 0) -> Tensor:
        settings, mixture = self.study.model.promise, self._mixture(outputs)
        return (
            super().site_loss(outputs, targets)
            + settings.ranking_weight * ranking_loss(mixture, MixtureTargets(*targets))
            + settings.balance_weight * balance_loss(mixture)
        )

    def validation_loss(self, outputs: Tensor, targets: Targets, shift: Tensor | float = 0) -> Tensor:
        return survival_loss(self._mixture(outputs), MixtureTargets(*targets)).sum()

    def _mixture(self, outputs: Tensor) -> Mixture:
        return Mixture.of(outputs, self.study.model.promise.components)
