"""An exact study's networks: one without each inner fold, trained in the same trips and stopped by that fold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.roles import Selection
from surlon.estimation.descent import Descent, DivergedError, Loss, Step, descend
from surlon.models.objectives.full_likelihood import objective_on
from surlon.models.optimisers import Adam, StepRule
from surlon.models.predictor import Predictor, build_network
from surlon.models.regularisation import network_rule
from surlon.questions.local_training import LocalNetworkUpdate
from surlon.questions.separable_loss import Members, SeparableLoss
from surlon.survival.baseline import Baseline

STAGE = "network"
_STEPS_BETWEEN_CHECKS = 5


@dataclass(frozen=True, eq=False)
class EnsembleLoss(Loss):
    """The members' losses on a fitted baseline, over one hashed batch a step. No risk set is summed.

    A member's row holds its weights, and then the shifts of its baseline.
    """

    predictor: Predictor
    """An untrained network, without a linear score."""
    baseline: Baseline
    training: tuple[Selection, ...]
    validation: tuple[Selection, ...]
    """Empty if there are too few events to hold any back."""
    batches: int
    event_terms: Floats
    """(members,)"""
    events: float
    """Those that a member trains on, each counted once."""

    @cached_property
    def _size(self) -> int:
        assert self.predictor.network is not None
        return len(self.predictor.network)

    @cached_property
    def _rule(self) -> StepRule:
        rule = network_rule(self.job.study, build_network(self.job.study), self.events)
        return rule.padded(self.start.shape[1] - self._size)

    @cached_property
    def start(self) -> NDArray[np.float32]:
        """Each member has first weights of its own, and the first one's frozen parts."""
        study, smoothness = self.job.study, self.predictor.smoothness
        weights = [build_network(study, smoothness, member).vector() for member in range(len(self.training))]
        return np.pad(weights, ((0, 0), (0, objective_on(study, self.baseline).shifts)))

    def members(self, rows: NDArray[np.floating], selections: tuple[Selection, ...]) -> Members:
        return Members(weights=rows[:, : self._size], shifts=rows[:, self._size :], selections=selections)

    def step(self, state: Descent) -> Step:
        job, number, optimiser, settings = self.job, state.steps, state.optimiser, self.job.study.training
        batch = tuple(each.replace(batch=number % self.batches, batches=self.batches) for each in self.training)
        checks = self.validation and (not number % _STEPS_BETWEEN_CHECKS or number >= settings.max_steps)
        question = SeparableLoss(
            predictor=self.predictor,
            baseline=self.baseline,
            training=self.members(optimiser.weights, batch) if self.pooled else None,
            validation=self.members(state.weights, self.validation) if checks else None,
            dropout_seed=job.study.seed + number,
        )
        validation = None
        if self.pooled or checks:
            training, checked, gradient = question.split(job.ask(question))
            validation = checked.mean_loss if checks else None
        if not self.pooled:
            return self._locally(optimiser, number)._replace(validation_loss=validation)
        moved = self._rule.step(optimiser, gradient)
        return Step(moved if training.events.any() else optimiser, training.mean_loss, validation)

    def _locally(self, optimiser: Adam, number: int) -> Step:
        job, rate = self.job, self.job.study.training.learning_rate
        question = LocalNetworkUpdate(
            predictor=self.predictor,
            baseline=self.baseline,
            members=self.members(optimiser.weights, self.training),
            events=self.events,
            edges=job.training_edges,
            dropout_seed=job.study.seed + number,
        )
        update = job.ask(question) / self.event_terms[:, None]
        change = np.pad(update[:, :-1], ((0, 0), (0, optimiser.weights.shape[1] - self._size)))
        return Step(self.aggregate(optimiser, change, rate), update[:, -1].mean())


def train_ensemble(loss: EnsembleLoss, steps: int) -> tuple[Descent, str | None]:
    """The descent, and why it could not go on, if it could not."""
    job, jump = loss.job, None
    if (earlier := job.checkpoint.inherited(job.stage(STAGE), Descent)) is not None:
        jump = _with_inherited(loss, np.atleast_2d(earlier.validated_weights))
    try:
        patience = max(job.study.training.patience, _STEPS_BETWEEN_CHECKS) if loss.validation else None
        return descend(loss, STAGE, loss.start, steps, patience=patience, jump=jump), None
    except DivergedError as error:
        return error.state, str(error)


def _with_inherited(loss: EnsembleLoss, rows: NDArray[np.floating]) -> NDArray[np.floating] | None:
    """The first members take an earlier run's weights, if its network was the same."""
    start = loss.start.copy()
    if rows.shape[1] not in (start.shape[1], loss.members(start, loss.training).weights.shape[1]):
        return None
    start[: len(rows), : rows.shape[1]] = rows[: len(start)]
    return start
