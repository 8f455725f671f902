"""The linear score: every candidate penalty on every inner fold in the same trips, then a refit of the best."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import INNER_FOLDS
from surlon.estimation.job import Job
from surlon.estimation.progression import fit_progression
from surlon.estimation.quasi_newton import QuasiNewton
from surlon.estimation.relevance import patch_relevance, relevance
from surlon.features.design import feature_groups, feature_patches
from surlon.features.scaling import Scaling
from surlon.models.kinds import kind_of
from surlon.models.optimisers import Adam, ElasticNet
from surlon.models.prior import Prior
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.local_training import LocalLinearUpdate
from surlon.questions.scorers import LinearScorer
from surlon.study.schema import Study
from surlon_server.training.aggregation import aggregate

Floats = NDArray[np.float64]

# Candidate penalties, in units that follow the number of events: the prior precision of a standardised coefficient
# under L2, and the z-score that a feature must pass under L1.
_PRECISIONS = 3.0 ** np.arange(1, 8)
_THRESHOLDS = np.array([0.5, 0.8, 1.1, 1.5, 2, 2.6, 3.4])
_WITHOUT_VALIDATION = 2
_FEDADAM_RATE = 0.03


@dataclass(frozen=True)
class _Effort:
    stage: str
    steps: int
    rounds: int
    tolerance: float


_CHOICE = _Effort("choosing the penalty", steps=30, rounds=20, tolerance=1e-3)
_REFIT = _Effort("fitting the linear score", steps=100, rounds=60, tolerance=1e-4)
_TO_CONVERGENCE = _Effort("fitting the Cox model", steps=1000, rounds=100, tolerance=1e-8)


@dataclass(frozen=True)
class LinearFit:
    weights: Floats
    without_validation: Floats
    """Fitted without the first inner fold, on which a network can then be validated."""
    chosen: dict[str, str]
    notes: tuple[str, ...]


def fit_linear(job: Job, scaling: Scaling, everyone: PooledLikelihood, can_validate: bool) -> LinearFit:
    study, features = job.study, len(scaling.feature_mean)
    alone = kind_of(study).network is None
    penalizers, ratios = _candidates(study, everyone.risk_sets[0].distinct_events)
    prior = Prior(mixes=np.zeros((0, features)), relevance=np.ones((INNER_FOLDS + 1, 1, features)))
    start, best = np.zeros((INNER_FOLDS, 1, features)), min(_WITHOUT_VALIDATION, len(penalizers) - 1)
    chosen: dict[str, str] = {}

    if can_validate and (len(penalizers) > 1 or not alone or study.model.calibrated):
        folds, validation = job.inner_folds(validation=False), job.inner_folds(validation=True)
        if len(set(feature_groups(study, scaling.detail))) > 1:
            prior, chosen["most relevant inputs"] = _fit_prior(job, scaling, folds)
        of_folds, penalty = prior.only(slice(-1)), ElasticNet.of(penalizers[:, None], ratios[:, None])
        zeros = np.zeros((INNER_FOLDS, len(penalizers), prior.relevance.shape[-1]))
        fitted, _ = _minimise(job, _CHOICE, folds, scaling, of_folds, penalty, zeros)
        scorer = LinearScorer(scaling=scaling, weights=of_folds.weights(fitted))
        losses = job.remember("validation", lambda: validation.loss(scorer))
        total = np.array([sets.event_terms for sets in validation.risk_sets]) @ losses
        best = int(total.round(6).argmin())
        start = fitted[:, best, None]

    effort, penalty = _TO_CONVERGENCE if alone else _REFIT, ElasticNet.of(penalizers[best, None], ratios[best])
    of_everyone = prior.only(slice(-1, None))
    final, converged = _minimise(job, effort, everyone, scaling, of_everyone, penalty, start.mean(0)[None])
    unconverged = f"The Cox model had not converged after {effort.steps} steps. Set [training] penalizer higher."
    return LinearFit(
        weights=of_everyone.weights(final)[0, 0],
        without_validation=prior.only(slice(-1)).weights(start)[0, 0],
        chosen={"penalizer": f"{penalizers[best]:.3g}", "l1_ratio": f"{ratios[best]:g}"} | chosen,
        notes=(unconverged,) if alone and not converged else (),
    )


def _fit_prior(job: Job, scaling: Scaling, folds: PooledLikelihood) -> tuple[Prior, str]:
    """The prior for each inner fold and then for everyone, and the groups of features that it trusts most."""
    study, features = job.study, len(scaling.feature_mean)
    patterns = job.remember("progression", lambda: fit_progression(job.ask, study, job.training, scaling))
    at_zero = LinearScorer(scaling=scaling, weights=np.zeros((INNER_FOLDS, 1, features)))
    even = Prior(mixes=patterns.reshape(-1, features), relevance=np.ones(1))
    gradients = even.by_coefficient(job.remember("relevance", lambda: folds.loss_and_gradient(at_zero)[1]))[:, 0]
    of_mixes = [f"progression pattern {number + 1}" for number, views in enumerate(patterns) for _ in views]
    groups = np.array(feature_groups(study, scaling.detail) + of_mixes)
    patches = np.append(feature_patches(study, scaling.detail), np.full(len(of_mixes), -1))
    by_group = relevance(gradients, groups)
    trusted = sorted(set(zip(by_group[-1], groups, strict=True)), reverse=True)[:4]
    prior = even.replace(relevance=(by_group * patch_relevance(gradients, by_group, patches))[:, None])
    return prior, ", ".join(f"{name} ({value:.2f})" for value, name in trusted)


def _candidates(study: Study, events: float) -> tuple[Floats, Floats]:
    """Pairs of penalizer and l1_ratio."""
    training = study.training
    if training.penalizer is not None:
        default = 0.5 if study.scan_channels else 0
        return np.array([training.penalizer]), np.array([default if training.l1_ratio is None else training.l1_ratio])
    tried = (training.l1_ratio,) if training.l1_ratio is not None else (0, 0.9) if study.scan_channels else (0,)
    ratios = np.array(tried, np.float64)[:, None]
    penalizers = 1 / (ratios * np.sqrt(events) / _THRESHOLDS + (1 - ratios) ** 4 * events / _PRECISIONS)
    return penalizers.ravel(), np.broadcast_to(ratios, penalizers.shape).ravel()


def _minimise(
    job: Job,
    effort: _Effort,
    likelihood: PooledLikelihood,
    scaling: Scaling,
    prior: Prior,
    penalty: ElasticNet,
    start: Floats,
) -> tuple[Floats, bool]:
    """The coefficients (selections, members, coefficients), and whether the pooled fit reached its tolerance."""
    stage, training = job.stage(effort.stage), job.study.training
    if training.strategy == "exact":

        def step(state: QuasiNewton) -> QuasiNewton:
            scorer = LinearScorer(scaling=scaling, weights=prior.weights(state.trial))
            loss, gradient = likelihood.loss_and_gradient(scorer)
            job.watch(stage, state.steps + 1, effort.steps, float(loss.min()))
            return state.step(loss, prior.by_coefficient(gradient), penalty)

        last = job.checkpoint.iterate(
            stage,
            QuasiNewton.start(start),
            step,
            lambda state: state.steps >= effort.steps or state.converged(penalty, effort.tolerance),
        )
        return last.weights, last.steps < effort.steps

    events = np.array([max(sets.event_terms, 1) for sets in likelihood.risk_sets])[:, None, None]

    def local_round(state: Adam) -> Adam:
        update = LocalLinearUpdate(
            scaling=scaling,
            prior=prior,
            coefficients=state.weights,
            penalty=penalty,
            edges=job.edges,
            selections=likelihood.selections,
        )
        job.watch(stage, state.steps + 1, effort.rounds)
        return aggregate(training, state, job.ask(update) / events, _FEDADAM_RATE * (1 - state.steps / effort.rounds))

    return job.checkpoint.iterate(
        stage, Adam.start(start), local_round, lambda s: s.steps >= effort.rounds
    ).weights, True
