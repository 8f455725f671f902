"""Counts of patients over time."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.bundle import Array
from surlon.data.cohort.roles import Selection
from surlon.features.workspace import Workspace
from surlon.questions.base import Question
from surlon.study.schema import Study
from surlon.survival.grid import on_grid


class FollowUpReach(Question):
    reveals: ClassVar[str] = "how many patients were followed for roughly how long"

    @staticmethod
    def edges(study: Study) -> NDArray[np.float64]:
        return study.prediction.horizons[0] * 2 ** (np.arange(128) / 4)

    def shape(self, study: Study) -> tuple[int, ...]:
        return self.edges(study).shape

    def compute(self, site: Workspace) -> NDArray[np.int64]:
        edges = self.edges(site.study)
        interval, _ = on_grid(edges, *site.records.outcome)
        return np.bincount(interval[site.at_risk.any(axis=1)], minlength=len(edges))


class FollowUpCounts(Question):
    reveals: ClassVar[str] = "how many patients had the event, or left follow-up, in each time interval"

    edges: Array
    selections: tuple[Selection, ...] = Field(min_length=1)

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(self.selections), len(study.prediction.landmarks), len(self.edges), 2

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        interval, event = on_grid(self.edges, *site.records.outcome)
        counts = np.zeros(self.shape(site.study))
        for table, selection in zip(counts, self.selections, strict=True):
            patient, landmark = np.nonzero(site.cohort(selection))
            np.add.at(table[..., 0], (landmark, interval[patient]), event[patient])
            np.add.at(table[..., 1], (landmark, interval[patient]), 1)
        return counts
