"""The sums behind a private study's baseline hazard."""

from typing import ClassVar

import numpy as np
import torch

from surlon.core.bundle import Array
from surlon.data.cohort.records import Records
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.models.kinds import kind_of
from surlon.models.predictor import Predictor
from surlon.privacy.accounting import Release
from surlon.privacy.noise import clipped_sum
from surlon.privacy.plan import Stage, plan_of
from surlon.privacy.public import baseline_of, blank_log_hazard, blank_predictor
from surlon.questions.private import Floats, PrivateQuestion, require_form, unpadded_cohorts
from surlon.questions.private_inputs import cohort_of
from surlon.study.schema import Study


class PrivateResiduals(PrivateQuestion):
    """(landmarks, pieces) expected less observed events, which is zero at Breslow's estimate of the baseline."""

    reveals: ClassVar[str] = "how far the model's expected events are from the observed ones, in a few long intervals"

    predictor: Predictor
    log_hazard: Array

    @property
    def stage(self) -> Stage:
        return "baseline"

    def check(self, study: Study) -> None:
        super().check(study)
        blank = blank_predictor(study)
        blank = blank.replace(network=None) if self.predictor.network is None else blank
        require_form("model", (self.predictor, self.log_hazard), (blank, blank_log_hazard(study)))

    def shape(self, study: Study) -> tuple[int, ...]:
        return blank_log_hazard(study).shape

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        cohort, hazards = cohort_of(site, self.selection), np.zeros((len(site.records), *self.log_hazard.shape))
        for landmark, patients, history in unpadded_cohorts(site, self.selection):
            hazards[patients, landmark] = self._hazards(site, landmark, history)
        residuals = cohort.exposure.share * torch.from_numpy(hazards[cohort.patients]) - cohort.exposure.event
        return clipped_sum([residuals.flatten(1)], release.sensitivity).reshape(self.log_hazard.shape)

    def _hazards(self, site: Workspace, landmark: int, history: Records) -> Floats:
        """(patients, pieces) what the model expects of a patient who is at risk for the whole piece."""
        study, start = site.study, site.study.prediction.starts[landmark]
        if self.predictor.network is None or not kind_of(study).mixture:
            score = self.predictor.scores(study, history, np.full(len(history), start), site.device)
            return np.exp(self.log_hazard[landmark] + score[:, None])
        model = FittedModel(study=study, predictor=self.predictor, baseline=baseline_of(study, self.log_hazard))
        survival = model.forecast(history, start, site.device).survival(np.array(plan_of(study).pieces))
        return -np.diff(np.log(np.maximum(survival, np.finfo(np.float64).tiny)))
