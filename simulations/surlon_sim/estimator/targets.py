"""Checking `y` and `groups`."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon.survival.outcome import Outcome
from surlon_sim.estimator.errors import InputError

_REMEDY = (
    "Give a structured array of two fields, a boolean event and then a time: "
    'np.rec.fromarrays([np.asarray(event, bool), time], names="event,time"), or sksurv.util.Surv.from_arrays.'
)
_CODES = "For competing events, code censoring as 0 and each cause from 1 up, and set event_of_interest."


def outcomes(y: Any, rows: int, event_of_interest: int | None = None) -> Outcome:
    """From scikit-survival's structured array. Codes are read only if asked for: 1 and 2 may mean alive and dead."""
    if not isinstance(y, np.ndarray):
        raise InputError(f"y is {'missing' if y is None else f'a {type(y).__name__}'}. {_REMEDY}")
    fields = list(y.dtype.names or ())
    if y.ndim != 1 or len(fields) != 2:
        raise InputError(f"y has shape {y.shape} and {len(fields)} named fields. {_REMEDY}")
    event, time = (np.asarray(y[field]) for field in fields)
    competing = None
    if event_of_interest is not None:
        if not isinstance(event_of_interest, int | np.integer) or event_of_interest < 1:
            raise InputError(f"event_of_interest is {event_of_interest!r}. Give the event's code in y, 1 or more.")
        if event.dtype.kind not in "iu" or (event < 0).any():
            raise InputError(f"y's first field, '{fields[0]}', must hold whole numbers of 0 or more. {_CODES}")
        if event_of_interest not in event:
            raise InputError(f"y has no event: '{fields[0]}' is never {event_of_interest}. Check event_of_interest.")
        event, competing = event == event_of_interest, ~np.isin(event, (0, event_of_interest))
    elif event.dtype != bool:
        coded = f" {_CODES}" * (event.dtype.kind in "iu")
        raise InputError(f"y's first field, '{fields[0]}', holds {event.dtype} and not booleans. {_REMEDY}{coded}")
    if time.dtype.kind not in "iuf":
        raise InputError(f"y's second field, '{fields[1]}', holds {time.dtype} and not numbers. {_REMEDY}")
    if len(y) != rows:
        raise InputError(f"y has {len(y):,} outcomes, and X has {rows:,} rows. Give one for each row.")
    if len(wrong := np.flatnonzero(~np.isfinite(time) | (time < 0))):
        raise InputError(f"y, row {wrong[0]}: the time is {time[wrong[0]]}. Give a finite time of 0 or more.")
    if not event.any():
        raise InputError(f"y has no event: '{fields[0]}' is False in every row. True must mean that it happened.")
    return Outcome(time.astype(np.float64), event, competing)


def site_numbers(groups: Any, rows: int) -> NDArray[np.int64]:
    """Sites are numbered from 1, because a label such as "NA" or "global" has another meaning in a table."""
    labels = np.asarray(groups, object)
    if labels.shape not in ((rows,), (rows, 1)):
        raise InputError(f"groups has shape {labels.shape}, and X has {rows:,} rows. Give the site of each row.")
    codes: NDArray[np.int64] = pd.factorize(labels.ravel(), sort=True)[0]
    if (codes < 0).any():
        raise InputError(f"groups, row {codes.argmin()}: the site is missing. Fill it in, or drop the row.")
    return codes + 1
