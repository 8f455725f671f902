"""Reading one of the site's data sets for a study, and noticing when it changes."""

import hashlib
import json
import math
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.core.files import stamp
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.reading import read
from surlon.data.cohort.records import Records
from surlon.data.tables.findings import Findings
from surlon.protocol.codes import Code, Refusal
from surlon.study.schema import Study
from surlon_client.settings import DataSet

_LEAST_SECONDS_BETWEEN_READS = 30
_READING_SHARE = 0.01
_SCANS_CHECKED_AT_ONCE = 256


def read_data(
    study: Study, data_set: DataSet, watch: Watcher = unwatched, *, approved: bool = False, legacy: bool = False
) -> tuple[Records, list[Path]]:
    """The records, and the files of their scans."""
    reading = read(study, data_set.path, Findings(), local=data_set, approved=approved, legacy=legacy, watch=watch)
    files = [Path(path) for visit in (reading.scans.files if reading.scans else ()) for path in visit.paths]
    return reading.checked(), files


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


class ApprovedData:
    """The records that the operator approved, kept in memory for as long as the files still hold them."""

    def __init__(self, study: Study, data_set: DataSet, approved: str) -> None:
        self._study, self._data_set, self._approved = study, data_set, approved
        self._run: str | None = None
        self.records = self._read()

    def require_unchanged(self, run: str) -> None:
        """A file's stamp shows most changes. For the rest, all is read again for each run, and now and then."""
        is_due = self._run not in (None, run) or time.monotonic() > self._next_read
        if is_due or self._tables != self._table_stamps() or self._a_scan_has_changed():
            self._read()
        self._run = run

    def _table_stamps(self) -> list[tuple[int, ...]]:
        return [stamp(value) for _, value in self._data_set if isinstance(value, Path)]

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
        try:
            records, files = self._as_approved(legacy=False)
        except Refusal as refusal:
            try:
                # What was approved under release 0.1.0 stays as it was, so that its runs can go on.
                records, files = self._as_approved(legacy=True)
            except Refusal:
                raise refusal from refusal.__cause__
        self._tables, self._scans = tables, deque((path, stamp(path)) for path in files)
        self._next_read = began + max(_LEAST_SECONDS_BETWEEN_READS, (time.monotonic() - began) / _READING_SHARE)
        return records

    def _as_approved(self, *, legacy: bool) -> tuple[Records, list[Path]]:
        try:
            records, files = read_data(self._study, self._data_set, approved=True, legacy=legacy)
        except UserError as error:
            raise Refusal(Code.DATA_CHANGED, f"the data can no longer be read: {error}") from error
        if data_hash(records) != self._approved:
            changed = f"{self._data_set.path} no longer holds the data that were approved"
            raise Refusal(Code.DATA_CHANGED, "\n".join([changed, *records.scan_failures]))
        return records, files
