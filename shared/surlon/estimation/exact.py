"""The estimator of an exact plan: the pooled partial likelihood, asking as few sums as will do."""

from functools import cached_property
from math import ceil

import numpy as np

from surlon.core.errors import UserError
from surlon.data.cohort.roles import MOST_BATCHES, Selection
from surlon.estimation.baseline import baseline_of, usual_advance
from surlon.estimation.calibration import fit_calibration
from surlon.estimation.estimator import Estimator, LinearFit
from surlon.estimation.evaluation import evaluate_held_out
from surlon.estimation.harmonisation import Harmonised, harmonised
from surlon.estimation.job import Job
from surlon.estimation.linear import fit_linear
from surlon.estimation.losses import NetworkSetting, SummedNetworkLoss
from surlon.estimation.penalty import FoldScalings, InnerFolds, choose_penalty, fold_scalings
from surlon.estimation.scaling import FittedScaling, fit_scaling
from surlon.features.scaling import Scaling
from surlon.models.fitted import FittedModel
from surlon.models.objectives.base import objective_of
from surlon.models.predictor import Predictor
from surlon.questions.likelihood import PooledLikelihood
from surlon.survival.baseline import Baseline
from surlon.survival.cox import RiskSets
from surlon.survival.isotonic import Calibration
from surlon.survival.metrics.results import Evaluation

_EVENTS_TO_VALIDATE = 2
_CELLS_IN_A_BATCH = 4
_CELLS_OF_EVENTS_IN_A_BATCH = 3
_STEPS_WITHOUT_VALIDATION = 10
_TOO_FEW = "There are too few patients or events to validate on, so cautious fixed settings were used."


