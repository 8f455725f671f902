"""The elastic net and Adam, on plain arrays, so that their state can be checkpointed and sent."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle


class ElasticNet(Bundle):
    """l1·‖w‖₁ + l2·‖w‖²/2. Both strengths broadcast against the weights."""

    l1: Array
    l2: Array

    @classmethod
    def of(cls, penalizer: Floats, l1_ratio: Floats | float) -> Self:
        return cls(l1=penalizer * l1_ratio, l2=penalizer * (1 - l1_ratio))

    def padded(self, free: int) -> Self:
        """For `free` more weights at the end, on which it does not act."""
        return self.replace(l1=np.pad(self.l1, (0, free)), l2=np.pad(self.l2, (0, free)))

    def value(self, weights: Floats) -> Floats:
        return (self.l1 * np.abs(weights) + self.l2 * weights**2 / 2).sum(-1)

    def shrink(self, weights: Floats, step: float) -> Floats:
        """The proximal operator."""
        return np.sign(weights) * np.maximum(np.abs(weights) - step * self.l1, 0) / (1 + step * self.l2)


class Adam(Bundle):
    weights: Array
    mean: Array
    square: Array
    steps: int = 0

    @classmethod
    def start(cls, weights: NDArray[np.floating]) -> Self:
        return cls(weights=weights, mean=np.zeros(weights.shape), square=np.zeros(weights.shape))

    def step(
        self,
        gradient: Floats,
        rate: float,
        penalty: ElasticNet | None = None,
        *,
        epsilon: float = 1e-6,
        momentum: bool = True,
    ) -> Self:
        """The default `epsilon` lies well above float32's rounding of a gradient, which Adam would amplify."""
        steps = self.steps + 1
        mean, square = 0.9 * self.mean + 0.1 * gradient, 0.99 * self.square + 0.01 * gradient**2
        push = rate * mean / (1 - 0.9**steps) if momentum else rate * gradient
        move = push / (np.sqrt(square / (1 - 0.99**steps)) + epsilon)
        # The elastic net is a step of its own: inside Adam's gradient it would drive to zero, at full speed, every
        # weight that the loss does not yet need.
        weights = self.weights - move if penalty is None else penalty.shrink(self.weights - move, rate)
        with np.errstate(over="ignore"):  # The caller stops at weights that are not finite.
            weights = weights.astype(self.weights.dtype)
        return self.replace(weights=weights, mean=mean, square=square, steps=steps)


class StepRule(Bundle):
    """How a sum of gradients becomes a step."""

    normaliser: PositiveFloat = 1
    """What the sum is divided by."""
    rate: PositiveFloat
    penalty: ElasticNet
    adaptive: bool = True
    """Adam, or else plain gradient descent."""
    # Left out where there is none, so that a private question is byte for byte the one whose answer a ledger holds.
    ridge: Array | None = Field(None, exclude_if=lambda value: value is None)
    """A prior's precision for each weight. It joins the gradient, so Adam settles where the two balance."""

    def padded(self, free: int) -> Self:
        """For `free` more weights at the end, which nothing holds back."""
        ridge = None if self.ridge is None else np.pad(self.ridge, (0, free))
        return self.replace(penalty=self.penalty.padded(free), ridge=ridge)

    def step(self, state: Adam, total: Floats) -> Adam:
        gradient = total / self.normaliser + (0 if self.ridge is None else self.ridge * state.weights)
        if self.adaptive:
            return state.step(gradient, self.rate, self.penalty)
        weights = self.penalty.shrink(state.weights - self.rate * gradient, self.rate)
        return state.replace(weights=weights, steps=state.steps + 1)
