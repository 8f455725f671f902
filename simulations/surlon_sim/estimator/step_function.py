"""One patient's predicted curve."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surlon.survival.grid import snap
from surlon_sim.estimator.errors import InputError


# One is made for each patient, and a frozen class is slower to make.
@dataclass(eq=False, slots=True)
class StepFunction:
    """f(t) = y[k] for x[k] ≤ t < x[k + 1], and `initial` before x[0]."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    initial: float

    @property
    def domain(self) -> tuple[float, float]:
        return 0.0, float(self.x[-1])

    def __call__(self, times: ArrayLike) -> Any:
        """A number for one time, and otherwise an array."""
        at = snap(times)
        if not 0 <= at.min() <= at.max() <= self.x[-1]:
            raise InputError(
                f"Time {at.min() if at.min() < 0 else at.max():g} is outside the follow-up that the model knows. "
                f"Ask for times from 0 to {self.x[-1]:g}."
            )
        values = np.concatenate([[self.initial], self.y])[self.x.searchsorted(at, side="right")]
        return values.item() if values.size == 1 else values
