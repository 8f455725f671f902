"""Each patient's follow-up and event: as the table states them, or from a diagnosis at each visit."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.spelling import listed, quoted, value_key
from surlon.data.cohort.flag_labels import misleading_label
from surlon.data.cohort.records import Reason
from surlon.data.cohort.redcap import is_checkbox
from surlon.data.cohort.timeline import Clock
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import BLANK, UNLISTED
from surlon.study.data import DerivedOutcome
from surlon.survival.grid import snap
from surlon.survival.outcome import Outcome

KEPT = -1
CENSORED, EVENT, COMPETING = range(3)
_ONE_OUTCOME = "A patient has one outcome: make the rows agree."

Reasons = NDArray[np.int64]
"""For each patient of the visits: why they have no outcome, or `KEPT`."""


def outcome_of(visits: Visits, time: Floats, status: Floats) -> Outcome:
    """A status that could not be read makes the time missing."""
    competing = status == COMPETING if visits.data.has_competing else None
    return Outcome(np.where(np.isnan(status), np.nan, time), status == EVENT, competing)


def stated_outcomes(visits: Visits, clock: Clock) -> Outcome:
    assert visits.time is not None
    column = visits.column(visits.data.time or "")
    needed = "but every patient needs a time of event or of censoring. Fill it in: without the event, the last contact."
    time = clock.of_patients(visits, column, needed, _ONE_OUTCOME)
    visits.refuse_patients(
        column, time < 0, "so follow-up is negative: it ends before the patient's origin. Correct it."
    )
    if len(late := np.flatnonzero(visits.time > time[visits.group])):
        visits.findings.note(
            f"{visits.place(late[0])} is after the end of follow-up, {time[visits.group[late[0]]]:.4g}. No landmark "
            f"uses such visits ({len(late):,} of {len(visits.rows):,}). If they surprise you, check that both times "
            "have the same unit and origin."
        )
    column, status = visits.column(visits.data.status), statuses(visits)
    if is_checkbox(column.name) and visits.data.event_values in (None, ("1",), ("Checked",)):
        status = np.fmax.reduceat(status, visits.starts)[visits.group]
    return outcome_of(visits, time, visits.per_patient(column, status, _ONE_OUTCOME))


def statuses(visits: Visits) -> Floats:
    """What the event column says in each row: `CENSORED`, `EVENT`, `COMPETING`, or NaN."""
    data = visits.data
    column, codes = visits.column(data.status), data.codes
    positions = column.positions([code for listing in codes for code in listing])
    blank = positions == BLANK
    column.refuse(
        blank if data.stop else visits.all_rows(blank), "so it is not known whether the event happened. Fill it in."
    )
    if (unlisted := positions == UNLISTED).any():
        held = ", ".join(f"{quoted(code)} ({count:,} rows)" for code, count in list(column.counts().items())[:12])
        column.refuse_first(
            unlisted,
            f"and it is not clear whether that is the event. The column holds {held}. List every code in [data] "
            "event_values, censored_values or competing_values. The last is for what rules the event out, such as "
            "death.",
        )
        if data.event_values is None:
            # Beside a 2, a 1 may well mean censored.
            positions = np.full_like(positions, UNLISTED)
    elif data.event_values is None and (label := misleading_label(column)):
        visits.findings.problem(f"{label} Say which is, with [data] event_values and censored_values.")
    elif data.event_values is None and re.search("cens|alive|survived", column.name.lower()):
        visits.findings.note(
            f"{column.table.name}: 1, true or yes in '{column.name}' is read as the event, not as censoring. "
            "Confirm that, or turn it round, with [data] event_values and censored_values."
        )
    meanings = np.repeat((CENSORED, EVENT, COMPETING), list(map(len, codes)))
    return np.where(positions < 0, np.nan, meanings[np.maximum(positions, 0)])


def diagnoses(visits: Visits, rule: DerivedOutcome) -> tuple[NDArray[np.bool_], ...]:
    """For each visit: whether it has a diagnosis, and whether that is in `from`, in `to`, and in `competing`."""
    column = visits.column(rule.column)
    listings = rule.from_, rule.to, rule.competing
    known = column.positions([level for levels in listings for level in levels]) != BLANK
    return known, *(column.positions(levels) >= 0 for levels in listings)


def derived_outcomes(visits: Visits, rule: DerivedOutcome, first_landmark: float) -> tuple[Outcome, Reasons]:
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
    known, eligible, reached, competes = diagnoses(visits, rule)
    # Of several rows at one time, the last that has a diagnosis counts. A competing event is looked for in all.
    rows = np.flatnonzero(known)
    rows = rows[np.lexsort((~competes[rows], visits.time[rows], visits.group[rows]))] if competes.any() else rows
    rows = rows[(np.diff(visits.group[rows], append=-1) != 0) | (np.diff(visits.time[rows], append=np.inf) != 0)]
    group, at, eligible, reached = visits.group[rows], visits.time[rows], eligible[rows], reached[rows]
    count = len(visits.starts)
    time, status, reason = np.zeros(count), np.zeros(count), np.full(count, int(Reason.NO_DIAGNOSIS))
    first, last = np.flatnonzero(np.diff(group, prepend=-1)), np.flatnonzero(np.diff(group, append=count))
    time[group[last]] = at[last]
    # Admitting a patient on a diagnosis made after the landmark would select those who stayed well until then.
    timely = first[~(at[first] > np.maximum(snap(first_landmark), visits.time[visits.starts][group[first]]))]
    reason[group[timely]] = np.where(eligible[timely], KEPT, Reason.OTHER_DIAGNOSIS)

    ended = np.flatnonzero(competes)
    ended = ended[np.diff(visits.group[ended], prepend=-1) != 0]
    time[visits.group[ended]], status[visits.group[ended]] = visits.time[ended], COMPETING
    column.refuse(
        known & ~competes & (status == COMPETING)[visits.group] & (visits.time > time[visits.group]),
        "after a competing event, which ends follow-up. Correct its time, or that of the competing event.",
    )

    begin = np.arange(max(len(group) - rule.confirm_visits + 1, 0))
    end, running = begin + rule.confirm_visits, np.concatenate([[0], np.cumsum(reached)])
    confirmed = begin[(running[end] - running[begin] == rule.confirm_visits) & (group[begin] == group[end - 1])]
    onset = confirmed[np.diff(group[confirmed], prepend=-1) != 0]
    status[group[onset]] = EVENT
    time[group[onset]] = at[onset] if rule.onset == "visit" else (at[onset] + at[onset - 1]) / 2
    reason[(reason == KEPT) & (time < 0)] = Reason.ENDED_BEFORE_ORIGIN
    return outcome_of(visits, snap(time), status), reason


def with_entry(visits: Visits, clock: Clock, outcome: Outcome, reason: Reasons) -> tuple[Outcome, Reasons]:
    """Patients who are never at risk are left out."""
    data = visits.data
    column = visits.column(data.entry or "")
    needed = "but every patient needs a time of entry. Fill it in."
    entry = clock.of_patients(visits, column, needed, "A patient enters once: make the rows agree.")
    # Diagnoses may well end before the entry, but a stated end of follow-up cannot.
    if data.time:
        end = visits.column(data.time)
        visits.refuse_patients(
            column,
            entry > outcome.time,
            lambda at: (
                f"which is after the end of follow-up: '{end.name}' is "
                f"{quoted(end.cell(visits.filled(end)[visits.group[at]]))}. Correct one."
            ),
        )
    never = (entry >= outcome.time) & (reason == KEPT)
    if never.any() and not (data.time and (entry > outcome.time).any()):
        visits.findings.note(
            f"{column.place(visits.starts[never][0])}: follow-up does not go beyond '{column.name}', so there is no "
            f"time at risk. Such patients ({never.sum():,}, of whom {outcome.event[never].sum():,} with the event) "
            "are left out."
        )
    return replace(outcome, entry=entry), np.where(never, Reason.NO_TIME_AT_RISK, reason)
