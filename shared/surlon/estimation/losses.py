"""The losses that `descend` follows: each puts its own questions to the sites."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.estimation.descent import Descent, Loss, Step
from surlon.features.scaling import Scaling
from surlon.models.optimisers import ElasticNet, StepRule
from surlon.models.prior import Prior
from surlon.questions.gradients import LinearGradient, LocalSteps, NetworkGradient, starting_state
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.local_training import LocalLinearUpdate

AnyGradient = TypeVar("AnyGradient", LinearGradient, NetworkGradient)

_FEDADAM_LINEAR_RATE, _FEDADAM_CLIPPED_RATE = 0.03, 0.3 * 1.5**0.5


@dataclass(frozen=True, eq=False)
class LocalLinearLoss(Loss):
    """A linear score, each site on its own risk sets. Pooled, `QuasiNewton` does far better."""

    likelihood: PooledLikelihood
    scalings: tuple[Scaling, ...]
    prior: Prior
    penalty: ElasticNet
    rounds: int

    def step(self, state: Descent) -> Step:
        optimiser, number = state.optimiser, state.steps
        question = LocalLinearUpdate(
            scalings=self.scalings,
            prior=self.prior,
            coefficients=optimiser.weights,
            penalty=self.penalty,
            edges=self.job.training_edges,
            selections=self.likelihood.selections,
        )
        events = np.array([max(sets.event_terms, 1) for sets in self.likelihood.risk_sets])[:, None, None]
        rate = _FEDADAM_LINEAR_RATE * (1 - number / self.rounds)
        return Step(self.aggregate(optimiser, self.job.ask(question) / events, rate))


@dataclass(frozen=True, eq=False)
class PatientwiseLoss(Loss, Generic[AnyGradient]):
    """A separable objective, released as the plan says. A shift of the baseline's pieces follows the weights."""

    first: AnyGradient
    rule: StepRule
    unit: float = 1
    """The usual size of a linear score's coefficients, which sets FedAdam's step."""

    @cached_property
    def start(self) -> Floats:
        return starting_state(self.first).weights

    @cached_property
    def _rule(self) -> StepRule:
        """The shift is not penalised."""
        return self.rule.padded(self.first.log_hazard.shape[1])

    def at(self, weights: NDArray[np.floating]) -> AnyGradient:
        return self.first.moved(weights - self.start)

    def step(self, state: Descent) -> Step:
        optimiser, number = state.optimiser, state.steps
        job, rule, in_answer = self.job, self._rule, self.first.release(self.job.study).steps_in_answer
        gradient = self.at(optimiser.weights).replace(step=number)
        if isinstance(gradient, NetworkGradient):
            gradient = gradient.replace(dropout_seed=job.study.seed + number * in_answer)
        if self.pooled:
            return Step(rule.step(optimiser, job.ask(gradient)))
        # No site's size is known, so each divides by the same share and the changes count alike.
        local = rule.replace(normaliser=rule.normaliser / job.sites)
        change = job.ask(LocalSteps(selection=job.training, step=number, gradient=gradient, rule=local)) / job.sites
        rate = rule.rate * in_answer if rule.adaptive else _FEDADAM_CLIPPED_RATE * self.unit
        # Momentum would swing a linear score past its optimum for more rounds than the plan has.
        return Step(self.aggregate(optimiser, change, rate, momentum=rule.adaptive))
