"""Counts of patients over time."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.bundle import Array
from surlon.data.cohort.flow import count_flow, flow_columns
from surlon.data.cohort.roles import INNER_FOLDS, Selection
from surlon.features.question import Ask, Question
from surlon.features.workspace import Workspace
from surlon.privacy.release import Release
from surlon.questions.allocation import Stage
from surlon.questions.bounded import BoundedQuestion, Floats
from surlon.questions.plan import plan_of
from surlon.study.schema import Study
from surlon.survival.grid import time_grid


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
    """(landmarks, pieces + 1, 2) patients who leave in each piece or after the last, without and with the event."""

    reveals: ClassVar[str] = "how many training patients had the event, or left follow-up, in a few long intervals"
    stage: ClassVar[Stage] = "life table"

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(study.prediction.landmarks), len(plan_of(study).pieces), 2

    def total(self, site: Workspace, release: Release) -> Floats:
        rows, starts = site.selected_rows(self.selection), np.array(site.study.prediction.starts)
        landmark, edges = site.rows.landmark[rows], np.array([*plan_of(site.study).pieces[1:], np.inf])
        table = site.rows.outcome.take(rows).since(starts[landmark]).life_table(edges, landmark, len(starts))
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
        interval, _ = site.records.outcome.on_grid(edges)
        return np.bincount(interval[site.at_risk.any(axis=1)], minlength=len(edges))


class FollowUpCounts(Question):
    """(selections, landmarks, intervals, 3) events, all exits, and those of patients who differ at the next.

    A study with competing events or delayed entry has two more: the competing events, and the patients who enter after
    the landmark, in the first interval that they are at risk in.
    """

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
            5 if study.data.has_competing or study.data.entry else 3,
        )

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        visible = site.rows.visible
        differs = np.diff(visible, axis=1, append=visible[:, -1:]) != 0

        counts, starts = np.zeros(self.shape(site.study)), site.study.prediction.starts

        def table(members: NDArray[np.bool_], interval: NDArray[np.int64]) -> NDArray[np.int64]:
            patient, landmark = np.nonzero(members)
            cell = landmark * len(self.edges) + np.minimum(interval[patient], len(self.edges) - 1)
            return np.bincount(cell, minlength=len(starts) * len(self.edges)).reshape(len(starts), -1)

        for own, selection in zip(counts, self.selections, strict=True):
            chosen, outcome = (
                selection.mask(site.records, site.study)[:, None],
                site.records.outcome.of(selection.cause),
            )
            cohort, (last, event) = site.at_risk & chosen, outcome.on_grid(self.edges)
            own[..., :3] = np.stack(
                [table(who, last) for who in (cohort & event[:, None], cohort, differs & chosen)], -1
            )
            if outcome.competing is not None:
                own[..., 3] = table(cohort & outcome.of("competing").on_grid(self.edges)[1][:, None], last)
            if outcome.entry is not None:
                late = np.column_stack([outcome.enters_after(start) for start in starts])
                own[..., 4] = table(cohort & late, outcome.first_interval(self.edges))
        return counts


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
    return time_grid(study.prediction, reached.max(initial=0))


def count(ask: Ask, edges: NDArray[np.float64], selections: Sequence[Selection]) -> NDArray[np.float64]:
    """The total of `FollowUpCounts`."""
    return ask(FollowUpCounts(edges=edges, selections=tuple(selections)))
