"""The Brier score, from each patient's weighted squared error."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_POINTS_BETWEEN_HORIZONS = 48


def brier_losses(
    survival: Callable[[Floats], Floats],
    interval: NDArray[np.int64],
    event: NDArray[np.bool_],
    elapsed: Floats,
    followed: Floats,
    lasts: NDArray[np.int64],
) -> Floats:
    """(patients, horizons, 2) each patient's loss at the horizon, and its mean from the landmark to the horizon.

    L_i(t) = S_i(t)² 1[T_i ≤ t, δ_i] / G(T_i) + (1 − S_i(t))² 1[T_i > t] / G(t). Graf et al., Statistics in Medicine
    1999. `elapsed` and `followed` are the time since the landmark and G at each edge, and `lasts` are the horizons'
    intervals. The mean is a trapezoid sum from L_i(0) = 0, over at most 48 edges between one horizon and the next.
    """
    losses = np.empty((len(interval), len(lasts), 2))
    case_weight = event / followed[np.minimum(interval, lasts[-1])]
    area, latest, latest_time, first = np.zeros(len(interval)), np.zeros(len(interval)), 0.0, -1
    for position, last in enumerate(lasts):
        points = np.unique(np.ceil(np.linspace(first, last, _POINTS_BETWEEN_HORIZONS + 1)[1:]).astype(np.int64))
        predicted = survival(elapsed[points])
        ended = interval[:, None] <= points
        loss = np.where(ended, predicted**2 * case_weight[:, None], (1 - predicted) ** 2 / followed[points])
        area += np.trapezoid(np.column_stack([latest, loss]), np.append(latest_time, elapsed[points]))
        latest, latest_time, first = loss[:, -1], elapsed[last], last
        losses[:, position] = np.column_stack([latest, area / latest_time])
    return losses


def mean_and_error(total: float, squares: float, patients: int) -> tuple[float, float]:
    """A mean and its standard error, from a sum and a sum of squares."""
    mean = total / patients
    return mean, float(np.sqrt(max(squares / patients - mean**2, 0) / max(patients - 1, 1)))
