"""What any model says about a set of patients."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Forecast:
    score: NDArray[np.float64]
    """(n,) higher is a higher risk."""
    survival: Callable[[NDArray[np.float64]], NDArray[np.float64]]
    """(h,) horizons, counted from the time of prediction → (n, h) probabilities of staying event-free."""
