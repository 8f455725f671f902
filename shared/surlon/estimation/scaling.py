"""Normalisation, and the feature groups' statistics, from exact sums over the training patients."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Bundle
from surlon.core.errors import UserError
from surlon.data.cohort.roles import EVERYONE, Selection
from surlon.estimation.knots import find_histograms, rank_knots
from surlon.estimation.rare_values import common_enough
from surlon.estimation.splines import counted_splines
from surlon.estimation.summaries import fit_summaries
from surlon.features.cells import NullModel
from surlon.features.design import Design, feature_groups
from surlon.features.group import FeatureGroup
from surlon.features.history import VIEWS
from surlon.features.levels import DoubtfulLevels
from surlon.features.moments import FeatureSums, InputCounts, InputSquares, InputSums, SpanCounts
from surlon.features.patches import Patching
from surlon.features.question import Ask, Question, split_answer
from surlon.features.rounding import rounded_gain, rounded_mean
from surlon.features.scaling import Scaling, gain_of
from surlon.features.site_profile import SiteProfile
from surlon.features.table import column_names
from surlon.models.adapter import refusal
from surlon.models.conformance import check_features
from surlon.study.schema import Study


class FittedScaling(Bundle):
    scaling: Scaling
    notes: tuple[str, ...]
    screened: bool = False
    """Whether any feature was found by looking at outcomes."""
    levels: DoubtfulLevels | None = None


def fit_scaling(
    ask: Ask, study: Study, training: Selection, null: NullModel | None = None, events: float = 0
) -> FittedScaling:
    """Given the training patients' `null` model, the feature groups also screen for what goes with the outcome.

    The more `events` they have, the more knots a spline gets.
    """
    inputs, notes, levels = fit_inputs(ask, study, training, events, compare=True)
    if study.data.stop:  # The hazard ratios choose their own columns, from all the rows.
        whose = " is not used by the prediction model, which takes its inputs at the landmark:"
        notes = tuple(note.replace(" is not used:", whose) for note in notes)
    found = inputs if null is None else screened(ask, study, inputs, null)
    scaling = fit_features(ask, study, training, found)
    return FittedScaling(scaling=scaling, notes=notes, screened=bool(found.groups), levels=levels)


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
    patients = seen / len(study.prediction.landmarks)
    gain = rounded_gain(study, gain, patients)
    return design.scaling.replace(feature_mean=rounded_mean(study, mean, gain, patients), feature_gain=gain)


def _listed(ask: Ask, study: Study, group: type[FeatureGroup]) -> Ask:
    """Sites would refuse any other question, and could not say why."""

    def checked(question: Question) -> NDArray[np.float64]:
        if type(question) not in (FeatureSums, *group.questions):
            raise refusal(study, f"{group.__name__} asks {type(question).__name__}. List that in its `questions`.")
        return ask(question)

    return checked


def _slopes_are_safe(ask: Ask, study: Study, training: Selection) -> bool:
    """Not if all but a few patients' scans are equally far apart: the total slope and change would then show those."""
    min_cell = study.privacy.min_cell
    if min_cell == 1 or not SpanCounts.applies_to(study):
        return True
    patients = ask(SpanCounts(selection=training))[0]
    if 0 < patients < min_cell:
        raise UserError(
            f"Fewer than [privacy] min_cell = {min_cell} training patients have a second scan by the last landmark, "
            "and sums would reveal how theirs changed. Blank those later scans, use other landmarks, or set epsilon."
        )
    if not (patients and study.model.changes) or study.scans.prepared_as == "morphometry":
        return True
    spans = SpanCounts(selection=training, totals=True)
    return not 0 < ask(spans.replace(usual=ask(spans)[1] / patients))[2:].min() < min_cell


def compare_sites(ask: Ask, study: Study) -> None:
    """Let each site see whether it is plainly unlike the others, in a run that sums no inputs."""
    ask(InputCounts(selection=EVERYONE, profiles=_counts_and_profiles(ask, study, EVERYONE)[1]))


