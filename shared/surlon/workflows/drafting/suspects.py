"""Inputs that a check would let pass, and that a draft had better leave out."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from surlon.data.cohort.later_inputs import Search
from surlon.data.cohort.leakage import CHANCE, tells
from surlon.data.cohort.records import Records
from surlon.study.data import DataSettings
from surlon.workflows.drafting.families import later_siblings
from surlon.workflows.drafting.profile import Profile, subject_of
from surlon.workflows.drafting.roles import Guesses

_CHANCE = 0.01
"""That a rule leaves out any of a table's unrelated columns."""


def suspects(records: Records, data: DataSettings, guesses: Guesses) -> tuple[dict[str, str], list[str]]:
    """Each with its cause, and those of them that look like another endpoint."""
    search = Search(records, data, 0, _CHANCE / max(len(data.inputs), 10) / 10)
    if not len(search.patients):
        return {}, []
    times = [guesses.free[name] for name in search.second_times if name in guesses.free]
    flags = [guesses.free[name] for name in search.flags if name in guesses.free]
    statuses = dict(_beside(times, flags, guesses)) | search.statuses(search.second_times)
    statuses = dict(_amid(times, flags, statuses, guesses)) | statuses
    named = dict(_named_pairs(flags, guesses))
    gaps = search.gaps()
    siblings = later_siblings(guesses.free.values(), gaps)
    found = (
        {name: f"comes after '{earlier}', a later visit's column" for name, earlier in siblings if name in data.inputs}
        | dict(_copies(search, statuses | named))
        | named
        | replace(search, chance=CHANCE).one_sided()
        | search.thresholds()
        | gaps
        | statuses
        | search.times()
    )
    # A status may have been left out for its name already.
    others = [each for each in guesses.free.values() if each.name in guesses.omitted and 1 < len(each.levels) <= 3]
    statuses |= dict(_beside(times, others, guesses))
    return found, [*(search.times() if statuses else ()), *statuses, *named]


def _copies(search: Search, statuses: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Of another endpoint's status, as its grade is, and of the follow-up in a table too small for statistics."""
    records = search.records
    lengths = records.episodes.time - records.visit_time if records.episodes else records.outcome.time[records.owner]
    for name, values in zip(search.data.numeric, records.numeric.T, strict=True):
        if len(np.unique(lengths[:100])) > 2 and np.allclose(values[:100], lengths[:100]):
            yield name, "restates the time at risk"
        elif search.follow_up.ends_alike(search.inputs[name]):
            yield name, "ends where the follow-up does"
    for status in statuses.keys() & search.flags.keys():
        for name in search.flags.keys() - {status}:
            if tells(search.inputs[name], search.flags[status][0]):
                yield name, f"goes with '{status}'"


def _beside(times: list[Profile], flags: list[Profile], guesses: Guesses) -> Iterator[tuple[str, str]]:
    """A status is named after its time, or stands beside it as the study's own does."""
    event, own = guesses.chosen.get("event"), guesses.chosen.get("time")
    for time in times:
        for flag in flags:
            is_placed = event and own and flag.position - time.position == event.position - own.position
            if (is_placed and time.rank("time") is not None) or subject_of(flag.name) == subject_of(time.name):
                yield flag.name, f"looks like the status that goes with '{time.name}'"


def _amid(
    times: list[Profile], flags: list[Profile], statuses: dict[str, str], guesses: Guesses
) -> Iterator[tuple[str, str]]:
    """Where a table has several endpoints, their columns tend to stand together."""
    own = [guesses.chosen[role] for role in ("time", "event") if role in guesses.chosen]
    places = {each.position for each in (*times, *own, *(flag for flag in flags if flag.name in statuses))}
    for flag in flags if times else ():
        if {flag.position - 1, flag.position + 1} <= places:
            yield flag.name, "stands between the columns of endpoints"


def _named_pairs(flags: list[Profile], guesses: Guesses) -> Iterator[tuple[str, str]]:
    """`stroke` beside `stroke_days`. Years of diabetes differ: those who do not have it have none."""
    subjects = {subject_of(flag.name): flag for flag in flags}
    for time in guesses.free.values():
        flag = subjects.get(subject_of(time.name))
        if not flag or time.rank("time") is None or time in flags or not subject_of(time.name):
            continue
        if time.kind == "date" or (time.kind == "number" and np.mean(time.numbers > 0) > 0.95):
            yield flag.name, f"looks like the status that goes with '{time.name}'"
            yield time.name, f"looks like the time that goes with '{flag.name}'"
