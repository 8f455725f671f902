"""Start and stop rows: each is a stretch of follow-up with its own inputs, and says what happened at its end."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import quoted
from surlon.data.cohort.competing import with_competing
from surlon.data.cohort.outcomes import outcome_of, statuses
from surlon.data.cohort.timeline import Clock
from surlon.data.cohort.visits import Visits
from surlon.survival.outcome import Outcome


def read_episodes(visits: Visits, clock: Clock) -> Outcome:
    """One for each visit. A competing event from columns of its own ends the patient's last row."""
    episodes, last = _as_stated(visits, clock), np.flatnonzero(np.diff(visits.owner, append=-1))
    ends = with_competing(visits, clock, episodes.take(last))
    for name in ("time", "event", "competing") if visits.data.has_competing else ():
        getattr(episodes, name)[last] = getattr(ends, name)
    return episodes


def _as_stated(visits: Visits, clock: Clock) -> Outcome:
    column = visits.column(visits.data.stop or "")
    stop = clock.read(visits, column, "but every row needs a stop. Fill it in.")
    return replace(outcome_of(visits, stop, statuses(visits)), entry=visits.time)


def with_time_at_risk(visits: Visits, clock: Clock) -> Visits:
    """Without the rows that stop where they start."""
    assert visits.time is not None
    episodes = _as_stated(visits, clock)
    start, stop = (visits.column(name or "") for name in (visits.data.visit_time, visits.data.stop))
    stop.refuse(
        episodes.time < visits.time,
        lambda at: f"which is before the row's start: '{start.name}' is {quoted(start.cell(at))}. Correct one.",
    )
    if (empty := episodes.time == visits.time).any():
        ends = episodes.either_event
        visits.findings.note(
            f"{visits.place(int(empty.argmax()))}: '{stop.name}' equals '{start.name}', so the row has no time at "
            f"risk. Such rows ({empty.sum():,}, of which {ends[empty].sum():,} with an event) are left out. To keep "
            "an event, put it on the row that stops at that time."
        )
    return visits.take(~empty)


def first_events(visits: Visits, episodes: Outcome, first_landmark: float) -> Outcome:
    """Each patient's follow-up until the first event of either kind, the first gap or the last stop."""
    assert visits.time is not None
    start, stop = (visits.column(name or "") for name in (visits.data.visit_time, visits.data.stop))
    follows, before = np.diff(visits.owner, prepend=-1) == 0, np.roll(episodes.time, 1)
    competing = np.zeros_like(follows) if episodes.competing is None else episodes.competing
    start.refuse(
        follows & (visits.time < before),
        lambda at: (
            f"but {visits.table.place(visits.rows[at - 1])} lasts until {quoted(stop.cell(at - 1))}, so the rows "
            "overlap. Start each row at or after the stop of the one before."
        ),
    )
    start.refuse(
        follows & np.roll(competing, 1),
        lambda at: (
            f"but {visits.table.place(visits.rows[at - 1])} has a competing event, which ends follow-up. Keep that "
            "code for the patient's last row, or correct the times."
        ),
    )
    stop.refuse(episodes.time < 0, "so the row ends before the patient's origin. Correct it or the origin.")
    gap = follows & (visits.time > before)
    ends = np.flatnonzero(episodes.event | competing | np.roll(gap | ~follows, -1))
    ends = ends[np.diff(visits.group[ends], prepend=-1) != 0]

    def note(rows: NDArray[np.bool_], finding: str, consequence: str) -> None:
        if rows.any():
            patients = len(np.unique(visits.group[rows]))
            visits.findings.note(
                f"{visits.place(int(rows.argmax()))} {finding}. For such patients ({patients:,}) {consequence}, while "
                "hazard ratios use every row."
            )

    earlier: NDArray[np.int64] = np.cumsum(episodes.event) - episodes.event
    repeated = episodes.event & (earlier > earlier[visits.starts][visits.group])
    note(repeated, "has a repeated event", "predictions are of the first event")
    note(gap, "starts after a gap in follow-up", "the prediction model's follow-up ends at the first gap")
    note(
        ~follows & (visits.time > first_landmark),
        "is a first row that starts after the first landmark",
        "the prediction model has no inputs at that landmark and leaves them out there",
    )
    return replace(episodes.take(ends), entry=None)
