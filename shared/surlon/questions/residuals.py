"""The sums behind a piecewise-constant baseline hazard."""

from typing import ClassVar

import numpy as np
import torch

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.data.cohort.records import Records
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.models.objectives.base import objective_of
from surlon.models.predictor import Predictor
from surlon.privacy.release import Release
from surlon.questions.allocation import Stage
from surlon.questions.bounded import BoundedQuestion, blank_predictor, require_form
from surlon.questions.patient_inputs import cohort_of, unpadded_cohorts
from surlon.questions.plan import plan_of
from surlon.study.schema import Study
from surlon.survival.baseline import PiecewiseHazard


class HazardResiduals(BoundedQuestion):
    """(landmarks, pieces) expected less observed events, which is zero at Breslow's estimate of the baseline."""

    reveals: ClassVar[str] = "how far the model's expected events are from the observed ones, in a few long intervals"

    predictor: Predictor
    log_hazard: Array

    stage: ClassVar[Stage] = "baseline"

    def check(self, study: Study) -> None:
        super().check(study)
        blank = blank_predictor(study)
        blank = blank.linear_alone() if self.predictor.network is None else blank
        require_form("model", (self.predictor, self.log_hazard), (blank, plan_of(study).blank_hazard().log_hazard))

    def shape(self, study: Study) -> tuple[int, ...]:
        return plan_of(study).blank_hazard().log_hazard.shape

    def total(self, site: Workspace, release: Release) -> Floats:
        cohort, hazards = cohort_of(site, self.selection), np.zeros((len(site.records), *self.log_hazard.shape))
        for landmark, patients, history in unpadded_cohorts(site, self.selection):
            hazards[patients, landmark] = self._hazards(site, landmark, history)
        residuals = cohort.share * torch.from_numpy(hazards[cohort.patients]) - cohort.event
        return release.total([residuals.flatten(1)]).reshape(self.log_hazard.shape)

    def _hazards(self, site: Workspace, landmark: int, history: Records) -> Floats:
        """(patients, pieces) what the model expects of a patient who is at risk for the whole piece."""
        study, start = site.study, site.study.prediction.starts[landmark]
        if self.predictor.network is None or objective_of(study).proportional:
            score = self.predictor.outputs(study, history, np.full(len(history), start), site.device)[:, 0].numpy()
            return np.exp(self.log_hazard[landmark] + score[:, None])
        hazard = PiecewiseHazard(plan_of(study).pieces, self.log_hazard)
        model = FittedModel(study=study, predictor=self.predictor, baseline=hazard.on_grid(study.prediction))
        survival = model.forecast(history, start, site.device).survival(np.array(hazard.pieces))
        return -np.diff(np.log(np.maximum(survival, np.finfo(np.float64).tiny)))
