"""The linear score: every candidate penalty on every inner fold in the same trips, then a refit of the best."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Bundle
from surlon.data.cohort.roles import INNER_FOLDS
from surlon.estimation.descent import descend
from surlon.estimation.estimator import LinearFit
from surlon.estimation.job import Job
from surlon.estimation.losses import LocalLinearLoss
from surlon.estimation.prior_scale import block_scale, patch_scale
from surlon.estimation.quasi_newton import QuasiNewton
from surlon.estimation.scaling import fit_features, screened
from surlon.features.design import Design
from surlon.features.scaling import Scaling
from surlon.models.optimisers import ElasticNet
from surlon.models.predictor import Predictor
from surlon.models.prior import Prior
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.scorers import LinearScorer
from surlon.study.schema import Study

Floats = NDArray[np.float64]

# Candidate penalties, in units that follow the number of events: the prior precision of a standardised coefficient
# under L2, and the z-score that a feature must pass under L1.
_PRECISIONS = 3.0 ** np.arange(1, 8)
_THRESHOLDS = np.array([0.5, 0.8, 1.1, 1.5, 2, 2.6, 3.4])
_WITHOUT_VALIDATION = 2


@dataclass(frozen=True)
class _Effort:
    stage: str
    steps: int
    rounds: int
    tolerance: float


_CHOICE = _Effort("choosing the penalty", steps=30, rounds=20, tolerance=1e-3)
_REFIT = _Effort("fitting the linear score", steps=100, rounds=60, tolerance=1e-4)
_TO_CONVERGENCE = _Effort("fitting the Cox model", steps=1000, rounds=100, tolerance=1e-8)


class FoldScalings(Bundle):
    """What validation stands on, so that no validation patient's outcome has shaped a feature."""

    of_folds: tuple[Scaling, ...]
    """One for all inner folds or, if outcomes were screened, one for each."""
    unscreened: Scaling


def fold_scalings(job: Job, scaling: Scaling, folds: PooledLikelihood) -> FoldScalings:
    """`scaling` with its screening repeated on each inner fold's own training patients, and with none."""
    ask, study = job.ask, job.study
    each = (screened(ask, study, scaling, folds.null_model(fold)) for fold in range(INNER_FOLDS))
    *of_folds, unscreened = (fit_features(ask, study, job.training, own) for own in (*each, scaling.replace(groups={})))
    return FoldScalings(of_folds=tuple(of_folds), unscreened=unscreened)


def fit_linear(
    job: Job, scaling: Scaling, everyone: PooledLikelihood, folds: FoldScalings | None
) -> tuple[LinearFit, list[str]]:
    """The fit, and notes on it. Without `folds`, nothing is validated."""
    study, features, alone = job.study, len(scaling.feature_mean), job.study.kind.network is None
    penalizers, ratios = _candidates(study, everyone.risk_sets[0].distinct_events)
    prior = Prior(mixes=np.zeros((0, features)), scale=np.ones((INNER_FOLDS + 1, 1, features)))
    start, best = np.zeros((INNER_FOLDS, 1, features)), min(_WITHOUT_VALIDATION, len(penalizers) - 1)
    chosen, without_validation = dict[str, str](), None

    if folds is not None:
        training, validation = job.inner_folds(validation=False), job.inner_folds(validation=True)
        if Design(study, scaling).block_count > 1:
            prior, chosen["most relevant inputs"] = _fit_prior(job, Design(study, scaling), training, folds)
        of_folds, penalty = prior.only(slice(-1)), ElasticNet.of(penalizers[:, None], ratios[:, None])
        zeros = np.zeros((INNER_FOLDS, len(penalizers), prior.scale.shape[-1]))
        fitted, _ = _minimise(job, _CHOICE, training, folds.of_folds, of_folds, penalty, zeros)
        scorer = LinearScorer(scalings=folds.of_folds, weights=of_folds.weights(fitted))
        losses = job.remember("validation", lambda: validation.loss(scorer))
        total = np.array([sets.event_terms for sets in validation.risk_sets]) @ losses
        best = int(total.round(6).argmin())
        start = fitted[:, best, None]
        without_validation = Predictor(scaling=folds.of_folds[0], linear=of_folds.weights(start)[0, 0])

    effort, penalty = _TO_CONVERGENCE if alone else _REFIT, ElasticNet.of(penalizers[best, None], ratios[best])
    of_everyone = prior.only(slice(-1, None))
    final, unconverged = _minimise(job, effort, everyone, (scaling,), of_everyone, penalty, start.mean(0)[None])
    chosen = {"penalizer": f"{penalizers[best]:.3g}", "l1_ratio": f"{ratios[best]:g}"} | chosen
    notes = [f"The Cox model had not converged {unconverged}. Set [training] penalizer higher."]
    return LinearFit(of_everyone.weights(final)[0, 0], chosen, without_validation), notes * bool(alone and unconverged)


