"""Normalisation, and the feature groups' statistics, from exact sums over the training patients."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Bundle
from surlon.core.errors import UserError
from surlon.data.cohort.roles import Selection
from surlon.features.cells import NullModel
from surlon.features.design import Design, feature_groups
from surlon.features.group import FeatureGroup
from surlon.features.history import view_count
from surlon.features.moments import FeatureSums, InputCounts, InputSquares, InputSums
from surlon.features.question import Ask, Question
from surlon.features.scaling import Scaling, gain_of
from surlon.features.table import column_names
from surlon.models.adapter import refusal
from surlon.models.conformance import check_features
from surlon.study.schema import Study


class FittedScaling(Bundle):
    scaling: Scaling
    notes: tuple[str, ...]
    screened: bool = False
    """Whether any feature was found by looking at outcomes."""


def fit_scaling(ask: Ask, study: Study, training: Selection, null: NullModel | None = None) -> FittedScaling:
    """Given the training patients' `null` model, the feature groups also screen for what goes with the outcome."""
    inputs, notes = _fit_inputs(ask, study, training)
    found = inputs if null is None else screened(ask, study, inputs, null)
    return FittedScaling(scaling=fit_features(ask, study, training, found), notes=notes, screened=bool(found.groups))


def screened(ask: Ask, study: Study, scaling: Scaling, null: NullModel) -> Scaling:
    for group in feature_groups(study):
        scaling = scaling.with_statistics(group.name, group(study, scaling).screen(_listed(ask, study, group), null))
    return scaling


def fit_features(ask: Ask, study: Study, training: Selection, scaling: Scaling) -> Scaling:
    """Each group's statistics that use no outcome, and then the mean and spread of every feature."""
    design = Design(study, scaling).unstandardised()
    if not design.columns:
        return scaling
    for group in feature_groups(study):
        statistics = group(study, design.scaling).fit(_listed(ask, study, group), training)
        design = Design(study, design.scaling.with_statistics(group.name, statistics)).unstandardised()
    check_features(study, design.scaling)
    seen, *sums = ask(FeatureSums(selection=training, scaling=design.scaling))
    mean, square = sums / np.maximum(seen, 1)
    variance, blocks = np.maximum(square - mean**2, 0), design.of_columns("block")
    for block in set(blocks[design.of_columns("shares_spread")]):
        members = (blocks == block) & (square > 0)
        variance[members] = variance[members].sum() / max(members.sum(), 1)
    gain = gain_of(np.sqrt(variance), 1e-6 * np.sqrt(square) + 1e-8)
    return design.scaling.replace(feature_mean=mean, feature_gain=gain)


def _listed(ask: Ask, study: Study, group: type[FeatureGroup]) -> Ask:
    """Sites would refuse any other question, and could not say why."""

    def checked(question: Question) -> NDArray[np.float64]:
        if type(question) not in (FeatureSums, *group.questions):
            raise refusal(study, f"{group.__name__} asks {type(question).__name__}. List that in its `questions`.")
        return ask(question)

    return checked


def _fit_inputs(ask: Ask, study: Study, training: Selection) -> tuple[Scaling, tuple[str, ...]]:
    """Means first, then spreads about them in units of the values' own size: both stay exact in fixed point."""
    names, views, channels, min_cell = (
        column_names(study),
        view_count(study),
        study.scan_channels,
        study.privacy.min_cell,
    )
    *enough, enough_scans = ask(InputCounts(selection=training)) >= min_cell
    if channels and not enough_scans:
        raise UserError(
            f"Fewer than [privacy] min_cell = {min_cell} training patients have a scan by the last landmark. "
            "Use later landmarks, or remove [data] image."
        )

    seen, total, size = ask(InputSums(selection=training, columns=np.array(enough, bool))).T
    mean, size = total / np.maximum(seen, 1), size / np.maximum(seen, 1)
    scan_shape = (channels, *study.scans.size)
    unit = gain_of(np.append(size[: len(names)], size[len(names) :: np.prod(scan_shape[1:])]), 0)
    scaling = Scaling(
        table_mean=mean[: len(names)],
        table_gain=np.tile(unit[: len(names)], (views, 1)),
        scan_mean=mean[len(names) :].reshape(scan_shape).astype(np.float32),
        scan_gain=np.tile(unit[len(names) :], (views, 1)),
        feature_mean=np.zeros(0),
        feature_gain=np.zeros(0),
    )

    squares = ask(InputSquares(selection=training, scaling=scaling))
    rounding = np.where(np.arange(len(unit)) < len(names), 1e-9, 1e-6)  # Scans are float32.
    gain = unit * gain_of(np.sqrt(squares[:-1] / np.maximum(squares[-1], 1)), rounding)
    scaling = scaling.replace(table_gain=gain[:, : len(names)], scan_gain=gain[:, len(names) :])
    notes = [
        f"'{name}' is not used: "
        + ("it is the same for every training patient." if has else f"fewer than {min_cell} training patients have it.")
        for name, has, used in zip(names, enough, scaling.table_gain[0], strict=True)
        if not used
    ]
    return scaling, tuple(notes)
