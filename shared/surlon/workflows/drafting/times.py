"""Landmarks and horizons that suit a cohort's visits and follow-up."""

from collections.abc import Iterator
from itertools import count, takewhile
from math import ceil

import numpy as np

from surlon.data.cohort.records import Records

_MOST_LANDMARKS = 5
_ENOUGH_PATIENTS, _ENOUGH_EVENTS = 40, 20
_STEPS = {"days": (1, 2, 7, 14, 30, 60, 90, 180, 365), "months": (0.5, 1, 2, 3, 6, 12), "years": (0.1, 0.25, 0.5, 1)}
"""Round lengths of time, up to a year."""


def guess_times(records: Records, unit: str) -> dict[str, list[float]]:
    if records.episodes:
        # Rows after the first event tell the prediction model nothing.
        used = records.episodes.time <= records.outcome.time[records.owner]
        records = records.take(np.arange(len(records)), np.bincount(records.owner, used).astype(np.int64).clip(1))
    landmarks, time = _landmarks(records, unit), records.outcome.time
    ahead = time[time > landmarks[-1]] - landmarks[-1]
    # A horizon may be rounded up a little, but not to the end of follow-up.
    limits = np.minimum(1.15 * np.quantile(ahead, (0.25, 0.6)), 0.99 * np.quantile(ahead, 0.9))
    return {"landmarks": landmarks, "horizons": sorted({_round_within(limit, unit) for limit in limits})}


def _landmarks(records: Records, unit: str) -> list[float]:
    """Multiples of a round step, from the first visits to most patients' last, while enough are left to learn from.

    A prediction at a patient's latest visit is possible only between the first landmark and the last.
    """
    visit, (time, event) = records.visit_time, records.outcome
    first, last = (visit[at][np.isfinite(visit[at])] for at in (records.offsets[:-1], records.offsets[1:] - 1))
    if not (len(first) and len(last)):
        return [0]
    start, end = max(np.quantile(first, 0.75), 0), max(np.quantile(last, 0.9), 0)
    gaps = np.diff(visit)[np.diff(records.owner) == 0]
    usual_gap = np.median(gaps[gaps > 0]) if (gaps > 0).any() else 0
    patients, events = max(len(time) / 4, min(_ENOUGH_PATIENTS, len(time) / 2)), min(_ENOUGH_EVENTS, event.sum() / 2)

    def supported(mark: float) -> bool:
        return (time > mark).sum() >= patients and event[time > mark].sum() >= events

    for step in _steps(unit):
        # Visits that are a little late do not call for one more landmark.
        earliest, latest = ceil(start / step - 1e-9), ceil(end / step - 0.25)
        multiples = range(earliest, min(max(earliest, latest), earliest + _MOST_LANDMARKS) + 1)
        marks = [_whole(round(step * n, 2)) for n in multiples if supported(step * n)]
        if step > 0.6 * usual_gap and len(marks) <= _MOST_LANDMARKS:
            break
    return marks or [0]


def _steps(unit: str) -> Iterator[float]:
    yield from _STEPS[unit]
    yield from (_STEPS[unit][-1] * years * 10**power for power in count() for years in (2, 3, 5, 10))


def _round_within(limit: float, unit: str) -> float:
    return max(takewhile(lambda step: step <= limit, _steps(unit)), default=float(f"{limit / 2:.1g}"))


def _whole(value: float) -> float:
    return int(value) if value == int(value) else value
