"""The losses that `descend` follows: each puts its own questions to the sites."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.estimation.descent import Floats, Loss, Step
from surlon.features.scaling import Scaling
from surlon.models.objectives.base import objective_of
from surlon.models.objectives.full_likelihood import objective_on
from surlon.models.optimisers import Adam, ElasticNet, StepRule
from surlon.models.predictor import Predictor, build_network
from surlon.models.prior import Prior
from surlon.questions.gradients import LinearGradient, LocalSteps, NetworkGradient, starting_state
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.local_training import LocalLinearUpdate, LocalNetworkUpdate
from surlon.questions.scorers import ModelScorer
from surlon.questions.separable_loss import SeparableLoss
from surlon.survival.baseline import Baseline

AnyGradient = TypeVar("AnyGradient", LinearGradient, NetworkGradient)

_MOST_STEPS_BETWEEN_CHECKS = 5
_FEDADAM_LINEAR_RATE, _FEDADAM_CLIPPED_RATE = 0.03, 0.3 * 1.5**0.5


class NetworkSetting(NamedTuple):
    """An untrained network on its linear score, and how it is to train."""

    predictor: Predictor
    penalizer: float
    rate: float


@dataclass(frozen=True, eq=False)
class NetworkLoss(Loss):
    setting: NetworkSetting

    @abstractmethod
    def predictor(self, weights: NDArray[np.floating]) -> Predictor: ...

    @property
    def start(self) -> NDArray[np.floating]:
        assert self.setting.predictor.network is not None
        return self.setting.predictor.network

    @cached_property
    def penalty(self) -> ElasticNet:
        study = self.job.study
        strength = self.setting.penalizer * build_network(study).penalised()
        return ElasticNet.of(strength, study.l1_ratios("network")[0])


@dataclass(frozen=True, eq=False)
class SummedNetworkLoss(NetworkLoss):
    """A network's exact loss on a fitted baseline, over one hashed batch a step. No risk set is summed."""

    baseline: Baseline
    training: Selection
    batches: int
    event_terms: float
    validation: Selection | None

    @cached_property
    def _shifts(self) -> int:
        return objective_on(self.job.study, self.baseline).shifts

    @property
    def start(self) -> NDArray[np.floating]:
        """When sites follow the pooled gradient, the baseline's shifts follow the weights."""
        return np.pad(super().start, (0, self._shifts * self.pooled))

    def predictor(self, weights: NDArray[np.floating]) -> Predictor:
        return self.setting.predictor.replace(network=weights[: len(super().start)])

    def step(self, optimiser: Adam, number: int) -> Step:
        job, rate, predictor = self.job, self.setting.rate, self.predictor(optimiser.weights)
        scorer = ModelScorer(predictor=predictor, dropout_seed=job.study.seed + number)
        question = SeparableLoss(
            scorer=scorer,
            baseline=self.baseline,
            shift=optimiser.weights[scorer.shape[1] :] if self.pooled else np.zeros(self._shifts),
            training=self.training.replace(batch=number % self.batches, batches=self.batches) if self.pooled else None,
            validation=None if number % min(self.batches, _MOST_STEPS_BETWEEN_CHECKS) else self.validation,
        )
        validation = None
        if question.training or question.validation:
            training, checked, gradient = question.split(job.ask(question))
            validation = checked.mean_loss if question.validation else None
        if self.pooled:
            optimiser = (
                optimiser.step(gradient, rate, self.penalty.padded(self._shifts)) if training.events else optimiser
            )
            return Step(optimiser, training.mean_loss, validation)
        local = LocalNetworkUpdate(
            scorer=scorer,
            penalizer=self.setting.penalizer,
            rate=rate,
            edges=job.edges,
            selection=self.training,
            baseline=None if objective_of(job.study).proportional else self.baseline,
        )
        update = job.ask(local) / max(self.event_terms, 1)
        return Step(self.aggregate(optimiser, update[:-1], rate), update[-1], validation)


@dataclass(frozen=True, eq=False)
class LocalLinearLoss(Loss):
    """A linear score, each site on its own risk sets. Pooled, `QuasiNewton` does far better."""

    likelihood: PooledLikelihood
    scalings: tuple[Scaling, ...]
    prior: Prior
    penalty: ElasticNet
    rounds: int

    def step(self, optimiser: Adam, number: int) -> Step:
        question = LocalLinearUpdate(
            scalings=self.scalings,
            prior=self.prior,
            coefficients=optimiser.weights,
            penalty=self.penalty,
            edges=self.job.edges,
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
        pad = 0, self.first.log_hazard.shape[1]
        return self.rule.replace(
            penalty=ElasticNet(l1=np.pad(self.rule.penalty.l1, pad), l2=np.pad(self.rule.penalty.l2, pad))
        )

    def at(self, weights: NDArray[np.floating]) -> AnyGradient:
        return self.first.moved(weights - self.start)

    def step(self, optimiser: Adam, number: int) -> Step:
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


@dataclass(frozen=True, eq=False)
class PatientwiseNetworkLoss(NetworkLoss):
    log_hazard: Floats
    events: float
    """Those expected in a step."""

    @cached_property
    def _loss(self) -> PatientwiseLoss[NetworkGradient]:
        first = NetworkGradient(
            selection=self.job.training, predictor=self.setting.predictor, log_hazard=self.log_hazard
        )
        return PatientwiseLoss(
            self.job, first, StepRule(normaliser=self.events, rate=self.setting.rate, penalty=self.penalty)
        )

    @property
    def start(self) -> Floats:
        return self._loss.start

    def predictor(self, weights: NDArray[np.floating]) -> Predictor:
        return self._loss.at(weights).predictor

    def step(self, optimiser: Adam, number: int) -> Step:
        return self._loss.step(optimiser, number)
