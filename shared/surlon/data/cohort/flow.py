"""Who takes part at each landmark, and why the others do not."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.records import Reason, Records
from surlon.study.schema import Study

_REASONS = (*(reason.text for reason in Reason), "event by the landmark", "censored by the landmark")
_EARLY_EVENT, _EARLY_CENSORING, _EVENT, _CENSORED, GROUPS = range(len(Reason), len(Reason) + 5)


def count_flow(records: Records, study: Study) -> NDArray[np.float64]:
    """(landmarks, groups) At each landmark every patient in the table is in exactly one group."""
    time, event = records.outcome
    counts = []
    for start in study.prediction.starts:
        group = np.select(
            [records.at_risk(start), ~records.outcome.at_risk(start)],
            [np.where(event, _EVENT, _CENSORED), np.where(event, _EARLY_EVENT, _EARLY_CENSORING)],
            Reason.NO_VISIT,
        )
        counts.append(np.bincount(np.append(group[np.isfinite(time)], records.left_out.reason), minlength=GROUPS))
    return np.array(counts, np.float64)


class CohortFlow(Bundle):
    landmarks: tuple[float, ...]
    counts: Array
    """(landmarks, groups) as from `count_flow`."""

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
        left_out = [(f"Left out: {reason}", self.counts[:, at]) for at, reason in enumerate(_REASONS)]
        lines = [
            ("In the data", self.counts.sum(axis=1)),
            *((label, counts) for label, counts in left_out if counts.any()),
            ("In the cohort", self.patients),
            ("With the event later", self.events),
        ]
        return [[label, *(f"{count:,}" for count in counts)] for label, counts in lines]
