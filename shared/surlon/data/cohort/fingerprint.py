"""Whom a run summed over, as hashes that stay at the site. A later run is compared with it."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import EVERYONE, Selection, scramble, trainings
from surlon.study.schema import Study

PARTS = ("table", "scans", "outcome")
"""Counted apart, so that many patients' longer follow-up cannot hide a few patients' corrected inputs."""


class Fingerprint(Bundle):
    patients: Array
    """(n,) their keys."""
    test_set: Array
    """(n,) the one that each is in, or -1."""
    final: Selection
    """Whom the delivered model trained on."""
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
            if records.scan_failed is not None:
                by_visit["scans", "brightness"][records.scan_failed] = np.nan
        rank = scramble((np.arange(len(records.owner)) - records.offsets[records.owner]).astype(np.uint64))
        hashes = {("outcome", "end"): _follow_up(records)}
        if records.competing is not None:
            hashes["outcome", "competing"] = records.competing.astype(np.uint64)
        for field, values in by_visit.items():
            hashes[field] = np.zeros(len(records), np.uint64)
            np.add.at(hashes[field], records.owner, _hashed(rank, values))
        test_set, stacked = test_sets(study, records), np.array(list(hashes.values())).astype(np.uint32)
        return cls(
            patients=records.keys, test_set=test_set, final=trainings(study)[-1], fields=tuple(hashes), hashes=stacked
        )

    def without_tests(self) -> Self:
        """Of a run that evaluates a model on everyone."""
        return self.replace(test_set=np.full(len(self.patients), -1), final=EVERYONE)

    def forgetting(self, patients: NDArray[np.bool_]) -> Self:
        """Of these patients it keeps only that their test set had one more, who is in no later run."""
        nobody = np.random.default_rng().integers(2**64, size=patients.sum(), dtype=np.uint64)
        return self.replace(
            patients=np.append(self.patients[~patients], nobody),
            test_set=np.append(self.test_set[~patients], self.test_set[patients]),
            hashes=np.pad(self.hashes[:, ~patients], ((0, 0), (0, len(nobody)))),
        )

    def differences(self, other: Self, selection: Selection, of_other: Selection) -> list[int]:
        """Patients in only one of the two selections, plus those changed: in the least changed input, and in each part.

        Ids alone would not do, since two unrelated cohorts may both be numbered from 1.
        """
        own, theirs = np.flatnonzero(self._holds(selection)), np.flatnonzero(other._holds(of_other))
        _, here, there = np.intersect1d(self.patients[own], other.patients[theirs], return_indices=True)
        moved, earlier = len(own) + len(theirs) - 2 * len(here), dict(zip(other.fields, other.hashes, strict=True))
        changed: dict[str, list[NDArray[np.bool_]]] = {part: [] for part in PARTS}
        for field, hashes in zip(self.fields, self.hashes, strict=True):
            if field in earlier:
                changed[field[0]].append(hashes[own[here]] != earlier[field][theirs[there]])
        least = min((int(each.sum()) for each in changed["table"] + changed["scans"]), default=len(here))
        return [moved + least, *(moved + int(np.any(each, axis=0).sum()) if each else 0 for each in changed.values())]

    def _holds(self, selection: Selection) -> NDArray[np.bool_]:
        return ((self.test_set == selection.fold) == (selection.role == "test")) | (selection.role == "all")


def test_sets(study: Study, records: Records) -> NDArray[np.int64]:
    """(n,) the one that each patient is in, or -1."""
    test_set = np.full(len(records), -1)
    for fold in range(study.held_out_folds):
        test_set[Selection(role="test", fold=fold).mask(records, study)] = fold
    return test_set


def _follow_up(records: Records) -> NDArray[np.uint64]:
    """A late entry, or rows after the end, change a patient's part in the sums, also against a study without them."""
    outcome, episodes = records.outcome, records.episodes
    hashes = _hashed(outcome.event.astype(np.uint64), outcome.time)
    if outcome.entry is not None:
        hashes = np.where(outcome.entry > 0, _hashed(hashes, outcome.entry), hashes)
    if episodes:
        status = episodes.event + 2 * (episodes.competing is not None and episodes.competing)
        later = episodes.time > outcome.time[records.owner]
        np.add.at(hashes, records.owner[later], _hashed(status.astype(np.uint64), episodes.time)[later])
    return hashes


def _hashed(state: NDArray[np.uint64], values: NDArray[np.float64]) -> NDArray[np.uint64]:
    # Adding zero makes −0 into 0.
    return scramble(state + np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64))
