"""Reading one of the site's data sets for a study, and noticing when it changes."""

import hashlib
import time
from pathlib import Path

import numpy as np

from surlon.cohort.reading import read_records
from surlon.cohort.records import Records
from surlon.errors import UserError
from surlon.protocol.codes import Code, Refusal
from surlon.service.files import stamp
from surlon.study.schema import Study
from surlon.terminal import Watcher, unwatched
from surlon_client.settings import DataSet

_LEAST_SECONDS_BETWEEN_READS = 30
_READING_SHARE = 0.01


def read_data(study: Study, data_set: DataSet, watch: Watcher = unwatched) -> Records:
    return read_records(study, data_set.path, local=data_set, watch=watch)


def patients_in_study(study: Study, records: Records) -> int:
    """How many are in the cohort of at least one landmark."""
    return int(np.any([records.at_risk(start) for start in study.prediction.starts], axis=0).sum())


def data_hash(records: Records) -> str:
    """Of what the study uses, as it was parsed. Saving a table again, or adding a column, does not change it."""
    digest = hashlib.sha256()
    columns = (records.keys, records.offsets, records.visit_time, records.numeric, records.categorical)
    for column in (*columns, *records.outcome, records.held_out, records.scan_index >= 0):
        if column is not None:
            digest.update(np.ascontiguousarray(column).data)
    if records.scans is not None:
        for row in records.scan_index[records.scan_index >= 0]:
            digest.update(np.ascontiguousarray(records.scans[row]).data)
    return digest.hexdigest()


class ApprovedData:
    """The records that the operator approved, kept in memory for as long as the files still hold them."""

    def __init__(self, study: Study, data_set: DataSet, approved: str) -> None:
        self._study, self._data_set, self._approved = study, data_set, approved
        self._seen: object = None
        self._next_read = 0.0
        self.records = self._read(None)

    def require_unchanged(self, run: str) -> None:
        """A table's change is seen at once. Scans are too many to watch, so all is read again now and then."""
        if self._seen == (None, self._stamps()):
            self._seen = run, self._stamps()
        if self._seen != (run, self._stamps()) or time.monotonic() > self._next_read:
            self._read(run)

    def _stamps(self) -> list[tuple[int, ...]]:
        return [stamp(value) for _, value in self._data_set if isinstance(value, Path)]

    def _read(self, run: str | None) -> Records:
        began, stamps, self._seen = time.monotonic(), self._stamps(), None
        try:
            records = read_data(self._study, self._data_set)
        except UserError as error:
            raise Refusal(Code.DATA_CHANGED, f"the data can no longer be read: {error}") from error
        if data_hash(records) != self._approved:
            raise Refusal(Code.DATA_CHANGED, f"{self._data_set.path} no longer holds the data that were approved")
        self._seen = run, stamps
        self._next_read = began + max(_LEAST_SECONDS_BETWEEN_READS, (time.monotonic() - began) / _READING_SHARE)
        return records