class ExactEstimator(Estimator):
    network_penalizers = (0.01, 0.1, 0.5)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._everyone = job.likelihood("the training patients", [job.training])
        self._sets = sets = self._everyone.risk_sets[0]
        self._patients, self._screened = int(sets.exits.max(axis=0).sum()), False
        _require_a_cohort(job, sets)
        if job.study.kind.network is not None:
            _require_full_batches(job, self._patients)
        self.notes += [
            f"Fewer than {job.study.privacy.min_cell} training patients tell landmark {landmark:g} from the next, "
            "so the model learns from the next one alone."
            for landmark in np.array(job.study.prediction.landmarks)[~sets.landmarks_used]
        ]

    @cached_property
    def _folds(self) -> InnerFolds | None:
        """Those with `min_cell` events. The others together, which a difference would show, have as many or none."""
        validation, fewest = (
            self.job.inner_folds(validation=True),
            max(self.study.privacy.min_cell, _EVENTS_TO_VALIDATE),
        )
        events = np.array([sets.counts[..., 0].max(axis=0).sum() for sets in validation.risk_sets])
        usable = [fold for fold, sets in enumerate(validation.risk_sets) if sets.distinct_events >= fewest]
        if usable and 0 < events.sum() - events[usable].sum() < self.study.privacy.min_cell:
            usable.remove(min(usable, key=events.__getitem__))
        if not usable:
            return None
        return InnerFolds(self.job.inner_folds(validation=False).only(*usable), validation.only(*usable))

    @cached_property
    def can_validate(self) -> bool:
        if self.study.kind.network is None and not self.study.model.calibrated:
            return False
        if self._folds is None:
            self._too_few_to_validate()
        return self._folds is not None

    @property
    def validation_events(self) -> float:
        assert self._folds
        return self._folds.validation.risk_sets[0].distinct_events / self._validation_parts

    def scaling(self) -> Scaling:
        job, (null,) = self.job, self._everyone.nulls
        job.begin("normalising")
        fitted = job.checkpoint.remember(
            job.stage("scaling"), FittedScaling, lambda: fit_scaling(job.ask, self.study, job.training, null)
        )
        self.notes += fitted.notes
        self._screened = fitted.screened
        found = self._harmonised("scanners' effects", fitted.scaling)
        self.chosen |= {"site and scanner effects": found.finding} if found.finding else {}
        return found.scaling

    def _harmonised(self, what: str, scaling: Scaling) -> Harmonised:
        if not self.study.harmonises:
            return Harmonised(scaling=scaling, finding="")
        job, (null,) = self.job, self._everyone.nulls
        return job.checkpoint.remember(
            job.begin(what), Harmonised, lambda: harmonised(job.ask, job.study, scaling, null)
        )

    def linear_score(self, scaling: Scaling) -> LinearFit:
        job, folds, scalings = self.job, self._folds, FoldScalings(of_folds=(scaling,), unscreened=scaling)
        if self._screened:
            stage, nulls = job.begin("screening within the inner folds"), folds.training.nulls if folds else ()
            plain = scaling.replace(harmonisation=None)
            scalings = job.checkpoint.remember(stage, FoldScalings, lambda: fold_scalings(job, plain, nulls))
            if scaling.harmonisation:
                numbered = enumerate(scalings.of_folds, 1)
                of_folds = (self._harmonised(f"scanners' effects, inner fold {n}", own).scaling for n, own in numbered)
                scalings = scalings.replace(of_folds=tuple(of_folds))
        choice = choose_penalty(job, scaling, self._everyone, folds, scalings)
        if folds is None and choice.curvature is None and self.study.training.penalizer is None:
            self._too_few_to_validate()

        likelihood, own, without_validation = self._everyone, [scaling], None
        if folds and self.can_validate:
            likelihood = likelihood.joined(folds.training.only(0))
            own += scalings.of_folds[: self._screened]
        weights, gave_up = fit_linear(job, likelihood, tuple(own), choice)
        if self.can_validate:
            without_validation = Predictor(scaling=own[-1], linear=weights[-1])
        if gave_up and self.study.kind.network is None:
            self.notes.append(f"The Cox model had not converged {gave_up}. Set [training] penalizer higher.")
        chosen = {"penalizer": f"{choice.penalizer:.3g}", "l1_ratio": f"{choice.l1_ratio:g}"}
        return LinearFit(
            weights[0],
            chosen | ({"most relevant inputs": choice.trusted} if choice.trusted else {}),
            without_validation,
        )

    def network_loss(self, setting: NetworkSetting, *, validate: bool) -> SummedNetworkLoss:
        patients, validation, predictor, batches = self._everyone, None, setting.predictor, 1
        if validate:
            assert self._folds
            patients, predictor = self._folds.training.only(0), predictor.linear_alone()
            validation = self._folds.validation.selections[0].replace(batches=self._validation_parts)
        if self.study.training.strategy == "exact":
            # The same with and without validation, so that a number of steps means the same in both.
            batches = self._parts(self._patients / self.study.training.batch_size, self._sets)
        baseline = self._breslow(
            "baseline without validation" if validate else "baseline for the network", predictor, patients
        )
        return SummedNetworkLoss(
            self.job, setting, baseline, patients.selections[0], batches, patients.terms[0], validation
        )

    def network_steps(self) -> int:
        return 0 if self.study.model.linear_path else min(_STEPS_WITHOUT_VALIDATION, self.study.training.max_steps)

    def baseline(self, predictor: Predictor) -> Baseline:
        self.job.begin("baseline hazard")
        advance = self.job.remember("usual advance", lambda: usual_advance(self.job.ask, self.study, self._everyone))
        return self._breslow("baseline", predictor, self._everyone).replace(advance=advance)

    def calibrated(self, model: FittedModel, validated: Predictor) -> FittedModel:
        assert self._folds
        job, rest, validation = self.job, self._folds.training.only(0), self._folds.validation.selections[0]
        earlier = model.replace(
            predictor=validated, baseline=self._breslow("baseline for calibration", validated, rest)
        )

        def fit() -> Calibration:
            return fit_calibration(job.ask, job.study, earlier, validation, job.edges, model)

        return model.replace(calibration=job.checkpoint.remember(job.stage("calibration"), Calibration, fit))

    def evaluate(self, model: FittedModel, test: Selection) -> Evaluation:
        return evaluate_held_out(self.job.ask, self.study, model, test, self.job.edges)

    @property
    def _validation_parts(self) -> int:
        assert self._folds
        return self._parts(self._patients / (10 * self.study.training.batch_size), self._folds.validation.risk_sets[0])

    def _parts(self, wanted: float, sets: RiskSets) -> int:
        """No more than leave each part, on average, several times `min_cell` events."""
        most = sets.distinct_events // (_CELLS_OF_EVENTS_IN_A_BATCH * self.study.privacy.min_cell)
        return int(np.clip(min(ceil(wanted), most), 1, MOST_BATCHES))

    def _too_few_to_validate(self) -> None:
        if _TOO_FEW not in self.notes:
            self.notes.append(_TOO_FEW)

    def _breslow(self, what: str, predictor: Predictor, patients: PooledLikelihood) -> Baseline:
        job, scored = self.job, predictor if objective_of(self.study).proportional else predictor.linear_alone()
        return job.checkpoint.remember(
            job.stage(what), Baseline, lambda: baseline_of(patients, job.study, scored, job.edges)
        )


def _require_a_cohort(job: Job, sets: RiskSets) -> None:
    landmarks, min_cell = job.study.prediction.landmarks, job.study.privacy.min_cell
    for landmark, used, events in zip(landmarks, sets.enough, sets.counts[..., 0].sum(axis=1), strict=True):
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
    if sets.distinct_events < min_cell:
        raise UserError(
            f"Fewer than [privacy] min_cell = {min_cell} training patients have the event, and the sums over them "
            "would show who they are. Add patients, set [privacy] epsilon, or lower min_cell if every site agrees."
        )


def _require_full_batches(job: Job, patients: int) -> None:
    """A batch of fewer than `min_cell` patients is never summed, so its patients would silently not train."""
    training, min_cell = job.study.training, job.study.privacy.min_cell
    if training.strategy == "exact" and training.batch_size < (least := min(_CELLS_IN_A_BATCH * min_cell, patients)):
        raise UserError(
            f"[training] batch_size = {training.batch_size} leaves batches of fewer than [privacy] min_cell = "
            f"{min_cell} patients, which cannot be summed. Raise it to {least} or more."
        )
