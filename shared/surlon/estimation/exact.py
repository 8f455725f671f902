"""The estimator of an exact plan: the pooled partial likelihood, with settings chosen on inner folds."""

from functools import cached_property

from surlon.core.errors import UserError
from surlon.data.cohort.roles import Selection
from surlon.estimation.baseline import breslow_baseline
from surlon.estimation.calibration import fit_calibration
from surlon.estimation.estimator import Estimator, LinearFit
from surlon.estimation.evaluation import evaluate_held_out
from surlon.estimation.job import Job
from surlon.estimation.linear import FoldScalings, fit_linear, fold_scalings
from surlon.estimation.losses import NetworkSetting, RiskSetLoss
from surlon.estimation.scaling import FittedScaling, fit_scaling
from surlon.features.scaling import Scaling
from surlon.models.fitted import FittedModel
from surlon.models.objectives.base import objective_of
from surlon.models.predictor import Predictor
from surlon.survival.baseline import Baseline
from surlon.survival.cox import RiskSets
from surlon.survival.isotonic import Calibration
from surlon.survival.metrics.results import Evaluation

_EVENTS_TO_VALIDATE = 2
_CELLS_IN_A_BATCH = 4
_STEPS_WITHOUT_VALIDATION = 10


class ExactEstimator(Estimator):
    network_penalizers = (0.01, 0.1, 0.5)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._everyone = job.likelihood("the training patients", [job.training])
        sets, min_cell = self._everyone.risk_sets[0], job.study.privacy.min_cell
        self._patients, self._screened = int(sets.exits.max(axis=0).sum()), False
        _require_a_cohort(job, sets)
        if job.study.kind.network is not None:
            _require_full_batches(job, self._patients)
        if sets.distinct_events < min_cell:
            self.notes.append(
                f"Fewer than {min_cell} training patients have the event, so the model is unreliable, and its weights "
                "show much about those few patients."
            )

    @cached_property
    def can_validate(self) -> bool:
        study = self.study
        if study.kind.network is None and study.training.penalizer is not None and not study.model.calibrated:
            return False
        if all(sets.distinct_events >= _EVENTS_TO_VALIDATE for sets in self.job.inner_folds(validation=True).risk_sets):
            return True
        self.notes.append("There are too few patients or events to validate on, so cautious fixed settings were used.")
        return False

    def scaling(self) -> Scaling:
        job, null = self.job, self._everyone.null_model(0)
        job.begin("normalising")
        fitted = job.checkpoint.remember(
            job.stage("scaling"), FittedScaling, lambda: fit_scaling(job.ask, self.study, job.training, null)
        )
        self.notes += fitted.notes
        self._screened = fitted.screened
        return fitted.scaling

    def linear_score(self, scaling: Scaling) -> LinearFit:
        job, folds = self.job, FoldScalings(of_folds=(scaling,), unscreened=scaling) if self.can_validate else None
        if folds and self._screened:
            training = job.inner_folds(validation=False)
            stage = job.begin("screening within the inner folds")
            folds = job.checkpoint.remember(stage, FoldScalings, lambda: fold_scalings(job, scaling, training))
        fit, notes = fit_linear(job, scaling, self._everyone, folds)
        self.notes += notes
        return fit

    def network_loss(self, setting: NetworkSetting, *, validate: bool) -> RiskSetLoss:
        baseline = None
        if not objective_of(self.study).proportional:
            baseline = self._breslow(setting.predictor, self.job.training.replace(inner=0 if validate else None))
        return RiskSetLoss(self.job, setting, self._patients, validate, baseline)

    def network_steps(self) -> int:
        return 0 if self.study.model.linear_path else min(_STEPS_WITHOUT_VALIDATION, self.study.training.max_steps)

    def baseline(self, predictor: Predictor) -> Baseline:
        self.job.begin("baseline hazard")
        return self._breslow(predictor, self.job.training)

    def calibrated(self, model: FittedModel, validated: Predictor) -> FittedModel:
        job, rest = self.job, self.job.training.replace(inner=0)
        earlier = model.replace(predictor=validated, baseline=self._breslow(validated, rest))

        def fit() -> Calibration:
            return fit_calibration(job.ask, job.study, earlier, rest.replace(validation=True), job.edges, model)

        return model.replace(calibration=job.checkpoint.remember(job.stage("calibration"), Calibration, fit))

    def evaluate(self, model: FittedModel, test: Selection) -> Evaluation:
        return evaluate_held_out(self.job.ask, self.study, model, test, self.job.edges)

    def _breslow(self, predictor: Predictor, selection: Selection) -> Baseline:
        job, scored = self.job, predictor if objective_of(self.study).proportional else predictor.linear_alone()
        stage = job.stage("baseline" if selection.inner is None else "baseline without validation")
        return job.checkpoint.remember(
            stage, Baseline, lambda: breslow_baseline(job.ask, job.study, scored, selection, job.edges)
        )


def _require_a_cohort(job: Job, sets: RiskSets) -> None:
    landmarks, min_cell = job.study.prediction.landmarks, job.study.privacy.min_cell
    for landmark, used, events in zip(landmarks, sets.landmarks_used, sets.events.sum(axis=1), strict=True):
        if not used:
            raise UserError(
                f"[prediction] landmarks: at {landmark:g}, fewer than [privacy] min_cell = {min_cell} training "
                "patients have a visit by then and follow-up beyond it. Remove that landmark, or check [data] "
                "time_unit."
            )
        if not events:
            raise UserError(
                f"[prediction] landmarks: no training patient has the event after {landmark:g}, so there is nothing to "
                "learn. Remove that landmark, or check the event's coding in [data]."
            )


def _require_full_batches(job: Job, patients: int) -> None:
    """A batch of fewer than `min_cell` patients is never summed, so its patients would silently not train."""
    training, min_cell = job.study.training, job.study.privacy.min_cell
    if training.strategy == "exact" and training.batch_size < (least := min(_CELLS_IN_A_BATCH * min_cell, patients)):
        raise UserError(
            f"[training] batch_size = {training.batch_size} leaves batches of fewer than [privacy] min_cell = "
            f"{min_cell} patients, which cannot be summed. Raise it to {least} or more."
        )
