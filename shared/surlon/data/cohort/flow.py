"""Who takes part at each landmark, and why the others do not."""

from math import sqrt
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.records import NO_USABLE_SCAN, Reason, Records
from surlon.study.schema import Study

_LEFT_OUT = (
    *(reason.text for reason in Reason if reason != Reason.NO_TIME_AT_RISK),
    *("event by the landmark", "censored by the landmark"),
)
_EARLY_EVENT, _EARLY_CENSORING, _EVENT, _CENSORED, GROUPS = range(len(_LEFT_OUT) - 2, len(_LEFT_OUT) + 3)
_NO_SCAN, _FAILED_SCANS, _NO_TIME, _EARLY_COMPETING, _FURTHER = range(GROUPS, GROUPS + 5)
_COHORT = np.array([_EVENT, _CENSORED, *range(_FURTHER, _FURTHER + 10)]).reshape(2, 2, 3)
"""The cohort's groups: by late entry, by a failed scan, and by the event, censoring or a competing event."""
_ALL_GROUPS = int(_COHORT.max()) + 1
STANDS_OUT = 3
"""A count is shown only if it is this many standard deviations of its noise."""


def _groups(study: Study) -> list[int]:
    """Those that the study can have, in the order of a sum's columns.

    A private study counts patients and not scans, of which one patient can have any number.
    """
    data, groups = study.data, list(range(GROUPS))
    if data.images:
        groups += [_NO_SCAN, *_COHORT[0, 1, :2].tolist(), *[_FAILED_SCANS] * (not study.is_private)]
    groups += [_NO_TIME] * bool(data.entry or data.stop) + [_EARLY_COMPETING] * data.has_competing
    cohort = _COHORT[: 1 + bool(data.entry), : 1 + bool(data.images), : 2 + data.has_competing]
    return list(dict.fromkeys(groups + cohort.ravel().tolist()))


def flow_columns(study: Study) -> int:
    return len(_groups(study))


def count_flow(records: Records, study: Study) -> NDArray[np.float64]:
    """(landmarks, columns) At each landmark every patient in the table is in exactly one group."""
    outcome, reason = records.outcome, records.left_out.reason
    end = np.select([outcome.event, outcome.of("competing").event], [0, 2], 1)
    left_out = np.where(reason == Reason.NO_TIME_AT_RISK, _NO_TIME, reason)
    counts = []
    for start in study.prediction.starts:
        failed, late = records.failed_scans_by(start) > 0, outcome.enters_after(start)
        group = np.select(
            [records.at_risk(start), ~outcome.at_risk(start), failed],
            [
                _COHORT[late * 1, failed * 1, end],
                np.take((_EARLY_EVENT, _EARLY_CENSORING, _EARLY_COMPETING), end),
                _NO_SCAN,
            ],
            Reason.NO_VISIT,
        )
        counts.append(np.bincount(np.append(group[np.isfinite(outcome.time)], left_out), minlength=_ALL_GROUPS))
    flow = np.array(counts, np.float64)
    if records.scan_failed is not None:
        flow[:, _FAILED_SCANS] = records.scan_failed.sum()
    return flow[:, _groups(study)]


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
    without_time: tuple[int, ...] = ()
    """The patients who leave no later than they enter. This and the rest are empty unless the study can have any."""
    early_competing: tuple[int, ...] = ()
    """At each landmark, the patients who have had a competing event by then."""
    competing: tuple[int, ...] = ()
    """At each landmark, the patients in the cohort who have a competing event later."""
    late: tuple[int, ...] = ()
    """At each landmark, the patients in the cohort who enter after it."""

    @classmethod
    def of(cls, study: Study, total: NDArray[np.float64], noise: float = 0) -> Self:
        """From a sum of `count_flow`. Exclusions and failures are shown only if they stand out of the `noise`."""
        groups, found = _groups(study), np.zeros((len(total), _ALL_GROUPS))
        found[:, groups] = total

        def shown(counts: NDArray[np.float64], sd: float) -> NDArray[np.int64]:
            return np.rint(counts * (counts > STANDS_OUT * sd)).astype(np.int64)

        def among(chosen: ArrayLike, noise: float = noise) -> NDArray[np.int64]:
            return shown(found[:, np.ravel(chosen)].sum(axis=1), noise * sqrt(np.isin(chosen, groups).sum()))

        def if_counted(chosen: ArrayLike, noise: float = noise) -> list[int]:
            return among(chosen, noise).tolist() if np.isin(chosen, groups).any() else []

        return cls(
            landmarks=study.prediction.landmarks,
            counts=np.column_stack(
                [shown(found[:, :_EVENT], noise), among(_COHORT[..., 0], 0), among(_COHORT[..., 1:], 0)]
            ),
            without_scan=among(_NO_SCAN).tolist(),
            with_failure=among(_COHORT[:, 1]).tolist(),
            failed_scans=round(found[0, _FAILED_SCANS]),
            without_time=if_counted(_NO_TIME),
            early_competing=if_counted(_EARLY_COMPETING),
            competing=if_counted(_COHORT[..., 2], 0),
            late=if_counted(_COHORT[1]),
        )

    @property
    def everyone(self) -> NDArray[np.int64]:
        """(landmarks,) how many patients the data hold."""
        further = self.without_scan, self.without_time, self.early_competing
        return self.counts.sum(axis=1) + np.sum([counts for counts in further if counts], axis=0, dtype=np.int64)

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
        left_out = [(f"Left out: {reason}", self.counts[:, at].tolist()) for at, reason in enumerate(_LEFT_OUT)]
        left_out += [
            ("Left out: competing event by the landmark", self.early_competing),
            (f"Left out: {Reason.NO_TIME_AT_RISK.text}", self.without_time),
            (f"Left out: {NO_USABLE_SCAN}", self.without_scan),
        ]
        in_cohort = [
            ("With a competing event later", self.competing),
            ("Entering after the landmark", self.late),
            ("In the cohort despite a failed scan", self.with_failure),
            ("Failed scans, at any visit", [self.failed_scans] * len(self.landmarks)),
        ]
        lines = [
            ("In the data", self.everyone),
            *((label, counts) for label, counts in left_out if any(counts)),
            ("In the cohort", self.patients),
            ("With the event later", self.events),
            *((label, counts) for label, counts in in_cohort if any(counts)),
        ]
        return [[label, *(f"{count:,}" for count in counts)] for label, counts in lines]
