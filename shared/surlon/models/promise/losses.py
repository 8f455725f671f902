"""The five losses of PROMISE-AD. A row is one patient at one landmark.

Three are one term a row. Ranking and balance couple the rows, so they are taken within a site, and private training
leaves them out.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from surlon.core.devices import to_device
from surlon.models.promise.mixture import Floats, Mixture, by_period, exposure_until, period_ends
from surlon.study.promise import PromiseSettings
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.grid import on_grid, snap

_SMALLEST_RISK = 1e-30


class Outcomes(NamedTuple):
    """What happened to each row, measured against a baseline."""

    landmark: Tensor
    """(n,) a position among the study's landmarks."""
    interval: Tensor
    """(n,) where follow-up ends on the time grid."""
    event: Tensor
    """(n, periods) 1 in the period of the event."""
    exposure: Tensor
    """(n, periods) until the end of follow-up."""
    horizon_exposure: Tensor
    """(n, horizons, periods)"""
    case: Tensor
    """(n, horizons) 1 if the event came by the horizon."""
    control: Tensor
    """(n, horizons) 1 if follow-up went beyond it."""

    @classmethod
    def of(
        cls, study: Study, baseline: Baseline, landmark: NDArray[np.int64], time: Floats, event: NDArray[np.bool_]
    ) -> Self:
        starts, horizons = np.array(study.prediction.starts), np.array(study.prediction.horizons)
        ends, horizon_times = (snap(starts[:, None] + ahead)[landmark] for ahead in (period_ends(study), horizons))
        interval, event = on_grid(baseline.edges, time, event)
        period = (ends < baseline.edges[interval, None]).sum(1)
        at_ends = baseline.between(study.prediction, starts, period_ends(study))[landmark]
        horizon_exposure = exposure_until(study, baseline, starts, horizons)[landmark]
        # Past all follow-up only cases would be seen, and before the baseline's first jump no risk can be learnt.
        usable = (horizon_times <= snap(baseline.follow_up)[landmark, None]) & horizon_exposure.any(axis=2)
        measures = (
            event[:, None] & (period[:, None] == np.arange(ends.shape[1] + 1)),
            by_period(baseline.cumulative_hazard[landmark, interval, None], at_ends)[:, 0],
            horizon_exposure,
            usable & event[:, None] & (time[:, None] <= horizon_times),
            usable & (time[:, None] > horizon_times),
        )
        floats = (torch.tensor(measure, dtype=torch.float64) for measure in measures)
        return cls(torch.tensor(landmark), torch.tensor(interval), *floats)

    def take(self, rows: Tensor) -> Self:
        """These rows, on the device of `rows`."""
        chosen, device = rows.cpu(), str(rows.device)
        return type(self)(*(to_device(field[chosen], device) for field in self))


def survival_loss(mixture: Mixture, outcomes: Outcomes) -> Tensor:
    """(n,) −log Σ_k π_k · ratio_k(T)^δ · S_k(T): the likelihood, less the baseline's own jump, which is fixed."""
    at_event = (mixture.log_ratios * outcomes.event[:, None]).sum(2)
    hazard = mixture.cumulative_hazards(outcomes.exposure[:, None])[:, 0]
    return -(mixture.log_weights + at_event - hazard).logsumexp(1)


def focal_loss(mixture: Mixture, outcomes: Outcomes, gamma: float, event_weight: float) -> Tensor:
    """(n,) the mean over horizons of −w·y·(1 − R)^γ·log R − (1 − y)·R^γ·log(1 − R), and 0 where y is unknown."""
    log_risk = mixture.risk(outcomes.horizon_exposure).clamp(min=_SMALLEST_RISK).log()
    log_survival = mixture.log_survival(outcomes.horizon_exposure)
    cases = event_weight * outcomes.case * (gamma * log_survival).exp() * log_risk
    return -(cases + outcomes.control * (gamma * log_risk).exp() * log_survival).mean(1)


def smoothness_loss(mixture: Mixture) -> Tensor:
    """(n,) the squared steps in log hazard ratio from one period to the next, averaged over components."""
    return mixture.shapes.diff(dim=2).square().sum(2).mean(1)


def ranking_loss(mixture: Mixture, outcomes: Outcomes) -> Tensor:
    """Σ over events i of the mean of log(1 + exp(s_j − s_i)) over the rows j of that landmark who outlasted i."""
    first = outcomes.event.any(1).nonzero()[:, 0]
    later = (outcomes.landmark[first, None] == outcomes.landmark) & (outcomes.interval[first, None] < outcomes.interval)
    pairs = functional.softplus(mixture.score - mixture.score[first, None]) * later
    return (pairs.sum(1) / later.sum(1).clamp(min=1)).sum()


def balance_loss(mixture: Mixture) -> Tensor:
    """n · KL(mean π ‖ uniform): zero when the components are used alike, however sure each row is of its own."""
    rows, components = mixture.log_weights.shape
    log_share = mixture.log_weights.logsumexp(0) - np.log(rows)
    return rows * (log_share.exp() * (log_share + np.log(components))).sum()


def own_losses(settings: PromiseSettings, mixture: Mixture, outcomes: Outcomes) -> Tensor:
    """(n,) the weighted losses that depend on no other row."""
    return (
        settings.survival_weight * survival_loss(mixture, outcomes)
        + settings.focal_weight * focal_loss(mixture, outcomes, settings.focal_gamma, settings.focal_event_weight)
        + settings.smoothness_weight * smoothness_loss(mixture)
    )


def total_loss(settings: PromiseSettings, mixture: Mixture, outcomes: Outcomes) -> Tensor:
    return (
        own_losses(settings, mixture, outcomes).sum()
        + settings.ranking_weight * ranking_loss(mixture, outcomes)
        + settings.balance_weight * balance_loss(mixture)
    )
