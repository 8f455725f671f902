"""First-order descent under every strategy and either plan, with its checkpoints, early stopping and averaging."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.core.errors import NonFiniteError
from surlon.estimation.job import Job
from surlon.models.optimisers import Adam

_ADAPTIVITY = 1e-3
_AVERAGED_STEPS = 10


class Step(NamedTuple):
    optimiser: Adam
    loss: float | None = None
    validation_loss: float | None = None
    """Both before the step, where the plan releases them. The latter is at the averaged weights."""


@dataclass(frozen=True, eq=False)
class Loss(ABC):
    """Something to descend, which the sites are asked about once or twice a step."""

    job: Job

    @abstractmethod
    def step(self, state: "Descent") -> Step: ...

    @property
    def pooled(self) -> bool:
        """Whether a step follows the pooled gradient. Otherwise sites step by themselves, and `aggregate` follows."""
        return self.job.study.training.strategy == "exact"

    def aggregate(self, state: Adam, change: Floats, rate: float, *, momentum: bool = True) -> Adam:
        """FedAvg and FedProx add the sites' mean change. FedAdam (Reddi et al., 2021) takes it for a gradient."""
        if self.job.study.training.strategy == "fedadam":
            return state.step(-change, rate, epsilon=_ADAPTIVITY, momentum=momentum)
        with np.errstate(over="ignore"):  # `descend` stops at weights that are not finite.
            return state.replace(weights=(state.weights + change).astype(state.weights.dtype), steps=state.steps + 1)


class Descent(Bundle):
    optimiser: Adam
    steps: int = 0
    last_good: Array | None = None
    """The latest weights at which a step could be taken."""
    best: Array | None = None
    """The weights at `best_step`."""
    mean: Array | None = None
    """Of the recent weights, which averages much of any noise away."""
    training_loss: tuple[float, ...] = ()
    validation_loss: dict[int, float] = Field(default_factory=dict)
    """By the number of steps taken before it."""

    @property
    def best_step(self) -> int:
        return min(self.validation_loss, key=self.validation_loss.__getitem__, default=0)

    @property
    def weights(self) -> Floats:
        """Where it ended."""
        return self.optimiser.weights if self.mean is None else self.mean

    @property
    def validated_weights(self) -> Floats:
        """The best on validation patients, or else the last good ones."""
        return next(each for each in (self.best, self.last_good, self.weights) if each is not None)


class DivergedError(NonFiniteError):
    def __init__(self, stage: str, state: Descent) -> None:
        super().__init__(f"The loss was not finite at step {state.steps + 1} of '{stage}'.")
        self.state = state


def descend(
    loss: Loss,
    what: str,
    start: NDArray[np.floating],
    steps: int,
    *,
    patience: int | None = None,
    burn_in: float = 1,
    jump: NDArray[np.floating] | None = None,
) -> Descent:
    """Take `steps` from `start`, or go on from the checkpoint. Raises `DivergedError`.

    Args:
        loss: What to descend.
        what: The stage's name.
        start: The first weights.
        steps: The most steps.
        patience: Stop after this many steps without a better validation loss, which a moving average is judged on.
        burn_in: Without `patience`, the share of the steps after which the weights are averaged.
        jump: Weights to go to after the first step, so that validation measures what they add to `start`.
    """
    job, latest, skipped = loss.job, Descent(optimiser=Adam.start(start)), int(burn_in * steps)

    def done(state: Descent) -> bool:
        nonlocal latest
        latest = state
        if state.steps:
            job.begin(what, min(state.steps, steps), steps, *state.training_loss[-1:])
        if patience is None:
            return state.steps >= steps
        # One more step gives the validation loss of the last weights. Attention may need a while to find its mark.
        return state.steps > min(steps, max(state.best_step, patience) + patience)

    def advance(state: Descent) -> Descent:
        before, (optimiser, value, validation) = state.optimiser.weights, loss.step(state)
        if jump is not None and not state.steps:
            optimiser = Adam.start(jump)
        if not np.isfinite(optimiser.weights).all():
            raise NonFiniteError("the weights are not finite")
        improved = validation is not None and validation < min(state.validation_loss.values(), default=np.inf)
        averaged = state.steps + 1 - skipped if patience is None else min(1 + state.steps / 2, _AVERAGED_STEPS)
        mean = None
        if averaged > 0:
            mean = (
                optimiser.weights if averaged == 1 else state.weights + (optimiser.weights - state.weights) / averaged
            )
        return Descent(
            optimiser=optimiser,
            steps=state.steps + 1,
            last_good=before,
            best=state.weights if improved else state.best,
            mean=mean,
            training_loss=state.training_loss + (() if value is None else (value,)),
            validation_loss=state.validation_loss | ({} if validation is None else {state.steps: validation}),
        )

    try:
        return job.checkpoint.iterate(job.stage(what), latest, advance, done)
    except NonFiniteError as error:
        raise DivergedError(job.stage(what), latest) from error
