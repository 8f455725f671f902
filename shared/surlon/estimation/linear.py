"""The linear score under its chosen penalty. Only here are risk sets summed, at as few weights as will do."""

import numpy as np
from numpy.typing import NDArray

from surlon.estimation.descent import descend
from surlon.estimation.job import Job
from surlon.estimation.losses import LocalLinearLoss
from surlon.estimation.penalty import Choice
from surlon.estimation.quasi_newton import minimise
from surlon.features.scaling import Scaling
from surlon.models.optimisers import ElasticNet
from surlon.questions.cox import NUMBERS_FOR_A_SUM, most_steps
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.local_training import LINEAR_ROUNDS
from surlon.questions.scorers import LinearScorer
from surlon.survival.cox import RiskSets

Floats = NDArray[np.float64]

_STAGE = "fitting the linear score"
_POOLED_TOLERANCE, _WIDE_TOLERANCE = 1e-8, 1e-4
_FEWEST_CELLS, _FEWEST_STEPS = 15, 6
_SHARE_OF_AN_ERROR = 0.02
"""Merged cells move a coefficient by more than this share of its standard error."""
_TOLERANCES_FOR_A_NOTE = 10
"""A table of few columns may be allowed too few steps to meet the tolerance, and yet end near enough."""


def fit_linear(
    job: Job, likelihood: PooledLikelihood, scalings: tuple[Scaling, ...], choice: Choice
) -> tuple[Floats, str]:
    """The weights (selections, features), and when the fit on all training patients gave up, if it did."""
    study, selections = job.study, np.minimum(np.arange(len(likelihood.selections)), len(choice.start) - 1)
    prior, start = choice.prior.replace(scale=choice.prior.scale[selections]), choice.start[selections]
    penalty = ElasticNet.of(np.array([choice.penalizer]), choice.l1_ratio)
    if study.training.strategy != "exact":
        local = LocalLinearLoss(job, likelihood, scalings, prior, penalty, LINEAR_ROUNDS)
        return choice.stretch * prior.weights(descend(local, _STAGE, 0 * start, LINEAR_ROUNDS).weights)[:, 0], ""

    # In a basis in which the curvature at zero is 1, the first steps are Newton's, without another Hessian.
    basis, ridge, tolerance = None, 0.0, _WIDE_TOLERANCE
    if choice.curvature is not None:
        sizes, axes = np.linalg.eigh(choice.curvature)
        basis = (axes * (sizes > 1e-10 * sizes[-1]) / np.sqrt(np.abs(sizes) + choice.penalizer + 1e-300)).T
        ridge, penalty, tolerance = (
            choice.penalizer,
            ElasticNet.of(np.zeros(1), 0),
            _SHARE_OF_AN_ERROR / likelihood.terms[0] ** 0.5,
        )
    if study.privacy.min_cell == 1 and study.kind.network is None:
        tolerance = _POOLED_TOLERANCE

    likelihood, steps = _within_the_count(job, likelihood, int(np.count_nonzero(scalings[0].feature_gain)))

    def coefficients_at(point: Floats) -> Floats:
        return point if basis is None else point @ basis

    def loss_and_gradient(point: Floats) -> tuple[Floats, Floats]:
        coefficients = coefficients_at(point)
        loss, gradient = likelihood.loss_and_gradient(
            LinearScorer(scalings=scalings, weights=prior.weights(coefficients))
        )
        gradient = prior.by_coefficient(gradient) + ridge * coefficients
        return loss + ridge / 2 * (coefficients**2).sum(-1), gradient if basis is None else gradient @ basis.T

    last = minimise(job, _STAGE, loss_and_gradient, penalty, start, steps, tolerance)
    gave_up = "when no step could lower its loss any more" if last.stalled[0, 0] else f"after {last.steps} steps"
    near = last.converged(penalty, _TOLERANCES_FOR_A_NOTE * tolerance)[0, 0]
    return choice.stretch * prior.weights(coefficients_at(last.weights))[:, 0], "" if near else gave_up


def _within_the_count(job: Job, likelihood: PooledLikelihood, features: int) -> tuple[PooledLikelihood, int]:
    """The cells and the most steps. A cohort that can spare the detail pays for more steps with larger cells."""
    study, steps, features = job.study, most_steps(job.study), max(features, 1)
    if study.privacy.min_cell == 1:
        return likelihood, steps
    patients = likelihood.risk_sets[0].exits.sum(axis=1).max()
    wanted = int(min(np.ceil(NUMBERS_FOR_A_SUM * steps / features), patients // _FEWEST_CELLS))
    sets = [
        RiskSets(job.edges, own.counts, study.prediction.starts, study.privacy.min_cell, wanted)
        for own in likelihood.risk_sets
    ]
    steps = int(np.clip(sets[0].cell_size * features // NUMBERS_FOR_A_SUM, _FEWEST_STEPS, steps))
    return PooledLikelihood(job.ask, likelihood.selections, sets), steps
