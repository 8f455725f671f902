"""Who takes part at each landmark, and why the others do not."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.records import Reason, Records
from surlon.questions.base import Ask, Question
from surlon.study.schema import Study
from surlon.survival.grid import snap

if TYPE_CHECKING:
    from surlon.features.workspace import Workspace

_REASONS = (*(reason.text for reason in Reason), "event by the landmark", "censored by the landmark")
_EARLY_EVENT, _EARLY_CENSORING, _EVENT, _CENSORED = range(len(Reason), len(Reason) + 4)


def count_flow(records: Records, study: Study) -> NDArray[np.float64]:
    """(landmarks, groups) At each landmark every patient in the table is in exactly one group."""
    time, event = records.outcome
    counts = []
    for start in study.prediction.starts:
        group = np.select(
            [records.at_risk(start), time <= snap(start)],
            [np.where(event, _EVENT, _CENSORED), np.where(event, _EARLY_EVENT, _EARLY_CENSORING)],
            Reason.NO_VISIT,
        )
        counts.append(
            np.bincount(np.append(group[np.isfinite(time)], records.left_out.reason), minlength=_CENSORED + 1)
        )
    return np.array(counts, np.float64)


class CountCohort(Question):
    reveals: ClassVar[str] = (
        "At each landmark: how many patients take part, how many of them have the event, "
        "and how many are left out for each reason."
    )

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(study.prediction.landmarks), _CENSORED + 1

    def compute(self, site: "Workspace") -> NDArray[np.float64]:
        return count_flow(site.records, site.study)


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


def cohort_flow(ask: Ask, study: Study) -> CohortFlow:
    # Noise, in a private study, leaves counts that are neither whole nor positive.
    counts = np.maximum(np.rint(ask(CountCohort())), 0).astype(np.int64)
    return CohortFlow(landmarks=study.prediction.landmarks, counts=counts)
