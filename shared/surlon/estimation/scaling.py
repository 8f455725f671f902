"""Normalisation from pooled sums over the training patients."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Bundle
from surlon.core.errors import UserError
from surlon.data.cohort.roles import Selection
from surlon.features.design import feature_groups, view_columns
from surlon.features.history import view_count
from surlon.features.scaling import Scaling
from surlon.features.table import column_names
from surlon.models.kinds import kind_of
from surlon.questions.base import Ask
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.moments import FeatureSums, InputCounts, InputSquares, InputSums
from surlon.study.schema import Study
from surlon_server.training.components import fit_components
from surlon_server.training.detail import fit_detail

Floats = NDArray[np.float64]


class FittedScaling(Bundle):
    scaling: Scaling
    notes: tuple[str, ...]


def fit_scaling(ask: Ask, study: Study, training: Selection, outcomes: PooledLikelihood | None = None) -> FittedScaling:
    """Means first, then spreads about them in units of the values' own size: both stay exact in fixed point.

    Given the training patients' `outcomes`, it also looks for fine detail in the scans.
    """
    names, views, channels = column_names(study), view_count(study), study.scan_channels
    min_cell, groups = study.privacy.min_cell, np.array(feature_groups(study))
    *enough, enough_scans = ask(InputCounts(selection=training)) >= min_cell
    if channels and not enough_scans:
        raise UserError(
            f"Fewer than [privacy] min_cell = {min_cell} training patients have a scan by the last landmark. "
            "Use later landmarks, or remove [data] image."
        )

    seen, total, size = ask(InputSums(selection=training, columns=np.array(enough, bool))).T
    mean, size = total / np.maximum(seen, 1), size / np.maximum(seen, 1)
    scan_shape = (channels, *study.scans.size)
    unit = _inverse(np.append(size[: len(names)], size[len(names) :: np.prod(scan_shape[1:])]), 0)
    scaling = Scaling(
        table_mean=mean[: len(names)],
        table_gain=np.tile(unit[: len(names)], (views, 1)),
        scan_mean=mean[len(names) :].reshape(scan_shape).astype(np.float32),
        scan_gain=np.tile(unit[len(names) :], (views, 1)),
        feature_mean=np.zeros(len(groups)),
        feature_gain=np.ones(len(groups)),
    )

    squares = ask(InputSquares(selection=training, scaling=scaling))
    rounding = np.where(np.arange(len(unit)) < len(names), 1e-9, 1e-6)  # Scans are float32.
    gain = unit * _inverse(np.sqrt(squares[:-1] / np.maximum(squares[-1], 1)), rounding)
    scaling = scaling.replace(table_gain=gain[:, : len(names)], scan_gain=gain[:, len(names) :])
    if channels and kind_of(study).components:
        scaling = scaling.replace(components=fit_components(ask, study, training, scaling))
    elif channels and len(groups) and outcomes is not None:
        detail = fit_detail(ask, study, outcomes, scaling)
        groups = np.array(feature_groups(study, detail))
        scaling = scaling.replace(detail=detail, feature_mean=np.zeros(len(groups)), feature_gain=np.ones(len(groups)))
    if channels and study.model.changes and len(groups):
        scaling = scaling.replace(drift=_drift(ask, study, training, scaling))
    if len(groups):
        scaling = _with_feature_moments(scaling, ask(FeatureSums(selection=training, scaling=scaling)), groups)

    notes = [
        f"'{name}' is not used: "
        + ("it is the same for every training patient." if has else f"fewer than {min_cell} training patients have it.")
        for name, has, used in zip(names, enough, scaling.table_gain[0], strict=True)
        if not used
    ]
    return FittedScaling(scaling=scaling, notes=tuple(notes))


def _drift(ask: Ask, study: Study, training: Selection, scaling: Scaling) -> Floats:
    """The drift at which the mean change is zero. That mean is linear in the drift, so two values of it are enough."""

    def total_change(drift: float) -> Floats:
        question = FeatureSums(selection=training, scaling=scaling.replace(drift=np.full(1, drift)))
        return ask(question)[1, view_columns(study, scaling, "change")]

    change = total_change(0)
    elapsed = change - total_change(1)
    return change * _inverse(elapsed, 1e-9)


def _with_feature_moments(scaling: Scaling, sums: Floats, groups: NDArray[np.str_]) -> Scaling:
    mean, square = sums[1:] / sums[0]
    variance = np.maximum(square - mean**2, 0)
    # The patches of one band share a spread, so that empty background is not blown up to the size of anatomy.
    for group in set(groups[scaling.table_gain.size :]):
        members = (groups == group) & (square > 0)
        variance[members] = variance[members].sum() / max(members.sum(), 1)
    return scaling.replace(feature_mean=mean, feature_gain=_inverse(np.sqrt(variance), 1e-6 * np.sqrt(square) + 1e-8))


def _inverse(spread: Floats, rounding: Floats | float) -> Floats:
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > rounding)
