"""The time grid that all sites count on."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surlon.core.errors import UserError

MAX_INTERVALS = 50_000
_STEPS_IN_SHORTEST_HORIZON = 24
_WIDENING = 0.02


class Schedule(Protocol):
    """When predictions are made, and how far ahead they look."""

    @property
    def starts(self) -> tuple[float, ...]: ...

    @property
    def horizons(self) -> tuple[float, ...]: ...

    @property
    def time_step(self) -> float | None: ...


def snap(times: ArrayLike) -> NDArray[np.float64]:
    """Times rounded to nine decimals, so that 0.1 + 0.2 is at 0.3 and not after it."""
    return np.asarray(times, np.float64).round(9)


def time_grid(prediction: Schedule, end: float) -> NDArray[np.float64]:
    """The right edges of the intervals, from the first landmark to `end` or the last horizon, whichever is later.

    Every landmark and every horizon is an edge, so nothing is rounded across one.
    """
    starts = np.array(prediction.starts)
    horizons = (starts[:, None] + np.array(prediction.horizons)).ravel()
    end = max(end, horizons.max())
    if (step := prediction.time_step) is not None:
        if (end - starts[0]) / step > MAX_INTERVALS:
            raise UserError(
                f"[prediction] time_step = {step:g} cuts follow-up into more than {MAX_INTERVALS:,} intervals. "
                "Raise it, or omit it."
            )
        regular = [np.arange(np.floor(starts[0] / step), np.ceil(end / step) + 1) * step]
    else:
        step = prediction.horizons[0] / _STEPS_IN_SHORTEST_HORIZON
        regular = [
            start + _widening(step, stop - start) for start, stop in zip(starts, [*starts[1:], end], strict=True)
        ]
    edges = np.unique(snap(np.concatenate([*regular, starts, horizons, [end]])))
    return edges[edges > snap(starts[0])]


def _widening(step: float, length: float) -> NDArray[np.float64]:
    knee = step / _WIDENING
    growth_steps = np.log(max(length / knee, 1)) / np.log1p(_WIDENING)
    elapsed: NDArray[np.float64] = np.concatenate(
        [np.arange(round(1 / _WIDENING)) * step, knee * (1 + _WIDENING) ** np.arange(growth_steps)]
    )
    return elapsed[elapsed < length]
