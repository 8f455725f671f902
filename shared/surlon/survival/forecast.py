"""What any model says about a set of patients."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Curves = Callable[[NDArray[np.float64]], NDArray[np.float64]]
"""(h,) horizons, counted from the time of prediction → (n, h) probabilities."""


@dataclass(frozen=True)
class Forecast:
    score: NDArray[np.float64]
    """(n,) higher is a higher hazard of the event."""
    survival: Curves
    """Of staying free of the event, and of any competing one."""
    incidence: Curves | None = None
    """With competing events: the cumulative incidence of the event."""

    def risk(self, horizons: NDArray[np.float64]) -> NDArray[np.float64]:
        """(n, h) the probability of the event by each horizon. What it and `survival` leave is the competing risk."""
        return 1 - self.survival(horizons) if self.incidence is None else self.incidence(horizons)
