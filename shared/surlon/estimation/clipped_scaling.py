"""Normalisation that closes in from the inputs' ranges, on as many features as the budget can pay for."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.estimation.job import Job
from surlon.estimation.noisy_ranges import find_ranges
from surlon.estimation.splines import noisy_splines
from surlon.features.design import Design
from surlon.features.groups.splines import Splines
from surlon.features.scaling import Scaling, lacks_range, public_scaling
from surlon.questions.allocation import whole_noises
from surlon.questions.clipped_moments import ClippedMoments, with_linear_path
from surlon.questions.plan import private_plan

_ROUNDS = 4
_FEWEST_TO_POOL = 16
_LARGEST_STEP = 4
_NOISE_FOR_OWN_SPREAD = 0.3


class Moments(Bundle):
    centre: Array
    gain: Array
    rounds: int = 0


def affordable(design: Design, weights: float) -> NDArray[np.bool_]:
    """(features,) the blocks that fit in `weights`, from coarse to fine."""
    blocks, fineness = design.of_columns("block"), {column.block: column.fineness for column in design.columns}
    chosen = np.zeros(len(blocks), bool)
    for block in sorted(fineness, key=fineness.__getitem__):
        weights -= np.count_nonzero(blocks == block)
        chosen[blocks == block] = not fineness[block] or (weights >= 0 and fineness[block] < np.inf)
    return chosen


def _shrunk(shift: Floats, group: NDArray[np.int64], noise: float, *, pooled: bool) -> tuple[Floats, Floats]:
    """Each shift less the part of it that may be noise (James and Stein), and each group's mean square of that.

    With `pooled`, a large group's common shift is taken in full: noise disturbs it far less.
    """
    members = np.bincount(group)
    common = np.bincount(group, shift) / members * (pooled & (members >= _FEWEST_TO_POOL))
    own = shift - common[group]
    moved = np.bincount(group, own**2) / members
    # A large group's mean square is close to the noise's own, so what little passes it by chance can be left out too.
    chance = noise**2 * (1 + (common != 0) * np.sqrt(2 / members))
    trust = 1 - chance / np.maximum(moved, np.where(common != 0, chance, (noise * 1.05) ** 2))
    return common[group] + trust[group] * own, common**2 + trust**2 * moved


def fit_clipped_scaling(job: Job, patients: float) -> Scaling:
    """A feature that the budget does not pay for gets no gain."""
    study, plan, design = job.study, private_plan(job.study), Design.blank(with_linear_path(job.study))
    ranged, spent = None, 0
    if lacks_range(study).any():
        ranges, spent = find_ranges(job)
        design = Design(design.study, public_scaling(study, ranges)).unstandardised()
        ranged = design.scaling
    blocks, own_spread = design.of_columns("block"), ~design.of_columns("shares_spread")
    used = affordable(design, plan.budget.affordable_weights(whole_noises(study, job.sites)))
    if not study.model.linear_path:
        used[: design.scaling.table_gain.size] = True
    # The splines follow from the moments, and come centred and scaled.
    of_splines = design.spans.get(Splines.name, slice(0))
    used[of_splines] = False

    # The steps that the search has left are shared out among the rounds, whose answers are averaged.
    left, rounds = np.arange(spent, plan.release("normalisation", job.training).answers), _ROUNDS
    steps = np.split(left, np.arange(1, rounds) * len(left) // rounds)
    noises = [job.noise("normalisation") / patients / np.sqrt(len(each)) for each in steps]
    labels = np.unique(blocks, return_inverse=True)[1] + len(blocks)
    if noises[-1] * np.sqrt(own_spread.sum()) / ClippedMoments.SPREAD_PART < _NOISE_FOR_OWN_SPREAD:
        labels[own_spread] = np.flatnonzero(own_spread)
    group = np.full(len(blocks), -1)
    group[used] = np.unique(labels[used], return_inverse=True)[1]

    def closer(state: Moments) -> Moments:
        job.begin("normalisation", state.rounds, rounds)
        question = ClippedMoments(
            selection=job.training,
            centre=state.centre,
            gain=state.gain,
            group=group,
            scaling=ranged,
            missing_size=0 if job.first_method else ClippedMoments.USUAL_SIZE,
        )
        answers = [job.ask(question.replace(step=step)) for step in steps[state.rounds].tolist()]
        noise = noises[state.rounds]
        means, spreads = np.split(np.mean(answers, axis=0) / patients, [len(blocks)])
        unit = question.radius / question.MEAN_PART
        shift, shift_noise = means * unit, noise * unit
        size = 1 + spreads * np.sqrt(len(spreads)) / question.SPREAD_PART
        size_noise = noise * np.sqrt(len(spreads)) / question.SPREAD_PART

        shift, moved = _shrunk(shift[used], group[used], shift_noise, pooled=not job.first_method)
        size = np.sqrt(np.maximum(np.maximum(size, 0) ** 2 - moved, 0))
        factor = np.clip(question.USUAL_SIZE / np.maximum(size, 1.5 * size_noise), 1 / _LARGEST_STEP, _LARGEST_STEP)
        factor **= 1 / (1 + (2 * size_noise) ** 2)
        gain = np.minimum(state.gain * np.where(used, factor[group], 1), design.of_columns("most_gain"))
        centre = state.centre.copy()
        centre[used] += shift / state.gain[used]
        return Moments(centre=centre, gain=gain, rounds=state.rounds + 1)

    first = Moments(centre=design.of_columns("centre").astype(np.float64), gain=np.ones(len(blocks)))
    found = job.checkpoint.iterate(job.stage("normalisation"), first, closer, lambda state: state.rounds >= rounds)
    scaling, mean, gain = design.scaling, found.centre.copy(), found.gain.copy()
    for each in design.groups:
        own = design.spans[each.name]
        scaling, mean[own], gain[own] = type(each)(each.study, scaling).with_moments(found.centre[own], found.gain[own])
    scaling, used[of_splines] = scaling.replace(splines=noisy_splines(study, design.scaling, scaling)), True
    return (
        scaling.replace(feature_mean=mean, feature_gain=gain * used)
        if study.model.linear_path
        else scaling.unstandardised(0)
    )
