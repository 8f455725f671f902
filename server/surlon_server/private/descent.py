"""Noisy gradient descent under every strategy, for the plan's number of steps."""

from typing import TypeVar

import numpy as np

from surlon.core.bundle import Array, Bundle
from surlon.models.optimisers import Adam
from surlon.questions.private_training import (
    Descent,
    PrivateLinearGradient,
    PrivateLocalUpdate,
    PrivateNetworkGradient,
    starting_state,
)
from surlon_server.private.job import PrivateJob
from surlon_server.training.aggregation import aggregate

AnyGradient = TypeVar("AnyGradient", PrivateLinearGradient, PrivateNetworkGradient)
_FEDADAM_RATE = 0.3


class Progress(Bundle):
    optimiser: Adam
    mean: Array
    """Of the weights since the burn-in, which averages much of the noise away."""
    answers: int = 0


def descend(job: PrivateJob, first: AnyGradient, descent: Descent, burn_in: float) -> AnyGradient:
    """`first`, moved to the mean of the weights after the first `burn_in` of the steps."""
    release, training, start = job.release(first.stage), job.study.training, starting_state(first)
    skipped = int(burn_in * release.answers)

    def step(state: Progress) -> Progress:
        job.begin(first.stage, state.answers)
        gradient = first.moved(state.optimiser.weights - start.weights).replace(step=state.answers)
        if isinstance(gradient, PrivateNetworkGradient):
            gradient = gradient.replace(dropout_seed=job.study.seed + state.answers * release.steps_in_answer)
        if training.strategy == "exact":
            optimiser = descent.step(state.optimiser, job.ask(gradient))
        else:
            # No site's size is known, so each divides by the same share and the changes count alike.
            local = descent.replace(normaliser=descent.normaliser / job.sites)
            update = PrivateLocalUpdate(selection=job.selection, step=state.answers, gradient=gradient, descent=local)
            rate = descent.rate * release.steps_in_answer if descent.adaptive else _FEDADAM_RATE * descent.rate**0.5
            # Momentum would swing a linear score past its optimum for more rounds than the plan has.
            change = job.ask(update) / job.sites
            optimiser = aggregate(training, state.optimiser, change, rate, momentum=descent.adaptive)
        mean = state.mean + (optimiser.weights - state.mean) / max(state.answers + 1 - skipped, 1)
        return Progress(optimiser=optimiser, mean=mean, answers=state.answers + 1)

    begun = Progress(optimiser=start, mean=np.zeros_like(start.weights))
    done = job.checkpoint.iterate(release.name, begun, step, lambda state: state.answers >= release.answers)
    return first.moved(done.mean - start.weights)
