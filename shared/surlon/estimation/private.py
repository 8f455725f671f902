"""The estimator of a private plan. All of it is post-processing of noisy sums, and costs no privacy."""

from functools import partial

import numpy as np

from surlon.core.arrays import Floats
from surlon.data.cohort.roles import Selection
from surlon.estimation.clipped_scaling import fit_clipped_scaling
from surlon.estimation.descent import DivergedError, descend
from surlon.estimation.estimator import NETWORK_SHARE, Estimator, NetworkFit
from surlon.estimation.job import Job
from surlon.estimation.losses import PatientwiseLoss
from surlon.estimation.noisy_evaluation import evaluate_privately
from surlon.estimation.noisy_prior_scale import variance_shares
from surlon.estimation.smoothed_baseline import NoisyCohort, describe_cohort, refit_baseline
from surlon.features.design import Design
from surlon.features.levels import DoubtfulLevels
from surlon.features.scaling import Scaling
from surlon.models.fitted import FittedModel
from surlon.models.optimisers import ElasticNet, StepRule
from surlon.models.predictor import Predictor, build_network
from surlon.models.regularisation import network_rule
from surlon.privacy.release import Gaussian
from surlon.questions.allocation import Stage, training_patients
from surlon.questions.clipped_moments import ClippedMoments
from surlon.questions.gradients import SHIFT_SCALE, LinearGradient, NetworkGradient
from surlon.questions.plan import private_plan
from surlon.survival.baseline import Baseline, PiecewiseHazard
from surlon.survival.metrics.results import Evaluation

_LINEAR_RATE, _FIRST_LINEAR_RATE = 0.8, 1.5
"""The scaled features' variances add up to 1, which bounds the curvature for each event by about a patient's weight."""
_SCORE_VARIANCE = 1.0
"""What the prior expects of the linear score, shared out among the features by their prior scales."""
_AFFORDABLE_NOISE = 0.1
"""The variance of noise that is accepted for weighting patients more evenly, as a share of that of chance."""
_MOST_SLACK = 4
_BASELINE_JITTER = 0.1
"""The most that one step's noise should move the log hazard."""
_LINEAR_BURN_IN, _NETWORK_BURN_IN = 0.3, 0.5


