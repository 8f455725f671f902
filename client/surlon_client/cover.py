"""Whom exact studies set aside together with a patient who withdraws, so that no difference of sums is that patient.

Each withdrawal takes patients who have never been cover. Any mix of runs that tells the latest from the earlier ones
then holds them all, so an earlier cover can take part again wherever the new one stands in for it.

A small site may have too few patients in a test set. It then retires the seed that dealt those sets: sums over sets
that are never summed again make no difference with anything, and only the site as a whole needs a cover.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Flags
from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.fingerprint import test_sets
from surlon.data.cohort.records import Records
from surlon.study.schema import Study
from surlon_client.exclusions import Hashes, names_of

_ENDINGS = 3


def seed_of_test_sets(study: Study) -> int | None:
    """None if the study has no test set, or they do not follow from the seed."""
    return None if study.data.split or study.evaluation.leave_site_out or not study.held_out_folds else study.seed


class Grouping(Bundle):
    """The smallest sets of a site's patients over which a study's sums, or their differences, are taken."""

    names: Array
    """(n,)"""
    traits: Array
    """(3, n) numbers for each one's test set, for how their follow-up ends, and for the landmarks that they reach."""
    measured: Array
    """(inputs that some lack, n)"""
    min_cell: int
    seed: int | None
    """See `seed_of_test_sets`."""

    @classmethod
    def of(cls, study: Study, records: Records) -> Self:
        at_risk = np.stack([records.at_risk(start) for start in study.prediction.starts], axis=1)
        cohort = records.take(np.flatnonzero(at_risk.any(axis=1)))
        fold, outcome = test_sets(study, cohort) + 1, cohort.outcome
        ending = outcome.event + 2 * (outcome.competing is not None and outcome.competing)
        landmarks = np.unique(at_risk[at_risk.any(axis=1)], axis=0, return_inverse=True)[1]
        by_visit = np.column_stack([~np.isnan(cohort.numeric), cohort.categorical >= 0, cohort.scan_index >= 0])
        measured = np.logical_or.reduceat(by_visit, cohort.offsets[:-1]).T
        return cls(
            names=names_of(cohort.patients),
            traits=np.stack([fold, ending, landmarks.ravel()]).astype(np.int16),
            measured=measured[measured.any(axis=1) & ~measured.all(axis=1)],
            min_cell=study.privacy.min_cell,
            seed=seed_of_test_sets(study),
        )

    def groups(self, retired: Set[int]) -> NDArray[np.int64]:
        """(2, n) by test set and ending, and by test set and landmarks."""
        fold, ending, landmarks = self.traits.astype(np.int64)
        fold *= self.seed not in retired
        return np.stack([_ENDINGS * fold + ending, (landmarks.max(initial=0) + 1) * fold + landmarks])

    def take(self, kept: Flags) -> Self:
        return self.replace(names=self.names[kept], traits=self.traits[:, kept], measured=self.measured[:, kept])


@dataclass(frozen=True)
class Cover:
    fresh: Hashes
    returned: Hashes
    retires: frozenset[int] = frozenset()
    """The seeds whose test sets it does not cover."""


def choose_cover(
    groupings: Sequence[Grouping], withdrawn: Hashes, used: Hashes, aside: Hashes, retired: Set[int] = frozenset()
) -> Cover | None:
    """With `withdrawn`, it makes up none or `min_cell` of every group. None if there are too few patients for that.

    `used` have been cover, and `aside` still are. Every way of ending in the patient's test set gives its `min_cell`,
    if it has so many, because the counts would otherwise tell the patient's outcome.
    """
    if cover := _drawn(groupings, withdrawn, used, aside, retired):
        return cover
    seeded = [each for each in groupings if each.seed is not None and each.seed not in retired]
    too_fine = [each for each in seeded if not _drawn([each], withdrawn, used, aside, retired)]
    for given_up in (too_fine, seeded):
        seeds = frozenset(each.seed for each in given_up if each.seed is not None)
        if cover := _drawn(groupings, withdrawn, used, aside, seeds | retired):
            return replace(cover, retires=seeds)
    return None


def _drawn(
    groupings: Sequence[Grouping], withdrawn: Hashes, used: Hashes, aside: Hashes, retired: Set[int]
) -> Cover | None:
    names = np.unique(np.concatenate([withdrawn, *(grouping.names for grouping in groupings)]))
    leaving = np.isin(names, withdrawn)
    groups, needed, wanted, measured = _side_by_side(groupings, names, leaving, retired)

    def sizes(patients: Flags) -> NDArray[np.int64]:
        return np.bincount(groups[:, patients].ravel(), minlength=len(needed))

    usable = leaving | ~np.isin(names, used)
    while (in_short_group := usable & (sizes(usable) < needed)[groups].any(axis=0)).any():
        usable &= ~in_short_group
    if (leaving & ~usable).any():
        return None
    wanted &= sizes(usable) > 0
    chosen, lot = leaving.copy(), np.random.default_rng().random(len(names))
    while (short := (begun := wanted | ((size := sizes(chosen)) > 0) | (needed == 0)) & (size < needed)).any():
        fills = short[groups].sum(axis=0)
        able = np.flatnonzero(usable & ~chosen & (fills > 0))
        # A group that is begun must be filled. Then a value that few of the chosen have would stand out in its sum.
        scarce = measured[measured[:, chosen].sum(axis=1) < needed.max()]
        order = lot[able], -scarce[:, able].sum(axis=0), -fills[able], (~begun)[groups[:, able]].sum(axis=0)
        chosen[able[np.lexsort(order)[0]]] = True
    replaced = (sizes(chosen) >= needed)[groups].all(axis=0)
    return Cover(names[chosen & ~leaving], names[np.isin(names, aside) & replaced & ~leaving])


def _side_by_side(
    groupings: Sequence[Grouping], names: Hashes, leaving: Flags, retired: Set[int]
) -> tuple[NDArray[np.int64], NDArray[np.int64], Flags, Flags]:
    """Each patient's groups, numbered through all groupings, with 0 for none; each group's `min_cell`; whether it is
    another ending in the test set of one who leaves; and who has each input that those who leave have."""
    groups, needed, wanted = np.zeros((2 * len(groupings), len(names)), np.int64), [0], [False]
    measured = [np.zeros((0, len(names)), bool)]
    for at, grouping in enumerate(groupings):
        place, labels = np.searchsorted(names, grouping.names), grouping.groups(retired)
        theirs = labels[0, leaving[place]] // _ENDINGS
        for row, own in enumerate(labels):
            count = own.max(initial=0) + 1
            groups[2 * at + row, place] = len(needed) + own
            needed += [grouping.min_cell] * count
            wanted += list(np.isin(np.arange(count) // _ENDINGS, theirs) & (row == 0 and grouping.min_cell > 1))
        inputs = grouping.measured[grouping.measured[:, leaving[place]].any(axis=1)]
        measured.append(np.zeros((len(inputs), len(names)), bool))
        measured[-1][:, place] = inputs
    return groups, np.array(needed), np.array(wanted), np.vstack(measured)
