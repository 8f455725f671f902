"""One model, from normalisation to the global baseline."""

from dataclasses import dataclass, field

import numpy as np

from surlon.core.errors import UserError
from surlon.estimation.calibration import fit_calibration
from surlon.estimation.job import Job
from surlon.estimation.linear import fit_linear
from surlon.estimation.network import Descent, fit_network
from surlon.estimation.scaling import FittedScaling, fit_scaling
from surlon.models.fitted import FittedModel
from surlon.models.kinds import kind_of
from surlon.models.predictor import Predictor
from surlon.survival.cox import RiskSets
from surlon.survival.isotonic import Calibration

_EVENTS_TO_VALIDATE = 2
_CELLS_IN_A_BATCH = 4


@dataclass(frozen=True)
class Fit:
    model: FittedModel
    chosen: dict[str, str]
    notes: tuple[str, ...]
    curves: dict[str, Descent] = field(default_factory=dict)
    stopped: str | None = None
    """Why training ended early. The model is then the last one whose loss was finite."""


def fit_model(job: Job) -> Fit:
    study = job.study
    everyone = job.likelihood("the training patients", [job.training])
    _require_a_cohort(job, everyone.risk_sets[0])
    has_network, patients = kind_of(study).network is not None, int(everyone.risk_sets[0].exits.max(axis=0).sum())
    if has_network:
        _require_full_batches(job, patients)
    job.watch(job.stage("normalising"), 0, 1)
    fitted = job.checkpoint.remember(
        job.stage("scaling"), FittedScaling, lambda: fit_scaling(job.ask, study, job.training, everyone)
    )
    predictor, for_validation = Predictor(scaling=fitted.scaling, linear=np.zeros(0)), np.zeros(0)
    chosen: dict[str, str] = {}
    curves: dict[str, Descent] = {}
    notes, stopped = fitted.notes, None
    if everyone.risk_sets[0].distinct_events < study.privacy.min_cell:
        notes += (
            f"Fewer than {study.privacy.min_cell} training patients have the event, so the model is unreliable, and "
            "its weights show much about those few patients.",
        )

    can_validate = False
    if has_network or study.training.penalizer is None or study.model.calibrated:
        folds = job.inner_folds(validation=True).risk_sets
        can_validate = all(sets.distinct_events >= _EVENTS_TO_VALIDATE for sets in folds)
        if not can_validate:
            notes += ("There are too few patients or events to validate on, so cautious fixed settings were used.",)
    if study.model.linear_path:
        linear = fit_linear(job, fitted.scaling, everyone, can_validate)
        predictor, for_validation = predictor.replace(linear=linear.weights), linear.without_validation
        chosen, notes = linear.chosen, notes + linear.notes
    validated = predictor.replace(linear=for_validation) if can_validate else None
    if has_network:
        network = fit_network(job, predictor, for_validation, patients, can_validate)
        predictor, curves, chosen, stopped = network.predictor, network.curves, chosen | network.chosen, network.stopped
        validated = network.validated
        if not (study.model.linear_path or stopped or "refit" in curves):
            notes += ("No training step improved the validation loss, so the model is an untrained network.",)

    job.watch(job.stage("baseline hazard"), 0, 1)
    baseline = job.baseline(predictor, job.training)
    model = FittedModel(study=study.without_paths(), predictor=predictor, baseline=baseline)
    if study.model.calibrated and validated is not None and not stopped:
        calibration = _calibration(job, model, validated)
        model, chosen = model.replace(calibration=calibration), chosen | {"isotonic calibration": str(calibration)}
    return Fit(model, chosen, notes, curves, stopped)


def _calibration(job: Job, model: FittedModel, validated: Predictor) -> Calibration:
    """From the first inner fold, on which `validated` has not trained."""
    rest = job.training.replace(inner=0)
    earlier = model.replace(predictor=validated, baseline=job.baseline(validated, rest))
    return job.checkpoint.remember(
        job.stage("calibration"),
        Calibration,
        lambda: fit_calibration(job.ask, job.study, earlier, rest.replace(validation=True), job.edges, model),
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