class PrivateEstimator(Estimator):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        expected = training_patients(job.study, job.training)
        self._cohort = job.checkpoint.remember(
            job.begin("life table"), NoisyCohort, lambda: describe_cohort(job, expected)
        )
        self.notes += self._thin_follow_up()
        unseen = () if self._cohort.unseen is None else self._cohort.unseen.tolist()
        self.notes += [
            f"At landmark {landmark:g}, the number of patients who have entered in the first "
            f"{job.plan.pieces[pieces]:.3g} {job.study.data.time_unit} cannot be told from noise, so the baseline "
            "hazard there is extrapolated. A later landmark is safer."
            for landmark, pieces in zip(job.study.prediction.landmarks, unseen, strict=False)
            if pieces
        ]

    def scaling(self) -> Scaling:
        """Noise cannot tell a level that nobody has from one that a few have."""
        patients = self._cohort.patients
        scaling = fit_clipped_scaling(self.job, patients)
        radius = max(int(np.count_nonzero(scaling.feature_gain)), len(scaling.table_mean)) ** 0.5 + 1
        noise = self.job.noise("normalisation") * radius / ClippedMoments.MEAN_PART / scaling.table_gain[0]
        rows = np.full(len(noise), patients)
        self.levels = DoubtfulLevels.of(self.study, scaling.table_mean, rows, 1 + 2 * noise, exact=False)
        return scaling

    def linear_score(self, scaling: Scaling) -> Floats:
        job, release, events = self.job, self._release("linear score"), self._cohort.event_terms
        penalizer, used = self.study.training.penalizer, scaling.feature_gain != 0
        blocks = Design(self.study, scaling).of_columns("block")
        gradient = LinearGradient(
            selection=job.training,
            purpose="linear score",
            scaling=scaling,
            scale=used / np.sqrt(used.sum()),
            coefficients=np.zeros(len(used)),
            log_hazard=self._cohort.log_hazard,
            bounds_residuals=not job.first_method,
        )
        shares = variance_shares(job, gradient, blocks, events) if job.plan.has("relevance") else gradient.scale**2
        # Where noise is far below chance, smaller features leave each patient more of their weight.
        noise = job.noise("linear score") ** 2 / release.steps
        slack = float(np.clip(np.sqrt(_AFFORDABLE_NOISE * events * (shares**2).sum() / noise), 1, _MOST_SLACK))
        scale = np.sqrt(shares) / slack
        if penalizer is None:
            # The ridge of the posterior mean: the variance of chance and of noise, over that of the prior.
            variance = events + noise / np.where(used, scale**2, 1)
            penalty = ElasticNet(l1=np.zeros(len(used)), l2=variance / (events * slack) ** 2 / _SCORE_VARIANCE)
        else:
            (ratio,) = self.study.l1_ratios("linear score")
            penalty = ElasticNet(l1=penalizer * ratio * scale, l2=penalizer * (1 - ratio) * scale**2)
        loss = self._linear_loss(gradient.replace(scale=scale), penalty, slack)
        # The baseline that trains beside the weights is dropped: its steps take little of the norm, and are noisy.
        fitted = loss.at(descend(loss, "linear score", loss.start, release.answers, burn_in=_LINEAR_BURN_IN).weights)

        self.chosen["features that the budget pays for"] = f"{used.sum():,} of {len(used):,}"
        by_block = sorted(((shares[blocks == block].sum(), block) for block in set(blocks[used])), reverse=True)
        if len(by_block) > 1:
            self.chosen["most relevant inputs"] = ", ".join(f"{name} ({share:.2f})" for share, name in by_block[:4])
        return scale * fitted.coefficients

    def with_network(self, linear: Predictor) -> NetworkFit:
        """One network, on top of the linear score: the budget leaves nothing with which to weigh the two."""
        job, study = self.job, self.study
        untrained = Predictor.untrained(study, linear.scaling).replace(linear=linear.linear)
        if not job.plan.has("network"):
            reason = "The privacy budget is too small to train the network"
            reason = reason if study.privacy.train_network is None else "The network was not trained"
            self.notes.append(
                f"{reason}, so the model is its linear score alone. To train it, set [privacy] train_network = true."
            )
            self.chosen[NETWORK_SHARE] = "0%"
            return NetworkFit(untrained)
        release, events = self._release("network"), self._cohort.event_terms
        rule = network_rule(study, build_network(study), events)
        rule = rule.replace(normaliser=events * release.sample_rate, ridge=None if job.first_method else rule.ridge)
        first = NetworkGradient(selection=job.training, predictor=untrained, log_hazard=self._rebased(untrained, 1))
        loss = PatientwiseLoss(job, first, rule)
        try:
            descent = descend(loss, "network", loss.start, release.answers, burn_in=_NETWORK_BURN_IN)
        except DivergedError as error:
            return NetworkFit(untrained, stopped=str(error))
        self.chosen["network steps"] = str(descent.steps)
        self.chosen[NETWORK_SHARE] = "not measured: it would cost privacy" if study.model.linear_path else "100%"
        return NetworkFit(loss.at(descent.weights).predictor)

    def baseline(self, predictor: Predictor) -> Baseline:
        log_hazard = self._rebased(predictor, self._release("baseline").answers)
        return PiecewiseHazard(self.job.plan.pieces, log_hazard).on_grid(self.study.prediction)

    def evaluate(self, model: FittedModel, test: Selection) -> Evaluation:
        return evaluate_privately(self.job, model, test)

    def _release(self, stage: Stage) -> Gaussian:
        return private_plan(self.study).release(stage, self.job.training)

    def _linear_loss(self, gradient: LinearGradient, penalty: ElasticNet, slack: float) -> PatientwiseLoss:
        job, events = self.job, self._cohort.event_terms
        if job.first_method:
            rule = StepRule(normaliser=events, rate=_FIRST_LINEAR_RATE * slack**2, penalty=penalty, adaptive=False)
            return PatientwiseLoss(job, gradient, rule, slack)
        rate = _LINEAR_RATE / min(self._release("linear score").sensitivity * slack, 1)
        # The slack stays out of the rate, where it would also strengthen FedProx's pull.
        penalty = ElasticNet(l1=penalty.l1 * slack**2, l2=penalty.l2 * slack**2)
        rule = StepRule(normaliser=events / slack**2, rate=rate, penalty=penalty, adaptive=False)
        # A baseline that lags holds the weights back. So it moves as fast as they do, unless noise would shake it.
        jitter = rate * SHIFT_SCALE * job.noise("linear score") / rule.normaliser
        gain = max(min((SHIFT_SCALE * slack) ** -2, _BASELINE_JITTER / jitter), 1)
        return PatientwiseLoss(job, gradient.replace(shift_gain=gain), rule, slack)

    def _rebased(self, predictor: Predictor, steps: int) -> Floats:
        """The baseline after so many of its steps. The first is for the linear score, and comes before the network."""
        job, log_hazard = self.job, self._cohort.log_hazard
        for step in range(steps):
            job.begin("baseline hazard", step, steps)
            scoring = predictor if step and job.plan.has("network") else predictor.linear_alone()
            log_hazard = job.remember(
                f"baseline {step}", partial(refit_baseline, job, scoring, self._cohort, log_hazard, step)
            )
        return log_hazard

    def _thin_follow_up(self) -> list[str]:
        pieces, unit = self.job.plan.pieces, self.study.data.time_unit
        thin = self._cohort.at_risk < 1 + 2 * self.job.noise("life table") * np.sqrt(2 * np.arange(len(pieces), 1, -1))
        return [
            f"At landmark {landmark:g}, the number of patients followed beyond {pieces[row.argmax()]:.3g} {unit} "
            "cannot be told from noise, so the baseline hazard there is extrapolated."
            for landmark, row in zip(self.study.prediction.landmarks, thin, strict=True)
            if row.any()
        ]
