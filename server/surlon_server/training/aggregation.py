"""How the strategies with local epochs turn the sites' mean change into new weights."""

import numpy as np
from numpy.typing import NDArray

from surlon.models.optimisers import Adam
from surlon.study.schema import TrainingSettings

_ADAPTIVITY = 1e-3


def aggregate(
    training: TrainingSettings, state: Adam, change: NDArray[np.float64], rate: float, *, momentum: bool = True
) -> Adam:
    """FedAvg and FedProx add the change. FedAdam (Reddi et al., 2021) gives it to Adam in place of a gradient."""
    if training.strategy == "fedadam":
        return state.step(-change, rate, epsilon=_ADAPTIVITY, momentum=momentum)
    with np.errstate(over="ignore"):  # The caller stops at weights that are not finite.
        return state.replace(weights=(state.weights + change).astype(state.weights.dtype), steps=state.steps + 1)
