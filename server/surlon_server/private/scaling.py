"""Normalisation that closes in from the public bounds, on as many features as the budget can pay for."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.features.design import feature_groups
from surlon.features.history import view_count
from surlon.features.patches import Patching
from surlon.features.scaling import Scaling
from surlon.features.table import column_names
from surlon.models.kinds import kind_of
from surlon.privacy.public import public_scaling
from surlon.questions.private import PrivateMoments, with_linear_path
from surlon.study.schema import Study
from surlon_server.private.job import PrivateJob

_LARGEST_STEP = 4
_USUAL_SIZE = 0.9
"""What the clipped root mean square of a patient's standardised features is steered to."""
_NOISE_FOR_OWN_SPREAD = 0.3
_MOST_GAIN_OF_A_COLUMN = 8


class Moments(Bundle):
    centre: Array
    gain: Array
    rounds: int = 0


def affordable_groups(study: Study, weights: float) -> list[str]:
    """The groups of features that fit in `weights`, from coarse to fine: levels before changes, means before texture.

    The levels of the table's columns and of the patches' means are always in.
    """
    names = feature_groups(with_linear_path(study))
    has_history = study.data.visit_time is not None and study.prediction.starts[-1] > 0

    def fineness(group: str) -> float:
        words = group.split()
        return {"level": 0, "change": 1, "slope": 2}[words[-1]] + 1.5 * (words[0] != "table" and "mean" not in words)

    groups, chosen = [name for name in dict.fromkeys(names) if has_history or name.endswith("level")], list[str]()
    for group in sorted(groups, key=fineness):
        weights -= names.count(group)
        if weights >= 0 or not fineness(group):
            chosen.append(group)
    return chosen


def fit_scaling(job: PrivateJob, patients: float) -> tuple[Scaling, NDArray[np.bool_]]:
    """The scaling, and which of the linear score's features it has normalised."""
    study, public = job.study, public_scaling(with_linear_path(job.study))
    names, columns = np.array(feature_groups(with_linear_path(study))), public.table_gain.size
    used = np.isin(names, affordable_groups(study, job.plan.affordable_weights(job.sites)))
    if not study.model.linear_path:
        used[:columns] = True
    noise = job.noise("normalisation") / patients
    labels = np.unique(names, return_inverse=True)[1] + columns
    if noise * np.sqrt(columns) / PrivateMoments.SPREAD_PART < _NOISE_FOR_OWN_SPREAD:
        labels[:columns] = np.arange(columns)
    group = np.full(len(names), -1)
    group[used] = np.unique(labels[used], return_inverse=True)[1]
    rounds = job.release("normalisation").answers

    def closer(state: Moments) -> Moments:
        job.begin("normalisation", state.rounds)
        question = PrivateMoments(
            selection=job.selection, step=state.rounds, centre=state.centre, gain=state.gain, group=group
        )
        means, spreads = np.split(job.ask(question) / patients, [len(names)])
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
        gain = state.gain * np.where(used, factor[group], 1)
        gain[:columns] = gain[:columns].clip(max=_largest_gains(study))
        centre = state.centre + np.where(used, trust[group] * shift / state.gain, 0)
        return Moments(centre=centre, gain=gain, rounds=state.rounds + 1)

    first = Moments(centre=np.zeros(len(names)), gain=np.ones(len(names)))
    first.centre[columns:] = _middle_of_the_range(study, public, names[columns:])
    found = job.checkpoint.iterate(job.begin("normalisation"), first, closer, lambda state: state.rounds >= rounds)
    return _scaling(study, public, found, used, names), used


def _largest_gains(study: Study) -> NDArray[np.float64]:
    """A rare indicator is not blown up to unit spread: it would take the whole clipped norm of those who have it."""
    largest = np.ones((view_count(study), len(column_names(study))))
    for position, name in enumerate(study.data.numeric):
        if study.privacy.bounds[name] != (0, 1):
            largest[:, position] = _MOST_GAIN_OF_A_COLUMN
    return largest.ravel()


def _is_mean_level(names: NDArray[np.str_]) -> NDArray[np.bool_]:
    return np.char.endswith(names, " mean level")


def _middle_of_the_range(study: Study, public: Scaling, names: NDArray[np.str_]) -> NDArray[np.float64]:
    if not study.scan_channels:
        return np.zeros(0)
    return np.where(_is_mean_level(names), float(public.scan_mean.flat[0] * public.scan_gain.flat[0]), 0.0)


def _scaling(
    study: Study, public: Scaling, found: Moments, used: NDArray[np.bool_], names: NDArray[np.str_]
) -> Scaling:
    """The table's own scaling takes over its moments, so that a network and `predict`'s cautions have them too."""
    columns, shape = public.table_gain.size, public.table_gain.shape
    centre, gain = found.centre[:columns].reshape(shape), found.gain[:columns].reshape(shape)
    rest = np.vstack([np.zeros_like(centre[:1]), (centre * gain)[1:]]).ravel()
    scaling = public.replace(
        table_mean=public.table_mean + centre[0] / public.table_gain[0],
        table_gain=public.table_gain * gain,
        feature_mean=np.append(np.arcsinh(rest) if kind_of(study).damps_outliers else rest, found.centre[columns:]),
        feature_gain=np.append(np.ones(columns), found.gain[columns:]) * used,
    )
    if study.scan_channels:
        patching = Patching.of(study)
        means = found.centre[_is_mean_level(names)].reshape(*patching.grid, -1) / public.scan_gain[0]
        pixels = np.ix_(
            *(np.arange(side) // length for side, length in zip(patching.size, patching.patch, strict=True))
        )
        scaling = scaling.replace(scan_mean=np.ascontiguousarray(np.moveaxis(means[pixels], -1, 0), np.float32))
    return scaling if study.model.linear_path else scaling.replace(feature_mean=np.zeros(0), feature_gain=np.zeros(0))
