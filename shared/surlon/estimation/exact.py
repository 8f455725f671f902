"""The estimator of an exact plan: the pooled partial likelihood, asking as few sums as will do."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.core.lockstep import together
from surlon.data.cohort.roles import Selection
from surlon.estimation.baseline import baseline_of, null_baseline, usual_advance
from surlon.estimation.calibration import fit_calibration
from surlon.estimation.cross_fitting import (
    CrossFitting,
    LinearSearch,
    Networks,
    Stacked,
    train_networks,
    trains_alongside,
)
from surlon.estimation.estimator import NETWORK_SHARE, Estimator, NetworkFit
from surlon.estimation.evaluation import evaluate_held_out
from surlon.estimation.harmonisation import Harmonised, harmonised
from surlon.estimation.job import Job
from surlon.estimation.linear import fit_linear
from surlon.estimation.penalty import FoldScalings, InnerFolds, choose_penalty, fold_scalings
from surlon.estimation.scaling import FittedScaling, fit_features, fit_scaling, screened
from surlon.features.scaling import Scaling
from surlon.models.fitted import FittedModel
from surlon.models.objectives.base import objective_of
from surlon.models.predictor import Predictor
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.scorers import ModelScorer
from surlon.survival.baseline import Baseline
from surlon.survival.cox import RiskSets, intervals_hiding_the_censored
from surlon.survival.isotonic import Calibration
from surlon.survival.metrics.results import Evaluation

_EVENTS_TO_VALIDATE = 2
_CELLS_IN_A_BATCH = 4
_TOO_FEW = "There are too few patients or events to validate on, so cautious fixed settings were used."
_FEW_COMPETING = "Fewer than {} training patients have it, so its hazard is the same for every patient."


class ExactEstimator(Estimator):
    def __init__(self, job: Job) -> None:
        self._followed_up = replace(job, intervals=None).likelihood("the training patients", [job.training])
        self._everyone = self._followed_up
        of_event = replace(job, training=job.training.replace(cause=None))
        (sets,) = of_event.likelihood("the training patients", [of_event.training]).risk_sets
        job = replace(
            job, intervals=intervals_hiding_the_censored(sets.counts, job.study.privacy.min_cell) or job.intervals
        )
        super().__init__(job)
        if job.intervals:
            self._everyone = job.likelihood("the training patients", [job.training])
            self.notes.append(
                f"Fewer than {job.study.privacy.min_cell} patients of a training set or fold are censored, and sums "
                "would reveal them. So the risk score is learnt only from follow-up up to "
                f"{job.training_edges[-1]:.4g} {job.study.data.time_unit}."
            )
        sets = self._everyone.risk_sets[0]
        self._screened = False
        self._search: LinearSearch | None = None
        self._fitting: CrossFitting | None = None
        self._stacked: Stacked | None = None
        if job.training.cause:
            self.has_events = job.scores_competing and sets.distinct_events >= job.study.privacy.min_cell
            self.notes += [_FEW_COMPETING.format(job.study.privacy.min_cell)] * (not self.has_events)
        else:
            _require_a_cohort(job, sets)
        if job.study.kind.network is not None:
            _require_full_batches(job, int(sets.exits.max(axis=0).sum()))
        self.notes += [
            f"Fewer than {job.study.privacy.min_cell} training patients leave, enter or have a visit between landmark "
            f"{landmark:g} and the next, and sums at both would reveal them. So the model learns from the next one "
            "alone."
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

    def scaling(self) -> Scaling:
        job, (null,) = self.job, self._everyone.nulls
        job.begin("normalising")
        events = self._everyone.risk_sets[0].distinct_events
        fit = partial(fit_scaling, job.ask, self.study, job.training, null, events)
        fitted, _ = together(
            lambda: job.checkpoint.remember(job.stage("scaling"), FittedScaling, fit), lambda: self._folds
        )
        return self._taken(fitted)

    def adapted(self, scaling: Scaling) -> Scaling:
        job, (null,) = self.job, self._everyone.nulls
        if not self.has_events:
            return scaling

        def compute() -> FittedScaling:
            plain = scaling.replace(harmonisation=None)
            found = screened(job.ask, self.study, plain.replace(groups={}), null)
            own = fit_features(job.ask, self.study, job.training, found) if found.groups else plain
            return FittedScaling(scaling=own, notes=(), screened=bool(found.groups))

        return self._taken(job.checkpoint.remember(job.stage("scaling"), FittedScaling, compute))

    def _taken(self, fitted: FittedScaling) -> Scaling:
        self.notes += fitted.notes
        self._screened, self.levels = fitted.screened, fitted.levels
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

    def risk_score(self, scaling: Scaling) -> NetworkFit:
        job, members = self.job, self.study.model.most_members
        if not (trains_alongside(self.study) and self._folds):
            return super().risk_score(scaling)

        def of_linear() -> CrossFitting:
            fitting = self._cross_fitting(self.linear_alone(scaling), members)
            _ = fitting.without_folds  # Fitted while the networks still train.
            return fitting

        null = null_baseline(self._everyone.risk_sets[0], self.study, job.training_edges)
        folds = self._folds.first(members)
        networks, fitting = together(lambda: train_networks(job, self._everyone, folds, scaling, null), of_linear)
        return self._weighed(fitting, networks)

    def linear_score(self, scaling: Scaling) -> NDArray[np.float64]:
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

        weights, gave_up = fit_linear(job, self._everyone, scaling, choice)
        if gave_up and self.study.kind.network is None:
            self.notes.append(f"The Cox model had not converged {gave_up}. Set [training] penalizer higher.")
        self.chosen |= {"penalizer": f"{choice.penalizer:.3g}", "l1_ratio": f"{choice.l1_ratio:g}"}
        self.chosen |= {"most relevant inputs": choice.strongest} if choice.strongest else {}
        self._search = LinearSearch(scalings.of_folds, choice)
        return weights

    def with_network(self, linear: Predictor) -> NetworkFit:
        study = self.study
        fitting = self._fitting = self._cross_fitting(linear, study.model.most_members)
        if study.model.linear_path and not self._folds:
            self.chosen[NETWORK_SHARE] = "0%"
            untrained = Predictor.untrained(study, linear.scaling)
            return NetworkFit(untrained.replace(linear=linear.linear, network_weight=0))
        networks = train_networks(self.job, self._everyone, fitting.folds, linear.scaling, fitting.baseline)
        return self._weighed(fitting, networks)

    def _weighed(self, fitting: CrossFitting, networks: Networks) -> NetworkFit:
        self._fitting, self._stacked = fitting, fitting.stacked(networks)
        has_linear, (predictor, stack, members, descent, stopped) = self.study.model.linear_path, self._stacked
        if stack.network:
            steps = descent.best_step if self._folds else descent.steps
            self.chosen |= {"networks averaged": str(members), "network steps": str(steps)}
        if has_linear:
            self.chosen["weights on the linear score and the network"] = f"{stack.linear:g} and {stack.network:g}"
        self.chosen[NETWORK_SHARE] = f"{stack.share:.0%}"
        if self._folds and not stack.learnt:
            then = "is its linear score alone" if has_linear else "should not be relied on"
            self.notes.append(f"On validation patients the network did no better than chance, so the model {then}.")
        return NetworkFit(predictor, {"Network": descent}, stopped)

    def baseline(self, predictor: Predictor) -> Baseline:
        """A mixture of hazards keeps the one that it trained on."""
        if (fitting := self._fitting) and not objective_of(self.study).proportional:
            return fitting.baseline
        unchanged = fitting and not predictor.network_weight and np.array_equal(predictor.linear, fitting.linear.linear)
        if fitting and unchanged and not self.job.intervals:
            return fitting.baseline
        return self._breslow("baseline hazard", predictor, self._followed_up)

    def calibrated(self, model: FittedModel) -> FittedModel:
        job, fitting = self.job, self._fitting or self._cross_fitting(model.predictor, 1, model.baseline)
        if (folds := fitting.folds) is None:
            return model
        stratified, validation = model.stratified and folds.training.selections[0], folds.validation.selections[0]
        earlier = model.replace(predictor=fitting.without_first_fold(self._stacked), stratified=stratified)
        if self.study.data.has_competing:
            validation = validation.replace(cause=validation.cause or "event")
        if objective_of(self.study).proportional:
            baseline = self._breslow("baseline for calibration", earlier.predictor, folds.training.only(0))
            earlier = earlier.replace(baseline=baseline)

        def fit() -> Calibration:
            return fit_calibration(job.ask, job.study, earlier, validation, job.edges, model)

        calibration = job.checkpoint.remember(job.stage("calibration"), Calibration, fit)
        self.chosen["isotonic calibration"] = str(calibration)
        return model.replace(calibration=calibration)

    def evaluate(self, model: FittedModel, test: Selection) -> Evaluation:
        return evaluate_held_out(self.job.ask, self.study, model, test, self.job.edges)

    def _cross_fitting(self, linear: Predictor, members: int, baseline: Baseline | None = None) -> CrossFitting:
        if not (folds := self._folds and self._folds.first(members)):
            self._too_few_to_validate()
        baseline = baseline or self._breslow("baseline of the linear score", linear, self._everyone)
        return CrossFitting(self.job, self._everyone, folds, linear, baseline, self._search)

    def _too_few_to_validate(self) -> None:
        if _TOO_FEW not in self.notes:
            self.notes.append(_TOO_FEW)

    def _breslow(self, what: str, predictor: Predictor, patients: PooledLikelihood) -> Baseline:
        job = self.job
        edges = job.edges[: patients.risk_sets[0].counts.shape[1]]
        of_event = replace(job, training=job.training.replace(cause=None))
        fit = partial(baseline_of, patients, job.study, ModelScorer(predictor=predictor), edges)
        baseline, advance = together(
            lambda: job.checkpoint.remember(job.begin(what), Baseline, fit),
            lambda: of_event.remember("usual advance", lambda: usual_advance(job.ask, job.study, self._everyone)),
        )
        return baseline.replace(advance=advance)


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
            "would reveal who they are. Add patients, set [privacy] epsilon, or lower min_cell if every site agrees."
        )


def _require_full_batches(job: Job, patients: int) -> None:
    """A batch of fewer than `min_cell` patients is never summed, so its patients would silently not train."""
    training, min_cell = job.study.training, job.study.privacy.min_cell
    if training.strategy == "exact" and training.batch_size < (least := min(_CELLS_IN_A_BATCH * min_cell, patients)):
        raise UserError(
            f"[training] batch_size = {training.batch_size} leaves batches of fewer than [privacy] min_cell = "
            f"{min_cell} patients, which cannot be summed. Raise it to {least} or more."
        )
