"""Counts of patients over time."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.data.cohort.flow import count_flow, flow_columns
from surlon.data.cohort.roles import INNER_FOLDS, Selection
from surlon.features.cells import count_columns, follow_up_counts
from surlon.features.question import Ask, Question
from surlon.features.workspace import Workspace
from surlon.privacy.release import Release
from surlon.questions.allocation import Stage
from surlon.questions.bounded import BoundedQuestion
from surlon.questions.plan import plan_of
from surlon.study.schema import Study
from surlon.survival.grid import snap, time_grid
from surlon.survival.outcome import Outcome

MOST_DISTINCT_TIMES = 4096
_STEPS_WITH_ENTRY = 2000
_NO_SPREAD, _SAME_TIME = 1e-14, 1e-9


class CountCohort(BoundedQuestion):
    reveals: ClassVar[str] = (
        "At each landmark: how many patients take part, how many of them have the event, "
        "and how many patients or images are left out for each reason."
    )
    stage: ClassVar[Stage] = "cohort flow"

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(study.prediction.landmarks), flow_columns(study)

    def total(self, site: Workspace, release: Release) -> Floats:
        return count_flow(site.records, site.study)

    def restored(self, stored: Floats, study: Study) -> Floats:
        """An answer of 0.1.0 lacks the columns of failed scans. They are empty, as one failure then stopped a study."""
        landmarks, columns = self.shape(study)
        return np.pad(stored.reshape(landmarks, -1), ((0, 0), (0, columns - len(stored) // landmarks)))


class LifeTable(BoundedQuestion):
    """(landmarks, pieces + 1, 2) patients who leave in each piece or after the last, without and with the event.

    With delayed entry, a third column has those who enter.
    """

    reveals: ClassVar[str] = "how many training patients had the event, or left follow-up, in a few long intervals"
    stage: ClassVar[Stage] = "life table"

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(study.prediction.landmarks), len(plan_of(study).pieces), 2 + bool(study.data.entry)

    def total(self, site: Workspace, release: Release) -> Floats:
        rows, starts = site.selected_rows(self.selection), np.array(site.study.prediction.starts)
        landmark, edges = site.rows.landmark[rows], np.array([*plan_of(site.study).pieces[1:], np.inf])
        outcome = site.rows.outcome.of(self.selection.cause).take(rows).since(starts[landmark])
        table = Outcome(*outcome).life_table(edges, landmark, len(starts))
        if outcome.entry is not None:
            entries = Outcome(outcome.entry, outcome.enters_after(0)).life_table(edges, landmark, len(starts))
            table = np.dstack([table, entries[..., 1]])
        return table.astype(np.float64)


class FollowUpReach(Question):
    reveals: ClassVar[str] = "how many patients were followed for roughly how long"

    @staticmethod
    def edges(study: Study) -> NDArray[np.float64]:
        return study.prediction.horizons[0] * 2 ** (np.arange(128) / 4)

    def shape(self, study: Study) -> tuple[int, ...]:
        return self.edges(study).shape

    def compute(self, site: Workspace) -> NDArray[np.int64]:
        edges = self.edges(site.study)
        return np.bincount(np.searchsorted(edges[:-1], _exit_times(site)), minlength=len(edges))


class ExitTimes(Question):
    """(3, intervals) Σ uᵏ for k = 0, 1, 2, where u is how far into its interval a patient's follow-up ends."""

    reveals: ClassVar[str] = "the exact times at which patients' follow-up ends, since min_cell is 1"
    wide: ClassVar[bool] = True

    edges: Array
    """The first interval's start, and then each one's end."""

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.privacy.min_cell == 1 and (study.prediction.time_step is None or _has_entries(study))

    def shape(self, study: Study) -> tuple[int, ...]:
        return 3, len(self.edges) - 1

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        times = _exit_times(site)
        times = times[(self.edges[0] < times) & (times <= self.edges[-1])]
        interval = np.searchsorted(self.edges, times) - 1
        share = (times - self.edges[interval]) / np.diff(self.edges)[interval]
        return np.stack([np.bincount(interval, share**power, len(self.edges) - 1) for power in range(3)])


