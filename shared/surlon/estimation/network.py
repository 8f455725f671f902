"""The network: each candidate setting trains until validation stops it, and the best is refitted on everyone."""

from dataclasses import dataclass
from itertools import product
from math import ceil

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.bundle import Array, Bundle
from surlon.estimation.job import Job
from surlon.models.kinds import kind_of
from surlon.models.optimisers import Adam, ElasticNet
from surlon.models.predictor import Predictor, build_network
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.local_training import LocalNetworkUpdate
from surlon.questions.scorers import ModelScorer
from surlon.study.schema import Study
from surlon.survival.objective import objective
from surlon_server.federation import NonFiniteError
from surlon_server.training.aggregation import aggregate

_PENALIZERS = (0.01, 0.1, 0.5)
_L1_RATIO = 0.5
_STEPS_WITHOUT_VALIDATION = 10
_MOST_STEPS_BETWEEN_CHECKS = 5
_REFIT_RATE = 0.3
# What the network must add to the validation log likelihood of the linear score. Less is usually the luck of the step.
_EVIDENCE = 2.0
# A mixture can be lucky in its level and shapes too, and the fewer the events, the more a lucky step costs. With this
# many validation events it must show twice the evidence.
_FEW_EVENTS = 40


@dataclass(frozen=True)
class _Candidate:
    smoothness: float
    penalizer: float
    smooths: bool
    """Whether the network projects patches, without which smoothness means nothing."""

    def __str__(self) -> str:
        return f"smoothness {self.smoothness:g}, " * self.smooths + f"penalizer {self.penalizer:g}"


class Descent(Bundle):
    optimiser: Adam
    last_good: Array
    """The latest weights whose loss was finite."""
    best: Array
    """The weights at `best_step`."""
    training_loss: tuple[float, ...] = ()
    validation_loss: dict[int, float] = Field(default_factory=dict)
    """By the number of steps taken before it."""

    @property
    def best_step(self) -> int:
        return min(self.validation_loss, key=self.validation_loss.__getitem__, default=0)


@dataclass(frozen=True)
class NetworkFit:
    predictor: Predictor
    curves: dict[str, Descent]
    chosen: dict[str, str]
    stopped: str | None
    """Why training could not go on, if it could not."""
    validated: Predictor | None = None
    """The chosen network before its refit: it has not trained on the first inner fold."""


