"""Three views of a measurement at a visit: its level, its change from the first value, and its slope.

Each depends on that visit and earlier ones alone.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.records import Records
from surlon.study.schema import Study

VIEWS = ("level", "change", "slope")
_SLOPE_DAMPING = 0.1


def view_count(study: Study) -> int:
    return len(VIEWS) if study.model.changes else 1


def has_history(study: Study) -> bool:
    """Whether a landmark can see several visits of a patient."""
    return study.data.visit_time is not None and study.prediction.starts[-1] > 0


def view_fineness(study: Study) -> dict[str, float]:
    """Each view's `Column.fineness`: levels come before changes, of which a single visit has none."""
    own = enumerate(VIEWS[: view_count(study)])
    return {view: rank if has_history(study) or not rank else np.inf for rank, view in own}


def time_scale(study: Study) -> float:
    """The length of a typical history, so that nothing depends on the study's unit of time."""
    return max(study.prediction.starts[-1], study.prediction.horizons[0])


def slope_factor(elapsed: NDArray[np.float64], study: Study) -> NDArray[np.float64]:
    """About 1 / elapsed, damped so that two visits close together do not turn noise into a steep slope."""
    elapsed = elapsed / time_scale(study)
    return elapsed / (elapsed**2 + _SLOPE_DAMPING**2)


def first_and_latest(records: Records, observed: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For `observed`, shaped (visits, columns): the patient's first and latest visit so far with a value, or −1."""
    visit, own_first_visit = np.arange(len(observed))[:, None], records.offsets[records.owner]
    if not records.has_repeat_visits or observed.all():
        return np.where(observed, own_first_visit[:, None], -1), np.where(observed, visit, -1)
    latest = np.maximum.accumulate(np.where(observed, visit, -1), axis=0)
    upcoming = np.minimum.accumulate(np.where(observed, visit, len(observed))[::-1], axis=0)[::-1]
    seen = latest >= own_first_visit[:, None]
    return np.where(seen, upcoming[own_first_visit], -1), np.where(seen, latest, -1)


def first_and_latest_scans(records: Records) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """(visits,) the patient's first and latest visit so far with a scan, or −1."""
    first, latest = first_and_latest(records, records.scan_index[:, None] >= 0)
    return first[:, 0], latest[:, 0]


def latest_values(records: Records, values: NDArray[np.float64], visits: NDArray[np.int64]) -> NDArray[np.float64]:
    """(len(visits), columns) `values` at these visits, with each gap filled from the patient's earlier ones."""
    if not records.has_repeat_visits or not np.isnan(values).any():
        return values[visits]
    latest = first_and_latest(records, ~np.isnan(values))[1][visits]
    return np.where(latest >= 0, np.take_along_axis(values, latest, axis=0), np.nan)


def running(records: Records, combine: np.ufunc, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """`combine` accumulated over each patient's visits so far. `values` is (visits, columns)."""
    found, visits = values.copy(), records.offsets[:-1]
    while len(visits := visits[visits + 1 < records.offsets[records.owner[visits] + 1]] + 1):
        found[visits] = combine(found[visits - 1], values[visits])
    return found


def views(
    study: Study, records: Records, values: NDArray[Any], observed: NDArray[np.bool_], visits: NDArray[np.int64]
) -> NDArray[np.float64]:
    """(len(visits), views, columns) of `values`, shaped (all visits, columns). NaN before the first observation.

    `observed` has one column for each of `values`, or one for all of them.
    """
    first, latest = (index[visits] for index in first_and_latest(records, observed))
    level = np.where(latest >= 0, np.take_along_axis(values, latest, axis=0), np.float64("nan"))
    if not study.model.changes:
        return level[:, None]
    change = level - np.take_along_axis(values, first, axis=0)
    slope = change * slope_factor(records.visit_time[latest] - records.visit_time[first], study)
    return np.stack([level, change, slope], axis=1)
