"""OWL-QN (Andrew and Gao, 2007): L-BFGS for a smooth loss with an L1 penalty, on many problems at once.

Each problem runs its own line search, one trial point to a step, so none waits for another.
"""

from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.estimation.job import Job
from surlon.models.optimisers import ElasticNet

_MEMORY = 6
_SUFFICIENT_DECREASE = 1e-4
_ROUNDING = 1e-13
_SHORTEST_STEP = 1e-6


class QuasiNewton(Bundle):
    """The last axis holds one problem's weights; the axes before it count the problems."""

    weights: Array
    """The best point so far."""
    objective: Array
    gradient: Array
    """Of the loss and the L2 penalty."""
    trial: Array
    """Where the loss is wanted next."""
    step_length: Array
    moves: Array
    """(memory, …) the latest first."""
    gradient_changes: Array
    steps: int = 0

    @classmethod
    def start(cls, weights: Floats) -> Self:
        history = np.zeros((_MEMORY, *weights.shape))
        return cls(
            weights=weights,
            objective=np.full(weights.shape[:-1], np.inf),
            gradient=np.zeros_like(weights),
            trial=weights,
            step_length=np.ones(weights.shape[:-1]),
            moves=history,
            gradient_changes=history,
        )

    def converged(self, penalty: ElasticNet, tolerance: float) -> NDArray[np.bool_]:
        """For each problem, whether the slope is below `tolerance` in every weight."""
        slope = np.abs(_steepest(self.weights, self.gradient, penalty)).max(axis=-1)
        return np.isfinite(self.objective) & (slope < tolerance)

    @property
    def stalled(self) -> NDArray[np.bool_]:
        """For each problem, whether its line search has collapsed. It may be far from the minimum."""
        return self.step_length < _SHORTEST_STEP

    def step(self, loss: Floats, gradient: Floats, penalty: ElasticNet) -> Self:
        """Take in the loss and its gradient at `trial`, and choose the next trial."""
        objective, gradient = loss + penalty.value(self.trial), gradient + penalty.l2 * self.trial
        move, change = self.trial - self.weights, gradient - self.gradient
        promised = np.vecdot(_steepest(self.weights, self.gradient, penalty), move)
        accepted = objective <= self.objective + _SUFFICIENT_DECREASE * promised + _ROUNDING
        informative = (accepted & (np.vecdot(move, change) > 0))[..., None]

        def remembered(history: Floats, latest: Floats) -> Floats:
            return np.where(informative, np.concatenate([latest[None], history[:-1]]), history)

        moved = self.replace(
            weights=np.where(accepted[..., None], self.trial, self.weights),
            objective=np.where(accepted, objective, self.objective),
            gradient=np.where(accepted[..., None], gradient, self.gradient),
            step_length=np.where(accepted, 1, self.step_length * 0.3),
            moves=remembered(self.moves, move),
            gradient_changes=remembered(self.gradient_changes, change),
            steps=self.steps + 1,
        )
        return moved.replace(trial=moved._next_trial(penalty))

    def _next_trial(self, penalty: ElasticNet) -> Floats:
        slope = _steepest(self.weights, self.gradient, penalty)
        free = (self.weights != 0) | (slope != 0)
        direction = -self._inverse_hessian_times(slope, free, penalty)
        trial = self.weights + self.step_length[..., None] * direction
        # Under an L1 penalty a weight stops at zero instead of crossing it.
        orthant = np.sign(np.where(self.weights != 0, self.weights, -slope))
        return np.where((penalty.l1 > 0) & (trial * orthant <= 0), 0, trial)

    def _inverse_hessian_times(self, vector: Floats, free: NDArray[np.bool_], penalty: ElasticNet) -> Floats:
        """The two-loop recursion, within the weights that the L1 penalty does not hold at zero."""
        moves, changes = self.moves, self.gradient_changes * free
        curvature = _dot(moves, changes)
        inverse = np.divide(1, curvature, out=np.zeros_like(curvature), where=curvature > 1e-300)
        shares = []
        for move, change, rho in zip(moves, changes, inverse, strict=True):
            shares.append(rho * _dot(move, vector))
            vector = vector - shares[-1] * change
        cautious = 1 / (1 + penalty.l2 + np.linalg.norm(vector, axis=-1, keepdims=True))
        scale = np.divide(curvature[0], _dot(changes[0], changes[0]), out=cautious, where=inverse[0] > 0)
        vector = vector * scale
        for move, change, rho, share in reversed(list(zip(moves, changes, inverse, shares, strict=True))):
            vector += (share - rho * _dot(change, vector)) * move
        return vector * free


def _steepest(weights: Floats, gradient: Floats, penalty: ElasticNet) -> Floats:
    """The subgradient of least norm."""
    at_zero = gradient - np.clip(gradient, -penalty.l1, penalty.l1)
    return np.where(weights == 0, at_zero, gradient + penalty.l1 * np.sign(weights))


def _dot(left: Floats, right: Floats) -> Floats:
    return np.vecdot(left, right)[..., None]


def minimise(
    job: Job,
    what: str,
    loss_and_gradient: Callable[[Floats], tuple[Floats, Floats]],
    penalty: ElasticNet,
    start: Floats,
    steps: int,
    tolerance: float,
) -> QuasiNewton:
    """Each step is a checkpoint. It ends when every problem has converged or stalled, or after `steps`."""

    def step(state: QuasiNewton) -> QuasiNewton:
        loss, gradient = loss_and_gradient(state.trial)
        job.begin(what, state.steps + 1, steps, float(loss.min()))
        return state.step(loss, gradient, penalty)

    def done(state: QuasiNewton) -> bool:
        return state.steps >= steps or bool((state.converged(penalty, tolerance) | state.stalled).all())

    return job.checkpoint.iterate(job.stage(what), QuasiNewton.start(start), step, done)
