"""The test patients of a private study: where their predictions lie, and what happened in a few groups."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.privacy.release import Release
from surlon.questions.allocation import Stage
from surlon.questions.bounded import BoundedQuestion, blank_predictor, require_form
from surlon.questions.patient_inputs import unpadded_cohorts
from surlon.questions.plan import plan_of
from surlon.study.hashing import study_hash
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.forecast import Curves
from surlon.survival.grid import snap
from surlon.survival.incidence import cumulative_incidence
from surlon.survival.metrics.groups import MAX_GROUPS
from surlon.survival.metrics.life_table import CENSORED, EVENT, table_columns, tabulate
from surlon.survival.outcome import Outcome

MARKER_LIMIT = 3.0
_REFERENCE_STEPS = 100


def ranked_horizons(model: FittedModel) -> tuple[float, ...]:
    """The horizons that order the patients: any one will do, unless the model's curves may cross."""
    horizons = model.study.prediction.horizons
    return horizons[:1] if model.proportional else horizons


def reference_hazards(model: FittedModel, horizons: Floats) -> Floats:
    """(landmarks, horizons) −log(1 − risk) for a patient whose scores are 0."""
    prediction, starts = model.study.prediction, np.array(model.study.prediction.starts)
    if (other := model.competing) is None:
        return model.baseline.between(prediction, starts, horizons)

    def free(baseline: Baseline) -> Curves:
        return lambda ahead: np.exp(-baseline.between(prediction, starts, ahead))

    steps = np.linspace(0, horizons[-1], _REFERENCE_STEPS)[1:]
    return -np.log1p(-cumulative_incidence(free(model.baseline), free(other.baseline), steps, horizons))


class _AboutTestPatients(BoundedQuestion):
    model: FittedModel

    def check(self, study: Study) -> None:
        super().check(study)
        if study_hash(self.model.study) != study_hash(study):
            raise ValueError("the model belongs to another study")
        blank = plan_of(study).blank_hazard().on_grid(study.prediction)
        expected = FittedModel(study=study, predictor=blank_predictor(study), baseline=blank)
        if study.data.has_competing:
            expected = expected.with_competing(expected)
        require_form("model", self.model, expected)
        for cause in filter(None, (self.model, self.model.competing)):
            if cause.baseline.replace(cumulative_hazard=blank.cumulative_hazard).contents() != blank.contents():
                raise ValueError("the baseline is not on the plan's grid")

    def markers(self, site: Workspace) -> list[tuple[int, Outcome, Floats]]:
        """Sets of patients at a landmark, each with (rankings, patients) their log hazard ratios to the baseline.

        Late entrants are left out: a few noisy counts could not weigh them.
        """
        model, prediction = self.model, site.study.prediction
        horizons = np.array(ranked_horizons(model))
        reference = reference_hazards(model, horizons)

        def of(landmark: int, history: Records) -> tuple[int, Outcome, Floats]:
            forecast = model.forecast(history, prediction.starts[landmark], site.device)
            free = 1 - forecast.risk(horizons) if forecast.incidence else forecast.survival(horizons)
            present = ~history.outcome.enters_after(prediction.starts[landmark])
            markers = np.nan_to_num(np.log(-np.log(free[present]) / reference[landmark]).T)
            return landmark, history.outcome.take(present), markers

        def of_all() -> list[tuple[int, Outcome, Floats]]:
            return [of(at, history) for at, _, history in unpadded_cohorts(site, self.selection)]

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
    """(landmarks, rankings, groups, horizons + 1, 2 or 3) counts, over the root of the number of tables.

    Time is cut only at the horizons. Whoever outlasts the last counts as censored after it.
    """

    reveals: ClassVar[str] = (
        "for a few risk groups, how many test patients had an event or left follow-up between the horizons"
    )

    cuts: tuple[float, ...] = Field(min_length=1, max_length=MAX_GROUPS - 1)

    stage: ClassVar[Stage] = "score tables"

    def shape(self, study: Study) -> tuple[int, ...]:
        landmarks, horizons = len(study.prediction.landmarks), len(study.prediction.horizons)
        columns = table_columns(competing=study.data.has_competing, entry=False)
        return landmarks, len(ranked_horizons(self.model)), len(self.cuts) + 1, horizons + 1, columns

    def unit(self, study: Study) -> float:
        """What one patient adds to one table, for a sensitivity of 1."""
        landmarks, rankings, *_ = self.shape(study)
        return (landmarks * rankings) ** -0.5

    def total(self, site: Workspace, release: Release) -> Floats:
        prediction, counts = site.study.prediction, np.zeros(self.shape(site.study))
        for index, outcome, markers in self.markers(site):
            edges = np.append(snap(prediction.starts[index] + np.array(prediction.horizons)), np.inf)
            for table, marker in zip(counts[index], markers, strict=True):
                table += tabulate(outcome, edges, np.searchsorted(np.sort(self.cuts), marker), *table.shape[::2])
        counts[..., -1, CENSORED], counts[..., -1, EVENT:] = counts[..., -1, :].sum(-1), 0
        return self.unit(site.study) * counts
