"""Who a model trained on, as hashes that stay at the site. A later run is compared with it."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import scramble
from surlon.study.schema import Study

_READING = {"data": {"numeric", "categorical", "time_unit"}, "scans": True, "prediction": {"landmarks", "visit_window"}}


class Fingerprint(Bundle):
    reading: str
    """The settings that say what a record holds."""
    patients: Array
    """(n,) their keys."""
    records: Array
    """(n,) a hash of each one's key, outcome and visits."""

    @classmethod
    def of(cls, study: Study, records: Records) -> Self:
        brightness = np.zeros(len(records.scan_index))
        for visit in np.flatnonzero(records.scan_index >= 0) if records.scans is not None else ():
            brightness[visit] = records.scans[records.scan_index[visit]].sum(dtype=np.float64)  # type: ignore[index]
        visits = _hashed(
            np.zeros(len(brightness), np.uint64),
            records.visit_time,
            brightness,
            *records.numeric.T,
            *records.categorical.T,
        )
        histories = np.zeros(len(records), np.uint64)
        np.add.at(histories, records.owner, visits)
        reading = study.model_dump_json(include=_READING)  # type: ignore[arg-type]
        return cls(reading=reading, patients=records.keys, records=_hashed(records.keys ^ histories, *records.outcome))

    def distance(self, other: Self) -> int:
        """How many patients are in only one of the two or, if both were read alike, have another record."""
        if self.reading != other.reading:
            return len(np.setxor1d(self.patients, other.patients))
        here, there = (one.patients[~np.isin(one.records, two.records)] for one, two in ((self, other), (other, self)))
        return len(np.union1d(here, there))


def _hashed(state: NDArray[np.uint64], *columns: NDArray[np.generic]) -> NDArray[np.uint64]:
    for column in columns:
        state = scramble(state + column.astype(np.float64).view(np.uint64))
    return state
