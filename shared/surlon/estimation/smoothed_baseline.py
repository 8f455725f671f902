"""The baseline hazard from noisy sums: first the cohort's own, and then Breslow's for a model's scores."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.estimation.job import Job
from surlon.models.predictor import Predictor
from surlon.questions.follow_up import LifeTable
from surlon.questions.residuals import HazardResiduals

_LARGEST_SHIFT = 1.0
_FARTHEST_TREND = 3
"""In standard deviations of the time at risk."""
_DOUBT = 0.4
"""How far the log of Breslow's baseline usually lies from the cohort's own."""


class NoisyCohort(Bundle):
    """What the noisy life table says of the training patients."""

    log_hazard: Array
    """(landmarks, pieces)"""
    events: Array
    """(landmarks, pieces) smoothed, and so never zero."""
    at_risk: Array
    """(landmarks, pieces) those who have not left by the start of each piece, with noise."""
    unseen: Array | None = None
    """(landmarks,) the first pieces in which too few have entered to be told from noise."""

    @property
    def patients(self) -> float:
        return float(self.at_risk[:, 0].max())

    @property
    def event_terms(self) -> float:
        """The events in the mean landmark's cohort: the scale of the loss."""
        return float(self.events.sum(1).mean())


def describe_cohort(job: Job, expected_patients: float) -> NoisyCohort:
    """Noise far above a count leaves the public `expected_patients` and a smooth hazard."""
    counts, noise = job.ask(LifeTable(selection=job.training)), job.noise("life table")
    exits, entries, widths = counts[..., :2].sum(2), counts[..., 2:].sum(2), np.diff(job.plan.pieces)
    at_risk = np.cumsum(exits[:, ::-1], axis=1)[:, ::-1][:, :-1]
    total_noise = noise * np.sqrt(counts[0, :, :2].size)
    at_risk[:, 0] = np.maximum(at_risk[:, 0], min(expected_patients / 2, 2 * total_noise))
    absent = np.cumsum(entries[:, ::-1], axis=1)[:, ::-1] - entries / 2
    exposure = np.maximum(at_risk - (exits / 2 + absent)[:, :-1], 1 + noise)
    events = counts[:, :-1, 1]
    rate = max(events.sum(), 1 + noise * np.sqrt(events.size) / 2) / (exposure * widths).sum()
    start = np.tile(np.log(rate * widths), (len(counts), 1))
    seen = np.ones(events.shape, bool)
    if job.study.data.entry:
        seen = np.logical_or.accumulate(exposure > 1 + 2 * noise * np.sqrt(counts[0].size), axis=1)
        seen |= ~seen.any(axis=1, keepdims=True)
        start = _with_trend(start, np.array(job.plan.pieces), events * seen, exposure * seen, noise, seen)
    log_hazard = start
    for _ in range(8):
        expected = exposure * np.exp(log_hazard)
        excess = np.where(seen, events - expected * (1 - log_hazard + start), expected * (log_hazard - start))
        shift = smoothed_shift(excess, expected, noise, level=1, spread=0.7)
        log_hazard = log_hazard + (start + shift - log_hazard).clip(-_LARGEST_SHIFT, _LARGEST_SHIFT)
    return NoisyCohort(
        log_hazard=log_hazard, events=exposure * np.exp(log_hazard), at_risk=at_risk, unseen=(~seen).sum(1)
    )


def _with_trend(
    log_hazard: Floats, pieces: Floats, events: Floats, exposure: Floats, noise: float, seen: NDArray[np.bool_]
) -> Floats:
    """Plus a line over time, as a hazard over age has. Before anyone is `seen` at risk, it may only fall away."""
    middles = (pieces[:-1] + pieces[1:]) / 2
    centre = (exposure * middles).sum() / exposure.sum()
    time = (middles - centre) / max(np.sqrt((exposure * (middles - centre) ** 2).sum() / exposure.sum()), pieces[1])
    design, line = np.column_stack([np.ones(len(time)), time.clip(max=_FARTHEST_TREND)]), np.zeros(2)
    for _ in range(12):
        expected = (exposure * np.exp(log_hazard + design @ line)).sum(0)
        trust = expected / (expected + len(events) * noise**2)
        information = design.T * (trust * expected) @ design + np.eye(2)
        line += np.linalg.solve(information, design.T @ (trust * (events.sum(0) - expected)) - line).clip(-1, 1)
    trend = design @ line
    return log_hazard + np.where(seen, trend, np.minimum(trend, trend[seen.argmax(axis=1), None]))


def smoothed_shift(excess: Floats, expected: Floats, noise: float, level: float, spread: float) -> Floats:
    """(landmarks, pieces) the posterior mean of log(observed / expected), from `excess` = observed − expected + noise.

    In the prior, all pieces move together by about `level`, and each departs from that by about `spread`, much as its
    neighbours do. So a piece whose count is lost in noise follows the others, and a large count stands by itself.
    """
    landmark, piece = (axis.ravel() / max(axis.max(), 1) for axis in np.indices(excess.shape))
    near_landmark, near_piece = (np.exp(-np.abs(axis[:, None] - axis) * 2) for axis in (landmark, piece))
    prior = level**2 + spread**2 * (near_piece + 0.2 * near_landmark + 0.3 * near_landmark * near_piece)
    error = (expected + noise**2) / expected**2
    shift = prior @ np.linalg.solve(prior + np.diag(error.ravel()), (excess / expected).ravel())
    return shift.reshape(excess.shape)


def refit_baseline(job: Job, predictor: Predictor, cohort: NoisyCohort, log_hazard: Floats, step: int) -> Floats:
    """One step towards Breslow's estimate, in which each piece expects as many events as it had."""
    question = HazardResiduals(selection=job.training, step=step, predictor=predictor, log_hazard=log_hazard)
    noise, doubt = job.noise("baseline"), _DOUBT
    if step > job.plan.has("network"):
        # The scores are those of the step before, whose evidence still holds.
        doubt = 0.1 + (_DOUBT**-2 + (cohort.events**2).sum() / noise**2) ** -0.5 * 0.8
    shift = smoothed_shift(-job.ask(question), cohort.events, noise, level=doubt, spread=doubt / 2)
    # The shift is a share of the observed events, so this is the log of observed over expected.
    return log_hazard - np.log((1 - shift).clip(np.exp(-_LARGEST_SHIFT), np.exp(_LARGEST_SHIFT)))
