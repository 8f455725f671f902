"""Each patient's follow-up and event: as the table states them, or from a diagnosis at each visit."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import listed, quoted, value_key
from surlon.data.cohort.records import Reason
from surlon.data.cohort.timeline import Clock
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import BLANK, UNLISTED
from surlon.study.data import DerivedOutcome
from surlon.survival.grid import snap

EVENT_CODES = ("1", "true", "yes")
CENSORED_CODES = ("0", "false", "no")
KEPT = -1


class Outcomes(NamedTuple):
    """One entry for each patient of the visits."""

    time: NDArray[np.float64]
    event: NDArray[np.bool_]
    reason: NDArray[np.int64]
    """Why the patient has no outcome, or `KEPT`."""


def stated_outcomes(visits: Visits, clock: Clock) -> Outcomes:
    assert visits.time is not None
    data = visits.data
    disagree = "A patient has one outcome: make the rows agree."
    column = visits.column(data.time or "")
    written = clock.written(visits, column, "but every patient needs a time of event or of censoring. Fill it in.")
    elapsed = clock.elapsed(visits, column, written)
    time = visits.per_patient(column, elapsed, disagree)
    negative = np.zeros(len(elapsed), bool)
    negative[visits.starts] = time < 0
    column.refuse(negative, "so follow-up is negative: it ends before the patient's origin. Correct it.")
    if len(late := np.flatnonzero(visits.time > time[visits.group])):
        visits.findings.note(
            f"{visits.place(late[0])} is after the end of follow-up, {time[visits.group[late[0]]]:.4g}. No landmark "
            f"uses such visits ({len(late):,} of {len(elapsed):,}). If they surprise you, check that both times have "
            "the same unit and origin."
        )

    column = visits.column(data.event or "")
    events = data.event_values or EVENT_CODES
    positions = column.positions((*events, *(CENSORED_CODES if data.censored_values is None else data.censored_values)))
    column.refuse(positions == BLANK, "so it is not known whether the event happened. Fill it in.")
    if (unlisted := positions == UNLISTED).any():
        codes = ", ".join(f"{quoted(code)} ({count:,} rows)" for code, count in list(column.counts().items())[:12])
        column.refuse(
            unlisted & (np.cumsum(unlisted) == 1),
            f"and it is not clear whether that is the event. The column holds {codes}. "
            "List every code in [data] event_values or censored_values.",
        )
        if data.event_values is None:
            # Beside a 2, a 1 may well mean censored.
            positions = np.full_like(positions, UNLISTED)
    elif data.event_values is None and re.search("cens|alive|survived", column.name.lower()):
        visits.findings.note(
            f"{column.table.name}: 1, true or yes in '{column.name}' is read as the event, not as censoring. "
            "Confirm that, or turn it round, with [data] event_values and censored_values."
        )
    event = visits.per_patient(column, np.where(positions < 0, np.nan, positions < len(events)), disagree)
    return Outcomes(np.where(np.isnan(event), np.nan, time), event == 1, np.full(len(time), KEPT))


def diagnoses(visits: Visits, rule: DerivedOutcome) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.bool_]]:
    """For each visit: whether it has a diagnosis, whether that is in `from`, and whether it is in `to`."""
    positions = visits.column(rule.column).positions((*rule.from_, *rule.to))
    return positions != BLANK, (positions >= 0) & (positions < len(rule.from_)), positions >= len(rule.from_)


def derived_outcomes(visits: Visits, rule: DerivedOutcome, first_landmark: float) -> Outcomes:
    assert visits.time is not None
    column = visits.column(rule.column)
    named = set(map(value_key, rule.levels))
    if rule.other is not None:
        column.categories(rule.levels)
    elif others := [value for value in column.counts() if value and value_key(value) not in named]:
        visits.findings.note(
            f"{column.table.name}: '{column.name}' also holds {listed(others)}, which count as neither the start nor "
            "the event. List them in [data.outcome] other to confirm that."
        )
    known, eligible, reached = diagnoses(visits, rule)
    # Of several rows at one time, the last that has a diagnosis counts.
    rows = np.flatnonzero(known)
    rows = rows[(np.diff(visits.group[rows], append=-1) != 0) | (np.diff(visits.time[rows], append=np.inf) != 0)]
    group, at, eligible, reached = visits.group[rows], visits.time[rows], eligible[rows], reached[rows]
    count = len(visits.starts)
    time, event, reason = np.zeros(count), np.zeros(count, bool), np.full(count, int(Reason.NO_DIAGNOSIS))
    first, last = np.flatnonzero(np.diff(group, prepend=-1)), np.flatnonzero(np.diff(group, append=count))
    time[group[last]] = at[last]
    # Admitting a patient on a diagnosis made after the landmark would select those who stayed well until then.
    timely = first[~(at[first] > np.maximum(snap(first_landmark), visits.time[visits.starts][group[first]]))]
    reason[group[timely]] = np.where(eligible[timely], KEPT, Reason.OTHER_DIAGNOSIS)

    begin = np.arange(max(len(group) - rule.confirm_visits + 1, 0))
    end, running = begin + rule.confirm_visits, np.concatenate([[0], np.cumsum(reached)])
    confirmed = begin[(running[end] - running[begin] == rule.confirm_visits) & (group[begin] == group[end - 1])]
    onset = confirmed[np.diff(group[confirmed], prepend=-1) != 0]
    event[group[onset]] = True
    time[group[onset]] = at[onset] if rule.onset == "visit" else (at[onset] + at[onset - 1]) / 2
    reason[(reason == KEPT) & (time < 0)] = Reason.ENDED_BEFORE_ORIGIN
    return Outcomes(snap(time), event, reason)