def _has_entries(study: Study) -> bool:
    """Whoever enters during an interval counts as at risk in all of it, so no `time_step` may make them coarse."""
    return bool(study.data.entry or study.data.stop)


def _exit_times(site: Workspace) -> NDArray[np.float64]:
    """Of the patients in any cohort or, with start and stop rows, of every row."""
    records = site.records
    return records.episodes.time if records.episodes else records.outcome.time[site.at_risk.any(axis=1)]


class FollowUpCounts(Question):
    """`follow_up_counts` for each selection."""

    reveals: ClassVar[str] = (
        "how many patients entered follow-up, had an event or left it in each time interval, and how many of them "
        "left, entered or had a visit between two landmarks"
    )

    edges: Array
    selections: tuple[Selection, ...] = Field(min_length=1, max_length=INNER_FOLDS)

    def shape(self, study: Study) -> tuple[int, ...]:
        return (
            len(self.selections),
            len(study.prediction.landmarks),
            len(self.edges),
            count_columns(study),
        )

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        return np.stack([follow_up_counts(site, self.edges, selection) for selection in self.selections])


class VisitLags(Question):
    """(landmarks,) the total over each landmark's cohort of the time since the patient's latest visit."""

    reveals: ClassVar[str] = "how long before each landmark the average patient's latest visit was"
    wide: ClassVar[bool] = True

    selection: Selection
    landmarks_used: Array
    """(landmarks,) which to sum: those that enough patients tell from the next."""

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.data.visit_time is not None and len(study.prediction.landmarks) > 1

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(study.prediction.landmarks),)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        lags = np.column_stack([start - site.records.latest_input_by(start) for start in site.study.prediction.starts])
        return np.nansum(lags, axis=0, where=site.cohort(self.selection)) * (self.landmarks_used != 0)


def shared_grid(ask: Ask, study: Study) -> NDArray[np.float64]:
    """The study's grid, long enough for every site's follow-up. A maximum is not a sum, so a histogram bounds it."""
    reached = FollowUpReach.edges(study)[ask(FollowUpReach()) > 0]
    edges, start = time_grid(study.prediction, reached.max(initial=0)), snap(study.prediction.starts[0])
    if ExitTimes.applies_to(study) and (times := _distinct_times(ask, np.append(start, edges))) is not None:
        return np.union1d(edges, times)
    if _has_entries(study):
        return np.union1d(edges, snap(np.linspace(start, edges[-1], _STEPS_WITH_ENTRY + 1)[1:]))
    return edges


def _distinct_times(ask: Ask, edges: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """Intervals are divided until the times in each do not vary. None if there are too many to be a grid."""
    found, open_ends = np.empty(0), edges[1:]
    while len(open_ends):
        patients, total, squares = ask(ExitTimes(edges=edges))
        share, widths = total / np.maximum(patients, 1), np.diff(edges)
        mixed = (squares - share * total > _NO_SPREAD * patients) & (widths > _SAME_TIME)
        found = snap(edges[:-1] + share * widths)[(patients > 0) & ~mixed]
        if len(found) + 2 * mixed.sum() > MOST_DISTINCT_TIMES:
            return None
        pieces = np.minimum(4 * patients[mixed], 4 * MOST_DISTINCT_TIMES // max(mixed.sum(), 1)).astype(np.int64)
        finer = map(np.linspace, edges[:-1][mixed], open_ends := edges[1:][mixed], pieces + 1)
        edges = np.unique(np.concatenate([edges, *finer]))
    return found


def count(ask: Ask, edges: NDArray[np.float64], selections: Sequence[Selection]) -> NDArray[np.float64]:
    """The total of `FollowUpCounts`."""
    return ask(FollowUpCounts(edges=edges, selections=tuple(selections)))
