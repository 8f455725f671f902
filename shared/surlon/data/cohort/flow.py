"""Who takes part at each landmark, and why the others do not."""

from math import sqrt
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.records import NO_USABLE_SCAN, Reason, Records
from surlon.study.schema import Study

_REASONS = (*(reason.text for reason in Reason), "event by the landmark", "censored by the landmark")
_EARLY_EVENT, _EARLY_CENSORING, _EVENT, _CENSORED, GROUPS = range(len(Reason), len(Reason) + 5)
# With scans, these columns follow. The first three are groups too, so that a patient still counts once.
_NO_SCAN, _EVENT_WITH_FAILURE, _CENSORED_WITH_FAILURE, _FAILED_SCANS = range(GROUPS, GROUPS + 4)
STANDS_OUT = 3
"""A count is shown only if it is this many standard deviations of its noise."""


def flow_columns(study: Study) -> int:
    """A private study counts patients and not scans, of which one patient can have any number."""
    if not study.data.images:
        return GROUPS
    return _FAILED_SCANS if study.is_private else _FAILED_SCANS + 1


def count_flow(records: Records, study: Study) -> NDArray[np.float64]:
    """(landmarks, columns) At each landmark every patient in the table is in exactly one group."""
    time, event = records.outcome
    counts, columns = [], flow_columns(study)
    for start in study.prediction.starts:
        group = np.select(
            [records.at_risk(start), ~records.outcome.at_risk(start)],
            [np.where(event, _EVENT, _CENSORED), np.where(event, _EARLY_EVENT, _EARLY_CENSORING)],
            Reason.NO_VISIT,
        )
        if study.data.images:
            failed = records.failed_scans_by(start) > 0
            for usual, with_failure in zip(
                (Reason.NO_VISIT, _EVENT, _CENSORED), range(_NO_SCAN, _FAILED_SCANS), strict=True
            ):
                group[failed & (group == usual)] = with_failure
        counts.append(np.bincount(np.append(group[np.isfinite(time)], records.left_out.reason), minlength=columns))
    flow = np.array(counts, np.float64)
    if columns > _FAILED_SCANS and records.scan_failed is not None:
        flow[:, _FAILED_SCANS] = records.scan_failed.sum()
    return flow


class CohortFlow(Bundle):
    landmarks: tuple[float, ...]
    counts: Array
    """(landmarks, groups) those that a study without scans has. The last two are the whole cohort."""
    without_scan: tuple[int, ...] = ()
    """At each landmark, the patients who are left out because all that they have is failed scans."""
    with_failure: tuple[int, ...] = ()
    """At each landmark, the patients who are in the cohort although a scan of theirs has failed by then."""
    failed_scans: int = 0
    """At any time, in the cohort or not. A private study does not count them."""

    @classmethod
    def of(cls, study: Study, total: NDArray[np.float64], noise: float = 0) -> Self:
        """From a sum of `count_flow`. Exclusions and failures are shown only if they stand out of the `noise`."""
        found = np.pad(total, ((0, 0), (0, _FAILED_SCANS + 1 - total.shape[1])))
        failures = found[:, [_EVENT_WITH_FAILURE, _CENSORED_WITH_FAILURE]]

        def shown(counts: NDArray[np.float64], sd: float) -> NDArray[np.int64]:
            return np.rint(counts * (counts > STANDS_OUT * sd)).astype(np.int64)

        return cls(
            landmarks=study.prediction.landmarks,
            counts=np.hstack([shown(found[:, :_EVENT], noise), shown(found[:, _EVENT:GROUPS] + failures, 0)]),
            without_scan=shown(found[:, _NO_SCAN], noise).tolist(),
            with_failure=shown(failures.sum(axis=1), sqrt(2) * noise).tolist(),
            failed_scans=round(found[0, _FAILED_SCANS]),
        )

    @property
    def everyone(self) -> NDArray[np.int64]:
        """(landmarks,) how many patients the data hold."""
        return self.counts.sum(axis=1) + (self.without_scan or 0)

    @property
    def patients(self) -> NDArray[np.int64]:
        """(landmarks,) the size of each cohort."""
        return self.counts[:, _EVENT] + self.counts[:, _CENSORED]

    @property
    def events(self) -> NDArray[np.int64]:
        return self.counts[:, _EVENT]

    def header(self) -> list[str]:
        return ["Patients", *(f"Landmark {landmark:g}" for landmark in self.landmarks)]

    def rows(self) -> list[list[str]]:
        """A label and a count for each landmark. Reasons that apply to nobody have no row."""
        left_out = [(f"Left out: {reason}", self.counts[:, at].tolist()) for at, reason in enumerate(_REASONS)]
        left_out.append((f"Left out: {NO_USABLE_SCAN}", self.without_scan))
        failures = [
            ("In the cohort despite a failed scan", self.with_failure),
            ("Failed scans, at any visit", [self.failed_scans] * len(self.landmarks)),
        ]
        lines = [
            ("In the data", self.everyone),
            *((label, counts) for label, counts in left_out if any(counts)),
            ("In the cohort", self.patients),
            ("With the event later", self.events),
            *((label, counts) for label, counts in failures if any(counts)),
        ]
        return [[label, *(f"{count:,}" for count in counts)] for label, counts in lines]
