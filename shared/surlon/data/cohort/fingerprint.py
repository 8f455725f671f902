"""Whom a run summed over, as hashes that stay at the site. A later run is compared with it."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection, scramble
from surlon.study.schema import Study

PARTS = ("table", "scans", "outcome")
"""Counted apart, so that many patients' longer follow-up cannot hide a few patients' corrected inputs."""


class Fingerprint(Bundle):
    patients: Array
    """(n,) their keys."""
    test_set: Array
    """(n,) the one that each is in, or -1."""
    fields: tuple[tuple[str, str], ...]
    """Each one's part and name. Two studies are compared in the fields that both read."""
    hashes: Array
    """(fields, n)"""

    @classmethod
    def of(cls, study: Study, records: Records, table: dict[str, NDArray[np.float64]]) -> Self:
        """`table` has each input column's value at every visit."""
        by_visit = {("table", name): values for name, values in table.items()}
        by_visit["outcome", "visit times"] = records.visit_time
        if records.scans is not None:
            brightness = [records.scans[row].sum(dtype=np.float64) if row >= 0 else 0.0 for row in records.scan_index]
            by_visit["scans", "brightness"] = np.array(brightness)
        rank = scramble((np.arange(len(records.owner)) - records.offsets[records.owner]).astype(np.uint64))
        hashes = {("outcome", "end"): _hashed(records.outcome.event.astype(np.uint64), records.outcome.time)}
        for field, values in by_visit.items():
            hashes[field] = np.zeros(len(records), np.uint64)
            np.add.at(hashes[field], records.owner, _hashed(rank, values))
        test_set = np.full(len(records), -1)
        for fold in range(study.held_out_folds):
            test_set[Selection(role="test", fold=fold).mask(records, study)] = fold
        stacked = np.array(list(hashes.values())).astype(np.uint32)
        return cls(patients=records.keys, test_set=test_set, fields=tuple(hashes), hashes=stacked)

    def differences(self, other: Self, selection: Selection) -> list[int]:
        """How many patients `selection` holds in only one of the two; then, for each part, those plus the changed."""
        own, theirs = (np.flatnonzero(each._holds(selection)) for each in (self, other))
        _, here, there = np.intersect1d(self.patients[own], other.patients[theirs], return_indices=True)
        moved, changed = len(own) + len(theirs) - 2 * len(here), {part: np.zeros(len(here), bool) for part in PARTS}
        earlier = dict(zip(other.fields, other.hashes, strict=True))
        for field, hashes in zip(self.fields, self.hashes, strict=True):
            if field in earlier:
                changed[field[0]] |= hashes[own[here]] != earlier[field][theirs[there]]
        return [moved, *(moved + int(each.sum()) for each in changed.values())]

    def _holds(self, selection: Selection) -> NDArray[np.bool_]:
        return ((self.test_set == selection.fold) == (selection.role == "test")) | (selection.role == "all")


def _hashed(state: NDArray[np.uint64], values: NDArray[np.float64]) -> NDArray[np.uint64]:
    # Adding zero makes −0 into 0.
    return scramble(state + np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64))
