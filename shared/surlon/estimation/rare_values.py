"""Inputs that would single out a few patients. The sums in such a column would be those patients' own."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.lockstep import together
from surlon.data.cohort.roles import Selection
from surlon.estimation.small_counts import is_few
from surlon.features.history import view_count
from surlon.features.moments import DepartureCounts
from surlon.features.question import Ask
from surlon.features.table import column_names
from surlon.questions.differences import LookalikeCounts
from surlon.study.schema import Study

_SHARE_OF_A_FEW = 0.1


def common_enough(
    ask: Ask, study: Study, training: Selection, mean: Floats, patients: Floats
) -> tuple[NDArray[np.bool_], list[str]]:
    """(views, columns) which may be used, and a note on each column that may not. `patients` have a value in each."""
    names, min_cell = column_names(study), study.privacy.min_cell
    why = {
        name: f"fewer than {min_cell} training patients have it"
        for name, count in zip(names, patients, strict=True)
        if count < min_cell
    }
    usable = np.tile(patients >= min_cell, (view_count(study), 1))
    if min_cell > 1 and names:
        # Where nearly everyone has one value, that is 0, a code or a detection limit: a round number near the mean.
        usual = np.stack([0 * mean, np.rint(mean), [float(f"{value:.2g}") for value in mean]])
        counts, alike = together(
            lambda: ask(DepartureCounts(selection=training, usual=usual, mean=mean)),
            lambda: ask(LookalikeCounts(selection=training)) if LookalikeCounts.applies_to(study) else None,
        )
        within, counts = np.split(counts, [2 * (study.model.baseline == "site")])
        for name in np.array(names)[is_few(within, min_cell).any(axis=0)].tolist():
            why.setdefault(name, f"fewer than {min_cell} training patients differ from the rest of their site in it")
        levels, sides, changes = np.split(counts, [len(usual), len(usual) + 2])
        # Or they all lie on one side of the mean, which the few outweigh.
        sides = np.where(sides <= _SHARE_OF_A_FEW * patients, sides, min_cell)
        for name, differing, far in zip(names, levels.min(axis=0), sides.min(axis=0), strict=True):
            if 0 < differing < min_cell:
                why.setdefault(name, f"fewer than {min_cell} training patients differ from the rest in it")
            elif 0 < far < min_cell:
                why.setdefault(name, f"fewer than {min_cell} training patients' values outweigh all others. Check them")
        why |= _merged_levels(study, why, levels[0], patients)
        if alike is not None:
            why |= _lookalikes(study, why, alike)
        usable[1:] &= changes >= min_cell
        usable &= ~np.isin(names, list(why))
    return usable, [f"'{name}' is not used: {reason}." for name, reason in why.items()]


def _merged_levels(study: Study, dropped: dict[str, str], at_level: Floats, patients: Floats) -> dict[str, str]:
    """The levels without an indicator count as one. If even together they are rare, the commonest joins them."""
    names, start, merged = column_names(study), len(study.data.numeric), {}
    for levels in study.data.categorical.values():
        own = range(start, start := start + len(levels) - 1)
        kept = [column for column in own if names[column] not in dropped]
        if kept and 0 < patients[kept[0]] - at_level[kept].sum() < study.privacy.min_cell:
            merged[names[max(kept, key=at_level.__getitem__)]] = (
                f"it is merged with the reference level '{levels[0]}', which is rare"
            )
    return merged


def _lookalikes(study: Study, dropped: dict[str, str], counts: Floats) -> dict[str, str]:
    """The later of two columns whose difference, or whose sum, is a rare value."""
    names, min_cell = column_names(study), study.privacy.min_cell
    rare = np.logical_or(*is_few(counts, min_cell))
    return {
        names[second]: f"'{names[first]}' determines it for all but fewer than {min_cell} training patients"
        for second, first in lookalikes(LookalikeCounts.pairs(study), rare, np.isin(names, list(dropped))).items()
    }


def lookalikes(
    pairs: tuple[NDArray[np.intp], ...], alike: NDArray[np.bool_], dropped: NDArray[np.bool_]
) -> dict[int, int]:
    """The columns to drop besides, so that no `alike` pair remains, each with the earlier one that it is like."""
    found: dict[int, int] = {}
    for first, second in np.column_stack(pairs)[alike].tolist():
        if not (dropped[first] or dropped[second] or first in found or second in found):
            found[second] = first
    return found
