"""Normalisation that closes in from the public bounds, on as many features as the budget can pay for."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.estimation.job import Job
from surlon.features.design import Design
from surlon.features.scaling import Scaling
from surlon.questions.clipped_moments import ClippedMoments, with_linear_path
from surlon.questions.plan import private_plan

_LARGEST_STEP = 4
_USUAL_SIZE = 0.9
"""What the clipped root mean square of a patient's standardised features is steered to."""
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


def fit_clipped_scaling(job: Job, patients: float) -> Scaling:
    """A feature that the budget does not pay for gets no gain."""
    study, plan, design = job.study, private_plan(job.study), Design.blank(with_linear_path(job.study))
    blocks, own_spread = design.of_columns("block"), ~design.of_columns("shares_spread")
    used = affordable(design, plan.budget.affordable_weights(job.sites))
    if not study.model.linear_path:
        used[: design.scaling.table_gain.size] = True

    noise, rounds = job.noise("normalisation") / patients, plan.release("normalisation", job.training).answers
    labels = np.unique(blocks, return_inverse=True)[1] + len(blocks)
    if noise * np.sqrt(own_spread.sum()) / ClippedMoments.SPREAD_PART < _NOISE_FOR_OWN_SPREAD:
        labels[own_spread] = np.flatnonzero(own_spread)
    group = np.full(len(blocks), -1)
    group[used] = np.unique(labels[used], return_inverse=True)[1]

    def closer(state: Moments) -> Moments:
        job.begin("normalisation", state.rounds, rounds)
        question = ClippedMoments(
            selection=job.training, step=state.rounds, centre=state.centre, gain=state.gain, group=group
        )
        means, spreads = np.split(job.ask(question) / patients, [len(blocks)])
        unit = question.radius / question.MEAN_PART
        shift, shift_noise = means * unit, noise * unit
        size = 1 + spreads * np.sqrt(len(spreads)) / question.SPREAD_PART
        size_noise = noise * np.sqrt(len(spreads)) / question.SPREAD_PART

        # Each correction is shrunk by the part of it that may be noise (James and Stein).
        moved = np.bincount(group[used], shift[used] ** 2) / np.bincount(group[used])
        trust = 1 - shift_noise**2 / np.maximum(moved, (shift_noise * 1.05) ** 2)
        size = np.sqrt(np.maximum(np.maximum(size, 0) ** 2 - trust**2 * moved, 0))
        factor = np.clip(_USUAL_SIZE / np.maximum(size, 1.5 * size_noise), 1 / _LARGEST_STEP, _LARGEST_STEP)
        factor **= 1 / (1 + (2 * size_noise) ** 2)
        gain = np.minimum(state.gain * np.where(used, factor[group], 1), design.of_columns("most_gain"))
        centre = state.centre + np.where(used, trust[group] * shift / state.gain, 0)
        return Moments(centre=centre, gain=gain, rounds=state.rounds + 1)

    first = Moments(centre=design.of_columns("centre").astype(np.float64), gain=np.ones(len(blocks)))
    found = job.checkpoint.iterate(job.stage("normalisation"), first, closer, lambda state: state.rounds >= rounds)
    scaling, mean, gain = design.scaling, found.centre.copy(), found.gain.copy()
    for each in design.groups:
        own = design.spans[each.name]
        scaling, mean[own], gain[own] = type(each)(each.study, scaling).with_moments(found.centre[own], found.gain[own])
    return (
        scaling.replace(feature_mean=mean, feature_gain=gain * used)
        if study.model.linear_path
        else scaling.unstandardised(0)
    )
