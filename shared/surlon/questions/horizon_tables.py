"""The test patients of a private study: where their predictions lie, and what happened in a few groups."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from surlon.data.cohort.records import Records
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.privacy.release import Release
from surlon.questions.allocation import Stage
from surlon.questions.bounded import BoundedQuestion, Floats, blank_predictor, require_form
from surlon.questions.patient_inputs import unpadded_cohorts
from surlon.questions.plan import plan_of
from surlon.study.hashing import study_hash
from surlon.study.schema import Study
from surlon.survival.grid import snap
from surlon.survival.metrics.groups import MAX_GROUPS

MARKER_LIMIT = 3.0


def ranked_horizons(model: FittedModel) -> tuple[float, ...]:
    """The horizons that order the patients: any one will do, unless the model's curves may cross."""
    horizons = model.study.prediction.horizons
    return horizons[:1] if model.proportional else horizons


class _AboutTestPatients(BoundedQuestion):
    model: FittedModel

    def check(self, study: Study) -> None:
        super().check(study)
        if study_hash(self.model.study) != study_hash(study):
            raise ValueError("the model belongs to another study")
        blank = plan_of(study).blank_hazard().on_grid(study.prediction)
        expected = FittedModel(study=study, predictor=blank_predictor(study), baseline=blank)
        require_form("model", self.model, expected)
        if self.model.baseline.replace(cumulative_hazard=blank.cumulative_hazard).contents() != blank.contents():
            raise ValueError("the baseline is not on the plan's grid")

    def markers(self, site: Workspace) -> list[tuple[int, Records, Floats]]:
        """Sets of patients at a landmark, each with (rankings, patients) their log hazard ratios to the baseline."""
        model, prediction = self.model, site.study.prediction
        horizons = np.array(ranked_horizons(model))
        reference = model.baseline.between(prediction, np.array(prediction.starts), horizons)

        def of(landmark: int, history: Records) -> Floats:
            survival = model.forecast(history, prediction.starts[landmark], site.device).survival(horizons)
            return np.nan_to_num(np.log(-np.log(survival) / reference[landmark]).T)

        def of_all() -> list[tuple[int, Records, Floats]]:
            return [(at, history, of(at, history)) for at, _, history in unpadded_cohorts(site, self.selection)]

        return site.keep("markers", (model.digest(), self.selection), of_all)


class ScoreSpread(_AboutTestPatients):
    """(3,) the rows, the sum of their markers and the sum of the markers' sizes, in units that `PARTS` gives."""

    reveals: ClassVar[str] = "the rough mean and spread of the test patients' risk scores"
    PARTS: ClassVar[tuple[float, ...]] = (1 / 3, 2 / 3 / MARKER_LIMIT, 2 / 3 / MARKER_LIMIT)

    stage: ClassVar[Stage] = "score spread"

    def shape(self, study: Study) -> tuple[int, ...]:
        return (3,)

    def total(self, site: Workspace, release: Release) -> Floats:
        sums = np.zeros(3)
        for _, _, markers in self.markers(site):
            bounded = markers.clip(-MARKER_LIMIT, MARKER_LIMIT).mean(0)
            sums += len(bounded), bounded.sum(), np.abs(bounded).sum()
        return sums * self.PARTS / len(site.study.prediction.landmarks)


class HorizonTables(_AboutTestPatients):
    """(landmarks, rankings, groups, horizons + 1, 2) counts, over the root of the number of tables.

    Time is cut only at the horizons. Whoever outlasts the last counts as censored after it.
    """

    reveals: ClassVar[str] = (
        "for a few risk groups, how many test patients had the event or left follow-up between the horizons"
    )

    cuts: tuple[float, ...] = Field(min_length=1, max_length=MAX_GROUPS - 1)

    stage: ClassVar[Stage] = "score tables"

    def shape(self, study: Study) -> tuple[int, ...]:
        landmarks, horizons = len(study.prediction.landmarks), len(study.prediction.horizons)
        return landmarks, len(ranked_horizons(self.model)), len(self.cuts) + 1, horizons + 1, 2

    def unit(self, study: Study) -> float:
        """What one patient adds to one table, for a sensitivity of 1."""
        landmarks, rankings, *_ = self.shape(study)
        return (landmarks * rankings) ** -0.5

    def total(self, site: Workspace, release: Release) -> Floats:
        prediction, counts = site.study.prediction, np.zeros(self.shape(site.study))
        for index, history, markers in self.markers(site):
            edges = snap(prediction.starts[index] + np.array(prediction.horizons))
            for table, marker in zip(counts[index], markers, strict=True):
                table += history.outcome.outlasting_table(
                    edges, np.searchsorted(np.sort(self.cuts), marker), len(table)
                )
        return self.unit(site.study) * counts
