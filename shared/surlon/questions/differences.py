"""Two runs, or two columns, that differ in a few patients would show those few in the difference between their sums."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.blocks import count_patients
from surlon.data.cohort.fingerprint import PARTS, Fingerprint
from surlon.data.cohort.roles import EVERYONE, Selection, tests
from surlon.features.question import Question
from surlon.features.table import column_names, table_blocks, table_values
from surlon.features.workspace import Workspace
from surlon.study.schema import Study

_BANDS, _SLOTS_IN_A_BAND = 3, 700
SLOTS = _BANDS * _SLOTS_IN_A_BAND
"""Runs that share a slot add up, and a small count could hide behind a large one. So each has one in every band."""
MOST_COLUMNS_COMPARED = 200
_FEWEST_PATIENTS, _COMPARISONS = 64, 2**16


def fingerprint_of(site: Workspace) -> Fingerprint:
    def build() -> Fingerprint:
        records = site.seen.take(np.flatnonzero(site.at_risk.any(axis=1)))
        table = dict(zip(column_names(site.study), table_values(site.study, records).T, strict=True))
        return Fingerprint.of(site.study, records, table)

    return site.keep("fingerprint", None, build)


def slots_of(run: str) -> list[int]:
    draws = np.frombuffer(blake2b(run.encode(), digest_size=4 * _BANDS).digest(), "<u4").tolist()
    return [band * _SLOTS_IN_A_BAND + draw % _SLOTS_IN_A_BAND for band, draw in enumerate(draws)]


def earlier_runs(site: Workspace) -> Iterator[tuple[Fingerprint, list[int]]]:
    """Each fingerprint once, with the slots of all the runs that share it."""
    alike: dict[int, tuple[Fingerprint, list[int]]] = {}
    for run, earlier in site.earlier.items():
        alike.setdefault(id(earlier), (earlier, []))[1].extend(slots_of(run))
    return iter(alike.values())


class ChangedPatients(Question):
    """(slots, selections, 1 + parts) `Fingerprint.differences` from each earlier run, in slots that its name gives."""

    reveals: ClassVar[str] = "how many patients are new, gone or changed since each earlier run of the same sites"

    trains: bool
    """Otherwise the run evaluates a model on everyone."""

    def selections(self, study: Study) -> list[Selection]:
        """A single test set needs no count: once training has changed, it is scored by another model."""
        trainings = [Selection(role="train", fold=fold) for fold in range(study.folds or 1)]
        return [EVERYONE, *trainings, *(tests(study) if study.folds else ())] if self.trains else [EVERYONE]

    def shape(self, study: Study) -> tuple[int, ...]:
        return SLOTS, len(self.selections(study)) + self.trains, 1 + len(PARTS)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        counts = np.zeros(self.shape(site.study))
        for earlier, slots in earlier_runs(site):
            own = fingerprint_of(site)
            pairs = [(each, each) for each in self.selections(site.study)] + [(own.final, earlier.final)] * self.trains
            np.add.at(counts, slots, np.array([own.differences(earlier, *pair) for pair in pairs])[None])
        return counts


class LookalikeCounts(Question):
    """(2, pairs of columns) patients in whom one column is not the other; then those in whom it is not 1 − the other.

    A site stops counting at `min_cell`, which is all that the total has to reach.
    """

    reveals: ClassVar[str] = (
        "whether two inputs are the same in all but a few patients, so that one of them can be left out"
    )

    selection: Selection

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        """Of a wider table, a run sums too little to give a row."""
        return study.privacy.min_cell > 1 and 1 < len(column_names(study)) <= MOST_COLUMNS_COMPARED

    @staticmethod
    def pairs(study: Study) -> tuple[NDArray[np.intp], ...]:
        return np.triu_indices(len(column_names(study)), 1)

    def shape(self, study: Study) -> tuple[int, ...]:
        return 2, len(self.pairs(study)[0])

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        blocks = table_blocks(site.study, site.records, *site.landmark_visits(self.selection))
        levels = ((views[:, 0], firsts) for views, firsts in blocks)
        return differing_patients(levels, self.pairs(site.study), site.study.privacy.min_cell)


def differing_patients(
    blocks: Iterable[tuple[NDArray[np.float64], NDArray[np.int64]]], pairs: tuple[NDArray[np.intp], ...], most: int
) -> NDArray[np.float64]:
    """`LookalikeCounts` of blocks of values, shaped (rows, columns), each with its patients' first rows."""
    counts = np.zeros((2, len(pairs[0])))
    for values, firsts in blocks:
        starts, at = np.append(firsts, len(values)), 0
        while at < len(firsts):
            if not len(unsettled := np.flatnonzero(counts.min(axis=0) < most)):
                return np.minimum(counts, most)
            # The first few patients settle most pairs.
            own = starts[at : (at := at + max(_FEWEST_PATIENTS, _COMPARISONS // len(unsettled))) + 1]
            one, two = (values[own[0] : own[-1], columns[unsettled]] for columns in pairs)
            either = ~(np.isnan(one) & np.isnan(two))
            counts[:, unsettled] += [
                count_patients((one != each) & either, own[:-1] - own[0]) for each in (two, 1 - two)
            ]
    return np.minimum(counts, most)
