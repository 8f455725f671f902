"""A competing event that has columns of its own, such as a date of death."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Flags
from surlon.core.spelling import quoted
from surlon.data.cohort.deaths import NO_CODES, YES_CODES, names_death
from surlon.data.cohort.flag_labels import misleading_label
from surlon.data.cohort.timeline import Clock
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import BLANK, UNLISTED
from surlon.study.data import CENSORED_CODES, EVENT_CODES
from surlon.survival.grid import snap
from surlon.survival.outcome import Outcome

_TOO_MANY_TO_ALL_END = 10
_AGREE = "A patient has one competing event: make the rows agree."


def with_competing(visits: Visits, clock: Clock, outcome: Outcome, kept: Flags | bool = True) -> Outcome:
    """Whichever event came first ends a `kept` patient's follow-up. At the same time, the study's own event counts."""
    data = visits.data
    if not (data.competing_time or data.competing_event):
        return outcome
    assert outcome.competing is not None
    at = np.where(kept, _times(visits, clock, outcome), np.nan)
    column = visits.column(data.competing_time or data.competing_event or "")
    visits.refuse_patients(
        column,
        at < 0,
        "which is before the patient's origin. Correct it or, if it means no competing event, leave it blank.",
    )
    if outcome.entry is not None:
        visits.refuse_patients(
            column,
            at <= outcome.entry,
            "but a competing event ends follow-up, and a row of this patient starts then or later. Correct one of "
            "the times.",
        )
    overtaken = outcome.event & (at < outcome.time)
    if names_death(column.name):
        visits.refuse_patients(column, overtaken, "but the patient has the event after that. Correct one of the times.")
    elif overtaken.any():
        visits.findings.note(
            f"{column.place(visits.starts[overtaken][0])}: '{column.name}' is before the event. For such patients "
            f"({overtaken.sum():,}) only the competing event counts."
        )

    censored, gap = ~outcome.either_event, snap(at - outcome.time)
    if (earlier := censored & (gap < 0)).any():
        visits.findings.note(
            f"{column.place(visits.starts[earlier][0])}: '{column.name}' is before the end of follow-up. For such "
            f"patients ({earlier.sum():,}) follow-up ends there. If that value means no competing event, make it blank."
        )
    later = censored & (gap > 0)
    if data.competing_within is None:
        visits.refuse_patients(
            column,
            later & (np.cumsum(later) == 1),
            f"which is after follow-up for the event has ended. Such patients ({later.sum():,}, up to "
            f"{gap[later].max(initial=0):.4g} {data.time_unit} later) may have had the event unseen. Set [data] "
            "competing_within to the longest gap that you accept, such as the time between two visits.",
        )
    near = censored & (gap <= (data.competing_within or 0))
    if data.competing_within is not None and later.any():
        visits.findings.note(
            f"{column.table.name}: '{column.name}' is after the end of follow-up for {later.sum():,} patients without "
            f"the event. Within competing_within = {data.competing_within:g}, {(later & near).sum():,} count as free "
            f"of the event until then. The other {(later & ~near).sum():,} stay censored."
        )
    first = near | (at < outcome.time)
    return replace(
        outcome,
        time=np.where(first, at, outcome.time),
        event=outcome.event & ~first,
        competing=outcome.competing | first,
    )


def _times(visits: Visits, clock: Clock, outcome: Outcome) -> NDArray[np.float64]:
    """Of each patient's competing event, or NaN."""
    data, at = visits.data, outcome.time
    if data.competing_time:
        timed = visits.column(data.competing_time)
        at = visits.per_patient(timed, clock.read(visits, timed), _AGREE)
    if not data.competing_event:
        if len(at) >= _TOO_MANY_TO_ALL_END and not np.isnan(at[~outcome.event]).any() and not outcome.event.all():
            visits.findings.problem(
                f"{timed.table.name}: every patient has a value in '{timed.name}', so nobody would be censored. If it "
                "also holds the last contact of the others, or if all truly had the competing event, name in [data] "
                "competing_event a 0/1 column that says who had it."
            )
        return at
    column = visits.column(data.competing_event)
    positions = column.positions((*YES_CODES, *NO_CODES))
    column.refuse(positions == UNLISTED, "which is not 1 or 0, yes or no, or dead or alive. Correct it, or recode it.")
    if re.search("cens|alive|living|survived", column.name.lower()) and not names_death(column.name):
        flags = column.positions((*EVENT_CODES, *CENSORED_CODES)) >= 0
        column.refuse_first(
            flags,
            "and by its name a 1 means that there was no competing event. Say which is which, as in [data] recode = "
            f'{{ {data.competing_event} = {{ 1 = "alive", 0 = "dead" }} }}.',
        )
    elif not column.replacements and (label := misleading_label(column, (*YES_CODES, *NO_CODES))):
        visits.findings.problem(
            f"{label} Say which is, as in [data] recode = "
            f'{{ {data.competing_event} = {{ 1 = "alive", 0 = "dead" }} }}, or the other way round.'
        )
    column.refuse(
        visits.all_rows(positions == BLANK), "so it is not known whether the competing event happened. Fill it in."
    )
    # A table of visits may carry the flag on every row, or raise it on the last.
    happened = np.logical_or.reduceat((positions >= 0) & (positions < len(YES_CODES)), visits.starts)
    if data.competing_time:
        timed.refuse(
            visits.at_first(happened & np.isnan(at) & ~outcome.event),
            f"but {quoted(column.name)} says that the competing event happened. Fill in its time.",
        )
    return np.where(happened, at, np.nan)