def _fit_prior(job: Job, design: Design, training: PooledLikelihood, folds: FoldScalings) -> tuple[Prior, str]:
    """The prior for each inner fold and then for everyone, and the blocks of features that it trusts most."""
    features = len(design.columns)
    # Checkpoints know these two steps as "progression" and "relevance".
    patterns = job.remember("progression", lambda: _slope_components(job, design, Design(job.study, folds.unscreened)))
    even = Prior(mixes=patterns.reshape(-1, features), scale=np.ones(1))
    of_mixes = [f"slope component {number + 1}" for number, views in enumerate(patterns) for _ in views]
    blocks = np.append(design.of_columns("block"), of_mixes)
    patches = np.append(design.of_columns("patch"), np.full(len(of_mixes), -1))

    def scales(what: str, scaling: Scaling) -> tuple[Floats, Floats]:
        """The jackknife over the folds needs the same features in all of them."""
        at_zero = LinearScorer(scalings=(scaling,), weights=np.zeros((INNER_FOLDS, 1, features)))
        gradients = even.by_coefficient(job.remember(what, lambda: training.loss_and_gradient(at_zero)[1]))[:, 0]
        by_block = block_scale(gradients, blocks)
        return by_block * patch_scale(gradients, by_block, patches), by_block[-1]

    scale, by_block = scales("relevance", design.scaling)
    for fold, own in enumerate(folds.of_folds if len(folds.of_folds) > 1 else ()):
        scale[fold] = scales(f"relevance in inner fold {fold + 1}", own)[0][fold]
    trusted = sorted(set(zip(by_block, blocks, strict=True)), reverse=True)[:4]
    return even.replace(scale=scale[:, None]), ", ".join(f"{name} ({value:.2f})" for value, name in trusted)


def _slope_components(job: Job, design: Design, unscreened: Design) -> Floats:
    """(patterns, 2, features) found without outcomes, so that all folds can share them."""
    found, place = [], {column.name: at for at, column in enumerate(design.columns)}
    for group in unscreened.groups:
        own = group.slope_components(job.ask, job.training)
        found.append(np.zeros((*own.shape[:2], len(design.columns))))
        found[-1][..., [place[column.name] for column in group.columns()]] = own
    return np.concatenate(found)


def _candidates(study: Study, events: float) -> tuple[Floats, Floats]:
    """Pairs of penalizer and l1_ratio."""
    ratios = np.array(study.l1_ratios("linear score"), np.float64)[:, None]
    if study.training.penalizer is not None:
        return np.array([study.training.penalizer]), ratios[0]
    penalizers = 1 / (ratios * np.sqrt(events) / _THRESHOLDS + (1 - ratios) ** 4 * events / _PRECISIONS)
    return penalizers.ravel(), np.broadcast_to(ratios, penalizers.shape).ravel()


def _minimise(
    job: Job,
    effort: _Effort,
    likelihood: PooledLikelihood,
    scalings: tuple[Scaling, ...],
    prior: Prior,
    penalty: ElasticNet,
    start: Floats,
) -> tuple[Floats, str]:
    """The coefficients (selections, members, coefficients), and when the pooled fit gave up, if it did."""
    if job.study.training.strategy != "exact":
        local = LocalLinearLoss(job, likelihood, scalings, prior, penalty, effort.rounds)
        return descend(local, effort.stage, start, effort.rounds).weights, ""

    def step(state: QuasiNewton) -> QuasiNewton:
        loss, gradient = likelihood.loss_and_gradient(
            LinearScorer(scalings=scalings, weights=prior.weights(state.trial))
        )
        job.begin(effort.stage, state.steps + 1, effort.steps, float(loss.min()))
        return state.step(loss, prior.by_coefficient(gradient), penalty)

    def done(state: QuasiNewton) -> bool:
        return state.steps >= effort.steps or bool((state.converged(penalty, effort.tolerance) | state.stalled).all())

    last = job.checkpoint.iterate(job.stage(effort.stage), QuasiNewton.start(start), step, done)
    if last.converged(penalty, effort.tolerance).all():
        return last.weights, ""
    return (
        last.weights,
        "when no step could lower its loss any more" if last.stalled.any() else f"after {last.steps} steps",
    )
