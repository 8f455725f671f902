"""Reading one of the site's data sets for a study, and noticing when it changes."""

import hashlib
import json
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.core.files import stamp
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.reading import Reading, read
from surlon.data.cohort.records import Records
from surlon.data.tables.findings import Findings
from surlon.protocol.codes import Code, Refusal
from surlon.study.schema import Study
from surlon_client.cover import seed_of_test_sets
from surlon_client.exclusions import Exclusions, names_of
from surlon_client.settings import DataSet

_LEAST_SECONDS_BETWEEN_READS = 30
_READING_SHARE = 0.01
_SCANS_CHECKED_AT_ONCE = 256


def reading_of(
    study: Study, data_set: DataSet, watch: Watcher = unwatched, *, approved: bool = False, legacy: bool = False
) -> Reading:
    """Without the patients who have withdrawn, whose scans are not opened."""
    if objection := objection_of(data_set.exclusions(), study, data_set.path):
        raise UserError(f"Patients have withdrawn from {data_set.path}. The study {objection}")
    return read(study, data_set.path, Findings(), local=data_set, approved=approved, legacy=legacy, watch=watch)


def objection_of(exclusions: Exclusions, study: Study, export: Path) -> str | None:
    """Why the study could not leave out those who have withdrawn, or could not hide that."""
    if exclusions.entries and not reads_ids(study.data.patient, export):
        return "reads no ids by which to leave them out. Have the coordinator set [data] patient."
    if not study.is_private and seed_of_test_sets(study) in exclusions.retired_seeds:
        return (
            f"has seed = {study.seed}, whose test sets at this site are so small that comparing a new run with an "
            "earlier one could reveal who has withdrawn. Have the coordinator use another, such as "
            f"{max(exclusions.retired_seeds) + 1}."
        )
    return None


def reads_ids(patient_column: str | None, export: Path) -> bool:
    """A BIDS folder has them by itself."""
    return bool(patient_column) or export.is_dir()


def _scan_files(reading: Reading) -> list[Path]:
    return [Path(path) for visit in (reading.scans.files if reading.scans else ()) for path in visit.paths]


def outside_bounds(study: Study, records: Records) -> Iterator[str]:
    """For the operator alone: inputs that leave their public range, which usually means another unit."""
    for name, column in zip(study.data.numeric, records.numeric.T, strict=True):
        low, high = study.privacy.bounds.get(name, (-np.inf, np.inf))
        if outside := np.count_nonzero((column < low) | (column > high)):
            yield (
                f"{outside} of {len(column)} values of '{name}' lie outside its public range, {low:g} to {high:g}. "
                "The guarantee holds anyway, but the model suffers if the column is in another unit."
            )


def patients_in_study(study: Study, records: Records) -> int:
    """How many are in the cohort of at least one landmark."""
    return int(np.any([records.at_risk(start) for start in study.prediction.starts], axis=0).sum())


def further_outcomes(records: Records) -> dict[str, NDArray[Any]]:
    """What the records have beside a time and an event for each patient."""
    rows = {f"row_{name}": column for name, column in vars(records.episodes).items()} if records.episodes else {}
    columns = {"competing": records.competing, "entry": records.entry, **rows}
    return {name: column for name, column in columns.items() if column is not None}


def data_hash(records: Records) -> str:
    """Of what the study uses, as it was parsed. Saving a table again, or adding a column, does not change it."""
    digest = hashlib.sha256()
    columns = (records.keys, records.offsets, records.visit_time, records.numeric, records.categorical)
    for column in (
        *columns,
        records.outcome.time,
        records.outcome.event,
        records.held_out,
        records.scan_index >= 0,
        records.scan_failed,
        np.sort(records.left_out.reason),
    ):
        if column is not None:
            digest.update(np.ascontiguousarray(column).data)
    for name, column in further_outcomes(records).items():
        digest.update(name.encode() + column.tobytes())
    if records.scans is not None:
        for row in records.scan_index[records.scan_index >= 0]:
            digest.update(np.ascontiguousarray(records.scans[row]).data)
    if records.descriptors is not None:
        digest.update(records.descriptors[records.scan_index[records.scan_index >= 0]].data)
    if records.scanner is not None:
        digest.update(json.dumps(records.scanner.tolist()).encode())
    return digest.hexdigest()