def fit_network(
    job: Job, linear: Predictor, for_validation: NDArray[np.float64], patients: int, can_validate: bool
) -> NetworkFit:
    """`linear` holds the scaling and the linear score; `for_validation` is that score without the first inner fold."""
    candidates, curves = _candidates(job.study), {}
    best, steps = candidates[len(candidates) // 2], min(_STEPS_WITHOUT_VALIDATION, job.study.training.max_steps)
    validated = None
    if can_validate:
        for candidate in candidates:
            trainer = _Trainer(job, candidate, linear.replace(linear=for_validation), patients, validate=True)
            curves[str(candidate)] = trainer.run(f"network, {candidate}", job.study.training.max_steps)
            if trainer.stopped:
                return NetworkFit(trainer.with_weights(curves[str(candidate)].last_good), curves, {}, trainer.stopped)
        best = min(candidates, key=lambda candidate: min(curves[str(candidate)].validation_loss.values()))
        steps, losses = curves[str(best)].best_step, curves[str(best)].validation_loss
        evidence = (losses[0] - losses[steps]) * trainer.validation_events
        if kind_of(job.study).mixture:
            evidence /= 1 + _FEW_EVENTS / trainer.validation_events
        # Each candidate is one more chance of a lucky step.
        if len(linear.linear) and evidence < _EVIDENCE * len(candidates):
            best, steps = candidates[0], 0
        weights = curves[str(best)].best if steps else build_network(job.study, best.smoothness).vector()
        validated = linear.replace(linear=for_validation, network=weights, smoothness=best.smoothness)
    elif len(linear.linear):
        steps = 0

    trainer = _Trainer(job, best, linear, patients, validate=False)
    if validated is not None and validated.network is not None:
        # Going on from the validated weights keeps what was found there; a fresh start often takes another path.
        trainer.first_weights, trainer.rate = validated.network, trainer.rate * _REFIT_RATE
    refit = trainer.run("network, refit", steps if validated is None else ceil(steps / 2), inherit=validated is None)
    chosen = {"network penalizer": f"{best.penalizer:g}", "network steps": str(steps)}
    if best.smooths:
        chosen["smoothness"] = f"{best.smoothness:g}"
    weights = refit.last_good if trainer.stopped else refit.optimiser.weights
    return NetworkFit(
        trainer.with_weights(weights), curves | ({"refit": refit} if steps else {}), chosen, trainer.stopped, validated
    )


def _candidates(study: Study) -> list[_Candidate]:
    model, training = study.model, study.training
    smoothness = kind_of(study).smoothness if study.scan_channels else (0,)
    given = training.network_penalizer if model.linear_path else training.penalizer
    return [
        _Candidate(*setting, smooths=any(smoothness))
        for setting in product(
            smoothness if model.smoothness is None else [model.smoothness], _PENALIZERS if given is None else [given]
        )
    ]


class _Trainer:
    def __init__(self, job: Job, candidate: _Candidate, linear: Predictor, patients: int, *, validate: bool) -> None:
        self.job, self.candidate, self.linear = job, candidate, linear
        self.settings = settings = job.study.training
        self.l1_ratio = _L1_RATIO if settings.l1_ratio is None else settings.l1_ratio
        network = build_network(job.study, candidate.smoothness)
        self.first_weights = network.vector()
        self.penalty = ElasticNet.of(candidate.penalizer * network.penalised(), self.l1_ratio)
        self.rate = settings.learning_rate
        self.stopped: str | None = None
        self.inherited: NDArray[np.float32] | None = None

        # The same number of batches with and without validation, so that a number of steps means the same in both.
        self.exact = settings.strategy == "exact"
        self.batches = ceil(patients / settings.batch_size) if self.exact else 1
        training = job.training.replace(inner=0 if validate else None)
        selections = [training.replace(batch=batch, batches=self.batches) for batch in range(self.batches)]
        if validate:
            selections.append(training.replace(validation=True, batches=ceil(patients / (10 * settings.batch_size))))
        self.validate = validate
        self.baseline = job.baseline(linear, training) if kind_of(job.study).mixture else None
        likelihood = job.likelihood("the network's batches" + " and validation" * validate, selections)
        self.likelihood = objective(likelihood, self.baseline)

    @property
    def validation_events(self) -> float:
        return self.likelihood.risk_sets[-1].distinct_events

    def with_weights(self, weights: NDArray[np.float32]) -> Predictor:
        return self.linear.replace(network=weights, smoothness=self.candidate.smoothness)

    def run(self, what: str, steps: int, *, inherit: bool = True) -> Descent:
        stage, checkpoint, weights = self.job.stage(what), self.job.checkpoint, self.first_weights
        earlier = checkpoint.inherited(stage, Descent) if inherit else None
        if earlier is not None and earlier.last_good.shape == weights.shape:
            self.inherited = earlier.best if earlier.best_step else earlier.last_good
        latest = Descent(optimiser=Adam.start(weights), last_good=weights, best=weights)

        def done(state: Descent) -> bool:
            nonlocal latest
            latest, taken = state, len(state.training_loss)
            if taken:
                self.job.watch(stage, taken, steps, state.training_loss[-1])
            return taken >= steps + self.validate or (
                self.validate and taken > state.best_step + self.settings.patience
            )

        try:
            checkpoint.iterate(stage, latest, self._step, done)
        except NonFiniteError:
            self.stopped = f"The loss was not finite at step {len(latest.training_loss) + 1} of '{stage}'."
        return latest

    def _step(self, state: Descent) -> Descent:
        taken, optimiser = len(state.training_loss), state.optimiser
        scorer = ModelScorer(predictor=self.with_weights(optimiser.weights), dropout_seed=self.job.study.seed + taken)
        check = self.validate and taken % min(self.batches, _MOST_STEPS_BETWEEN_CHECKS) == 0
        if self.exact:
            asked = self.likelihood.only(taken % self.batches, *[-1] * check)
            losses, gradient = asked.loss_and_gradient(scorer)
            loss, validation = losses[0, 0], losses[-1, 0]
            if asked.risk_sets[0].event_terms:
                optimiser = optimiser.step(gradient[0, 0], self.rate, self.penalty)
        else:
            validation = self.likelihood.only(-1).loss(scorer)[0, 0] if check else np.nan
            update = self._local_update(scorer, self.likelihood)
            loss, optimiser = update[-1], aggregate(self.settings, optimiser, update[:-1], self.rate)
        if not taken and self.inherited is not None:
            # Only now, so that validation measures what they add to an untrained network, and not to themselves.
            optimiser = Adam.start(self.inherited)
        if not np.isfinite(optimiser.weights).all():
            raise NonFiniteError("the weights are not finite")
        improved = check and validation < min(state.validation_loss.values(), default=np.inf)
        return Descent(
            optimiser=optimiser,
            last_good=state.optimiser.weights,
            best=state.optimiser.weights if improved else state.best,
            training_loss=(*state.training_loss, loss),
            validation_loss=state.validation_loss | ({taken: validation} if check else {}),
        )

    def _local_update(self, scorer: ModelScorer, likelihood: PooledLikelihood) -> NDArray[np.float64]:
        question = LocalNetworkUpdate(
            scorer=scorer,
            penalizer=self.candidate.penalizer,
            l1_ratio=self.l1_ratio,
            rate=self.rate,
            edges=self.job.edges,
            selection=likelihood.selections[0],
            baseline=self.baseline,
        )
        return self.job.ask(question) / max(likelihood.risk_sets[0].event_terms, 1)
