"""The linear score under its chosen penalty. Only here are risk sets summed, at as few weights as will do."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from surlon.core.arrays import Floats
from surlon.estimation.descent import descend
from surlon.estimation.job import Job
from surlon.estimation.losses import LocalLinearLoss
from surlon.estimation.penalty import Choice
from surlon.estimation.quasi_newton import minimise
from surlon.features.scaling import Scaling
from surlon.models.optimisers import ElasticNet
from surlon.models.prior import Prior
from surlon.questions.cox import NUMBERS_FOR_A_SUM, most_steps
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.local_training import LINEAR_ROUNDS
from surlon.questions.out_of_fold import FOLD_STEPS, FoldLoss
from surlon.questions.scorers import LinearScorer
from surlon.questions.stratified import StratifiedLoss
from surlon.survival.baseline import Baseline
from surlon.survival.cox import risk_sets

_STAGE = "fitting the linear score"
_POOLED_TOLERANCE, _WIDE_TOLERANCE = 1e-8, 1e-4
_FEWEST_CELLS, _FEWEST_STEPS = 15, 6
_SHARE_OF_AN_ERROR = 0.02
"""Merged cells move a coefficient by more than this share of its standard error."""
_SHARE_OF_AN_ERROR_IN_A_FOLD = 0.1
_TOLERANCES_FOR_A_NOTE = 10
"""A table of few columns may be allowed too few steps to meet the tolerance, and yet end near enough."""


@dataclass(frozen=True, eq=False)
class _Coordinates:
    """Those of a fit. Where the curvature at zero is known it is 1 in them, so the first steps are Newton's."""

    choice: Choice
    rows: slice
    """The choice's selections that are fitted."""

    @cached_property
    def prior(self) -> Prior:
        return self.choice.prior.only(self.rows)

    @cached_property
    def penalty(self) -> ElasticNet:
        """What is not already in `penalised`."""
        return ElasticNet.of(np.array([self.choice.penalizer * (self._basis is None)]), self.choice.l1_ratio)

    @cached_property
    def _basis(self) -> Floats | None:
        if self.choice.curvature is None:
            return None
        sizes, axes = np.linalg.eigh(self.choice.curvature)
        return (axes * (sizes > 1e-10 * sizes[-1]) / np.sqrt(np.abs(sizes) + self.choice.penalizer + 1e-300)).T

    def weights(self, point: Floats) -> Floats:
        return self.prior.weights(point if self._basis is None else point @ self._basis)

    def penalised(self, point: Floats, loss: Floats, by_weight: Floats) -> tuple[Floats, Floats]:
        """A loss and its gradient in the weights, as the objective in these coordinates."""
        gradient = self.prior.by_coefficient(by_weight)
        if self._basis is None:
            return loss, gradient
        coefficients, ridge = point @ self._basis, self.choice.penalizer
        return loss + ridge / 2 * (coefficients**2).sum(-1), (gradient + ridge * coefficients) @ self._basis.T


def fit_linear(job: Job, likelihood: PooledLikelihood, scaling: Scaling, choice: Choice) -> tuple[Floats, str]:
    """The weights, and when the fit gave up, if it did."""
    study, own, start = job.study, _Coordinates(choice, slice(1)), choice.start[:1]
    if study.training.strategy != "exact":
        penalty = ElasticNet.of(np.array([choice.penalizer]), choice.l1_ratio)
        local = LocalLinearLoss(job, likelihood, (scaling,), own.prior, penalty, LINEAR_ROUNDS)
        return choice.stretch * own.prior.weights(descend(local, _STAGE, 0 * start, LINEAR_ROUNDS).weights)[0, 0], ""

    tolerance = _WIDE_TOLERANCE if choice.curvature is None else _SHARE_OF_AN_ERROR / likelihood.terms[0] ** 0.5
    if study.privacy.min_cell == 1 and study.kind.network is None:
        tolerance = _POOLED_TOLERANCE
    stratified, steps = study.model.baseline == "site", most_steps(study)
    if not stratified:
        likelihood, steps = _within_the_count(job, likelihood, int(np.count_nonzero(scaling.feature_gain)))
    edges = job.training_edges

    def loss_and_gradient(point: Floats) -> tuple[Floats, Floats]:
        scorer = LinearScorer(scalings=(scaling,), weights=own.weights(point))
        if not stratified:
            return own.penalised(point, *likelihood.loss_and_gradient(scorer))
        sums = job.ask(StratifiedLoss(scorer=scorer, selection=job.training, edges=edges)) / likelihood.terms
        return own.penalised(point, sums[None, :1], sums[None, None, 1:])

    last = minimise(job, _STAGE, loss_and_gradient, own.penalty, start, steps, tolerance)
    gave_up = "when no step could lower its loss any more" if last.stalled[0, 0] else f"after {last.steps} steps"
    near = last.converged(own.penalty, _TOLERANCES_FOR_A_NOTE * tolerance)[0, 0]
    return choice.stretch * own.weights(last.weights)[0, 0], "" if near else gave_up


def fit_without_folds(
    job: Job, folds: PooledLikelihood, scalings: tuple[Scaling, ...], choice: Choice, baseline: Baseline
) -> LinearScorer:
    """The linear score without each inner fold. The full likelihood on everyone's baseline needs no risk sets."""
    count = len(folds.selections)
    own = _Coordinates(choice, slice(1, 1 + count) if len(choice.start) > 1 else slice(1))

    def loss_and_gradient(point: Floats) -> tuple[Floats, Floats]:
        """The baseline's level is the last coordinate."""
        scorer = LinearScorer(scalings=scalings, weights=own.weights(point[..., :-1]))
        question = FoldLoss(scorer=scorer, levels=point[:, 0, -1], baseline=baseline, selections=folds.selections)
        sums = (job.ask(question) / folds.terms[:, None])[:, None]
        loss, gradient = own.penalised(point[..., :-1], sums[..., 0], sums[..., 2:])
        return loss, np.concatenate([gradient, sums[..., 1:2]], axis=-1)

    size = choice.start.shape[-1]
    start = np.pad(np.broadcast_to(choice.start[own.rows], (count, 1, size)), ((0, 0), (0, 0), (0, 1)))
    penalty = ElasticNet(l1=np.full(size, own.penalty.l1), l2=np.full(size, own.penalty.l2)).padded(1)
    tolerance = _SHARE_OF_AN_ERROR_IN_A_FOLD / folds.terms.mean() ** 0.5
    last = minimise(
        job, "linear score without each inner fold", loss_and_gradient, penalty, start, FOLD_STEPS, tolerance
    )
    return LinearScorer(scalings=scalings, weights=choice.stretch * own.weights(last.weights[..., :-1]))


def _within_the_count(job: Job, likelihood: PooledLikelihood, features: int) -> tuple[PooledLikelihood, int]:
    """The cells and the most steps. A cohort that can spare the detail pays for more steps with larger cells."""
    study, steps, features = job.study, most_steps(job.study), max(features, 1)
    if study.privacy.min_cell == 1:
        return likelihood, steps
    patients = likelihood.risk_sets[0].exits.sum(axis=1).max()
    wanted = int(min(np.ceil(NUMBERS_FOR_A_SUM * steps / features), patients // _FEWEST_CELLS))
    sets = [
        risk_sets(
            job.training_edges, own.counts, study.prediction.starts, study.privacy.min_cell, wanted, own.cell_edges
        )
        for own in likelihood.risk_sets
    ]
    steps = int(np.clip(sets[0].cell_size * features // NUMBERS_FOR_A_SUM, _FEWEST_STEPS, steps))
    return PooledLikelihood(job.ask, likelihood.selections, sets), steps