def without_cover(records: Records, data_set: DataSet) -> Records:
    """Whom an exact study sums. Its inner folds are dealt anew, because a cover is not spread over those."""
    exclusions = data_set.exclusions()
    if not exclusions.entries or not (aside := exclusions.set_aside(names_of(records.patients))).any():
        return records
    draw = int.from_bytes(hashlib.sha256(records.keys[aside].tobytes()).digest()[:8])
    return replace(records.without(aside), draw=draw)


def pinned_hash(records: Records, data_set: DataSet) -> str:
    """What an exact study's approval and runs are bound to: the records, and which of them are set aside."""
    hashed, draw = data_hash(records), without_cover(records, data_set).draw
    return hashlib.sha256(f"{hashed} {draw}".encode()).hexdigest() if draw else hashed


def read_as_approved(study: Study, data_set: DataSet, approved: str, watch: Watcher = unwatched) -> Reading:
    """An exact study's data, if they have the `pinned_hash` that was approved. Otherwise a `Refusal`."""

    def attempt(*, legacy: bool) -> Reading:
        try:
            reading = reading_of(study, data_set, watch, approved=True, legacy=legacy)
            records = reading.checked()
        except UserError as error:
            raise Refusal(Code.DATA_CHANGED, f"the data can no longer be read: {error}") from error
        if pinned_hash(records, data_set) != approved:
            changed = f"{data_set.path} no longer holds the data that were approved"
            raise Refusal(Code.DATA_CHANGED, "\n".join([changed, *records.scan_failures]))
        return reading

    try:
        return attempt(legacy=False)
    except Refusal as refusal:
        try:
            # What was approved under release 0.1.0 stays as it was, so that its runs can go on.
            return attempt(legacy=True)
        except Refusal:
            raise refusal from refusal.__cause__


class ApprovedData:
    """The records that an exact study sums, kept in memory for as long as the files still hold what was approved."""

    def __init__(self, study: Study, data_set: DataSet, approved: str) -> None:
        self._study, self._data_set, self._approved = study, data_set, approved
        self._run: str | None = None
        self.records = self._read()

    @property
    def scan_files(self) -> list[Path]:
        return [path for path, _ in self._scans]

    def require_unchanged(self, run: str) -> None:
        """A file's stamp shows most changes. For the rest, all is read again for each run, and now and then."""
        is_due = self._run not in (None, run) or time.monotonic() > self._next_read
        if is_due or self._tables != self._table_stamps() or self._a_scan_has_changed():
            self._read()
        self._run = run

    def _table_stamps(self) -> list[tuple[int, ...]]:
        return list(map(stamp, self._data_set.files))

    def _a_scan_has_changed(self) -> bool:
        """The files take turns, so that a large cohort does not slow every answer."""
        for _ in range(min(len(self._scans), _SCANS_CHECKED_AT_ONCE)):
            self._scans.rotate()
            path, seen = self._scans[0]
            if stamp(path) != seen:
                return True
        return False

    def _read(self) -> Records:
        began, tables = time.monotonic(), self._table_stamps()
        self._next_read = -math.inf
        # One list for the hash and for the cover, should `site exclude` add to it meanwhile.
        data_set = self._data_set.heeding(self._data_set.exclusions().ids)
        reading = read_as_approved(self._study, data_set, self._approved)
        self._tables, self._scans = tables, deque((path, stamp(path)) for path in _scan_files(reading))
        self._next_read = began + max(_LEAST_SECONDS_BETWEEN_READS, (time.monotonic() - began) / _READING_SHARE)
        return without_cover(reading.checked(), data_set)