def _counts_and_profiles(ask: Ask, study: Study, selection: Selection) -> list[Floats]:
    question = InputCounts(selection=selection)
    return split_answer(ask(question.replace(profiled=True)), [question.shape(study), SiteProfile.shape(study)])


def fit_inputs(
    ask: Ask, study: Study, training: Selection, events: float, *, compare: bool = False
) -> tuple[Scaling, tuple[str, ...], DoubtfulLevels]:
    """Means first, then spreads about them in units of the values' own size: both stay exact in fixed point.

    With `compare`, a site that is plainly unlike the others refuses before any input is summed.
    """
    names, channels, min_cell = column_names(study), study.scan_channels, study.privacy.min_cell
    patching = Patching.of(study)
    counts, profiles = (
        _counts_and_profiles(ask, study, training) if compare else (ask(InputCounts(selection=training)), None)
    )
    if channels and counts[-1] < min_cell:
        raise UserError(
            f"Fewer than [privacy] min_cell = {min_cell} training patients have a scan by the last landmark. "
            "Use later landmarks, or remove [data] image."
        )
    has_slopes = _slopes_are_safe(ask, study, training)
    seen, total, size = ask(InputSums(selection=training, columns=counts[:-1] >= min_cell, profiles=profiles)).T
    (mean, patch_means), (size, patch_sizes) = (
        np.split(sums / np.maximum(seen, 1), [len(names)]) for sums in (total, size)
    )
    # A patient is a row at each of their landmarks.
    levels = DoubtfulLevels.of(
        study, mean, seen, min_cell * seen[: len(names)] / np.maximum(counts[:-1], 1), exact=True
    )
    usable, notes = common_enough(ask, study, training, mean, counts[:-1])
    unit = gain_of(np.append(size, patch_sizes.reshape(patching.patches, channels).mean(0)), 0)
    unit = unit * np.pad(usable, ((0, 0), (0, channels)), constant_values=True)
    unit[VIEWS.index("slope") :, len(names) :] *= has_slopes

    def scaling_of(mean: Floats, patch_means: Floats, gain: Floats) -> Scaling:
        scan_mean = patching.spread(patch_means) if channels else np.zeros((0, *patching.size), np.float32)
        table_gain, scan_gain = np.split(gain, [len(names)], axis=1)
        none = np.zeros(0)
        return Scaling(
            table_mean=mean,
            table_gain=table_gain,
            scan_mean=scan_mean,
            scan_gain=scan_gain,
            feature_mean=none,
            feature_gain=none,
        )

    squares = ask(InputSquares(selection=training, scaling=scaling_of(mean, patch_means, unit)))
    rounding = np.where(np.arange(unit.shape[1]) < len(names), 1e-9, 1e-6)  # Scans are float32.
    gain = unit * gain_of(np.sqrt(squares[:-1] / np.maximum(squares[-1], 1)), rounding)
    notes += [
        f"'{name}' is not used: it is the same for every training patient."
        for name, kept, used in zip(names, usable[0], gain[0], strict=False)
        if kept and not used
    ]
    patients = np.append(counts[:-1], [counts[-1]] * channels)
    gain = rounded_gain(study, gain, patients)
    patch_means = rounded_mean(
        study, patch_means.reshape(patching.patches, channels), gain[0, len(names) :], counts[-1]
    )
    scaling = scaling_of(rounded_mean(study, mean, gain[0, : len(names)], counts[:-1]), patch_means, gain)
    histograms = find_histograms(ask, study, training, scaling, counts[:-1])
    splines, straight = counted_splines(study, scaling, histograms, events)
    scaling = scaling.replace(splines=splines)
    if study.summarises:
        scaling = fit_summaries(ask, study, training, scaling, rank_knots(study, histograms))
    return scaling, (*notes, *straight), levels
