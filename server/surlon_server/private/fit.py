"""One private model, from the life table to the baseline. No setting is chosen on validation patients."""

import numpy as np
from numpy.typing import NDArray

from surlon.estimation.fit import Fit
from surlon.estimation.job import Stored
from surlon.features.design import feature_groups
from surlon.features.scaling import Scaling
from surlon.models.fitted import FittedModel
from surlon.models.kinds import kind_of
from surlon.models.optimisers import ElasticNet
from surlon.models.predictor import Predictor, build_network
from surlon.privacy.plan import training_patients
from surlon.privacy.public import baseline_of, blank_predictor
from surlon.questions.private_training import Descent, PrivateLinearGradient, PrivateNetworkGradient
from surlon_server.private.baseline import Cohort, describe_cohort, refit_baseline
from surlon_server.private.descent import descend
from surlon_server.private.job import PrivateJob
from surlon_server.private.relevance import screen
from surlon_server.private.scaling import fit_scaling

Floats = NDArray[np.float64]
_LINEAR_RATE = 1.5
"""The scaled features' variances add up to 1, which bounds the curvature of the loss for each event by about 1."""
_SCORE_VARIANCE = 1.0
"""What the prior expects of the linear score, shared out among the features by their relevance."""
_AFFORDABLE_NOISE = 0.1
"""The variance of noise that is accepted for less clipping, as a share of that of chance."""
_MOST_SLACK = 4
_NETWORK_DECAY = 0.1


def fit_private(job: PrivateJob) -> Fit:
    study = job.study
    expected = training_patients(study, job.selection)
    cohort = job.checkpoint.remember(job.begin("life table"), Cohort, lambda: describe_cohort(job, expected))
    scaling, used = fit_scaling(job, cohort.patients)
    smoothness = study.model.smoothness
    if smoothness is None:
        smoothness = kind_of(study).smoothness[0] if study.scan_channels else 0
    predictor, log_hazard = blank_predictor(study, smoothness).replace(scaling=scaling), cohort.log_hazard
    chosen, notes = dict[str, str](), _thin_follow_up(job, cohort)

    def rebased(step: int, scoring: Predictor) -> Floats:
        def refit() -> Stored:
            return Stored(array=refit_baseline(job, scoring, cohort, log_hazard, step))

        return job.checkpoint.remember(f"{job.begin('baseline', step)} {step}", Stored, refit).array

    if study.model.linear_path:
        groups = np.array(feature_groups(study))
        fitted = _fit_linear(job, scaling, used, groups, cohort)
        # The baseline that trained beside the weights is dropped here and below: clipping biases its level.
        predictor = predictor.replace(linear=fitted.scale * fitted.coefficients)
        variance = fitted.scale**2 / (fitted.scale**2).sum()
        shares = sorted(((variance[groups == group].sum(), group) for group in set(groups[used])), reverse=True)
        chosen["features that the budget pays for"] = f"{used.sum():,} of {len(used):,}"
        if len(shares) > 1:
            chosen["most relevant inputs"] = ", ".join(f"{name} ({share:.2f})" for share, name in shares[:4])
    scoring = predictor.replace(network=None)
    log_hazard = rebased(0, scoring)
    if job.has("network"):
        predictor = scoring = _fit_network(job, predictor, log_hazard, cohort)
    elif predictor.network is not None:
        reason = "The privacy budget cannot pay for the network's weights"
        reason = reason if study.privacy.train_network is None else "The network was not trained"
        notes += (f"{reason}, so the model is its linear score alone. [privacy] train_network = true trains it.",)
    for step in range(1, job.release("baseline").answers):
        log_hazard = rebased(step, scoring)
    model = FittedModel(study=study.without_paths(), predictor=predictor, baseline=baseline_of(study, log_hazard))
    return Fit(model, chosen, notes)


def _fit_linear(
    job: PrivateJob, scaling: Scaling, used: NDArray[np.bool_], groups: NDArray[np.str_], cohort: Cohort
) -> PrivateLinearGradient:
    training, release, events = job.study.training, job.release("linear score"), cohort.event_terms
    gradient = PrivateLinearGradient(
        selection=job.selection,
        purpose="linear score",
        scaling=scaling,
        scale=used / np.sqrt(used.sum()),
        coefficients=np.zeros(len(used)),
        log_hazard=cohort.log_hazard,
    )
    shares = screen(job, gradient, groups, events) if training.penalizer is None else gradient.scale**2
    # Clipping exaggerates the weights a little. Where noise is far below chance, smaller features are clipped less.
    noise = job.noise("linear score") ** 2 / release.steps
    slack = float(np.clip(np.sqrt(_AFFORDABLE_NOISE * events * (shares**2).sum() / noise), 1, _MOST_SLACK))
    scale = np.sqrt(shares) / slack
    if training.penalizer is None:
        # The ridge of the posterior mean: the variance of chance and of noise, over that of the prior.
        variance = events + noise / np.where(used, scale**2, 1)
        l1, l2 = np.zeros(len(used)), variance / (events * slack) ** 2 / _SCORE_VARIANCE
    else:
        ratio = training.l1_ratio or 0
        l1, l2 = training.penalizer * ratio * scale, training.penalizer * (1 - ratio) * scale**2
    penalty = _on_weights(l1, l2, cohort)
    descent = Descent(normaliser=events, rate=_LINEAR_RATE * slack**2, penalty=penalty, adaptive=False)
    return descend(job, gradient.replace(scale=scale), descent, burn_in=0.3)


def _fit_network(job: PrivateJob, predictor: Predictor, log_hazard: Floats, cohort: Cohort) -> Predictor:
    study, training = job.study, job.study.training
    penalizer = training.network_penalizer if study.model.linear_path else training.penalizer
    strength = (_NETWORK_DECAY if penalizer is None else penalizer) * build_network(study, 0).penalised()
    ratio = training.l1_ratio or 0
    descent = Descent(
        normaliser=cohort.event_terms * job.release("network").sample_rate,
        rate=training.learning_rate,
        penalty=_on_weights(strength * ratio, strength * (1 - ratio), cohort),
        adaptive=True,
    )
    gradient = PrivateNetworkGradient(selection=job.selection, predictor=predictor, log_hazard=log_hazard)
    return descend(job, gradient, descent, burn_in=0.5).predictor


def _on_weights(l1: Floats, l2: Floats, cohort: Cohort) -> ElasticNet:
    shift = np.zeros(cohort.log_hazard.shape[1])
    return ElasticNet(l1=np.append(l1, shift), l2=np.append(l2, shift))


def _thin_follow_up(job: PrivateJob, cohort: Cohort) -> tuple[str, ...]:
    prediction, pieces = job.study.prediction, job.plan.pieces
    noise = job.noise("life table") * np.sqrt(2 * np.arange(len(pieces), 1, -1))
    thin = cohort.at_risk < 1 + 2 * noise
    return tuple(
        f"At landmark {landmark:g}, the patients followed beyond {pieces[row.argmax()]:.3g} {job.study.data.time_unit} "
        "cannot be told from noise, so the baseline hazard there is extrapolated."
        for landmark, row in zip(prediction.landmarks, thin, strict=True)
        if row.any()
    )
