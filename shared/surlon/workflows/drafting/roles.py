"""Guesses at which column plays which part. What cannot be told from the data is left as a question."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import listed, value_key
from surlon.study.data import CENSORED_CODES, EVENT_CODES, FIRST_VISIT
from surlon.workflows.drafting.profile import MOST_LEVELS, Profile, words

_EVENT_WORDS = {"dead", "death", "died", "deceased", "event", "converted", "relapse", "progressed"}
_CENSORED_WORDS = {"alive", "living", "censored", "stable"}
_DEMENTIA = {"ad", "dementia", "demented"}


@dataclass
class Guesses:
    free: dict[str, Profile]
    """The columns that have no part yet."""
    owner: NDArray[np.int64]
    data: dict[str, Any] = field(default_factory=dict)
    questions: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """For a key that the user must fill in: an example of its value, and what to decide."""
    chosen: dict[str, Profile] = field(default_factory=dict)

    def pick(self, role: str, suits: Callable[[Profile], bool], key: str | None = None) -> Profile | None:
        named = [
            (rank, at, each) for at, each in enumerate(self.free.values()) if (rank := each.rank(role)) is not None
        ]
        found = next((each for _, _, each in sorted(named) if suits(each)), None)
        if found:
            self.chosen[role] = found
            self.data[key or role] = found.name
        return found

    def take(self, role: str, suits: Callable[[Profile], bool]) -> Profile | None:
        if found := self.pick(role, suits):
            del self.free[found.name]
        return found

    def steady(self, profile: Profile) -> bool:
        return not profile.varies_within(self.owner)


def _is_time(profile: Profile) -> bool:
    return profile.kind in ("number", "date")


def _is_age(profile: Profile) -> bool:
    return bool(re.search(r"\bage", words(profile.name)))


def _is_binary(profile: Profile) -> bool:
    return set(map(value_key, profile.levels)) <= {*EVENT_CODES, *CENSORED_CODES}


def guess_roles(guesses: Guesses) -> None:
    guesses.take("site", lambda each: each.kind != "empty" and guesses.steady(each))
    guesses.take("split", lambda each: set(map(value_key, each.levels)) == {"train", "test"})
    repeated = len(np.unique(guesses.owner)) < len(guesses.owner)
    if repeated and not guesses.pick("visit_time", lambda each: _is_time(each) and not guesses.steady(each)):
        guesses.questions["visit_time"] = "", "patients have several rows, so name the column with each visit's time."
    if not (repeated and _guess_diagnosis(guesses)):
        _guess_outcome(guesses)
    _guess_origin(guesses)
    if (visit := guesses.chosen.get("visit_time")) and not _is_age(visit):
        guesses.free.pop(visit.name, None)
    _guess_unit(guesses)


def _guess_diagnosis(guesses: Guesses) -> bool:
    stated = any(each.rank("event") == 0 or each.rank("time") == 0 for each in guesses.free.values())
    if stated or not guesses.take("diagnosis", lambda each: 1 < len(each.levels) <= MOST_LEVELS):
        return False
    outcome = guesses.data["outcome"] = {"column": guesses.data.pop("diagnosis")}
    levels = guesses.chosen["diagnosis"].levels
    start, end = ([level for level in levels if value_key(level) in group] for group in ({"mci"}, _DEMENTIA))
    if start and end:
        outcome |= {"from": start, "to": end, "other": [level for level in levels if level not in start + end]}
    else:
        guesses.questions["outcome.from"] = levels[:1], f"which of {listed(levels)} do patients start from?"
        guesses.questions["outcome.to"] = levels[-1:], "which diagnoses are the event?"
    return True


def _guess_outcome(guesses: Guesses) -> None:
    def coded(each: Profile) -> bool:
        return 0 < len(each.levels) <= 5 and each.kind != "date" and guesses.steady(each)

    event = guesses.take("event", lambda each: coded(each) and _is_binary(each)) or guesses.take("event", coded)
    if event is None:
        guesses.questions["event"] = "", "name the column that says whether the event happened."
    elif not _is_binary(event) or "cens" in words(event.name):
        keys = set(map(value_key, event.levels))
        if keys <= _EVENT_WORDS | _CENSORED_WORDS:
            guesses.data["event_values"] = [level for level in event.levels if value_key(level) in _EVENT_WORDS]
            guesses.data["censored_values"] = [level for level in event.levels if value_key(level) in _CENSORED_WORDS]
        else:
            # 1 is the event in some tables and censoring in others, and the wrong choice turns the model upside down.
            counts = ", ".join(f"{code} ({count:,} rows)" for code, count in event.column.counts().items() if code)
            guesses.questions["event_values"] = (
                event.levels[-1:],
                f"which codes of '{event.name}' are the event: {counts}?",
            )
            guesses.questions["censored_values"] = event.levels[:-1], "which codes are censoring?"

    def ends(each: Profile) -> bool:
        # An age ends follow-up only where visits are timed by age too.
        visit = guesses.chosen.get("visit_time")
        stray_age = _is_age(each) and not (visit and _is_age(visit))
        return _is_time(each) and guesses.steady(each) and each.rank("origin") is None and not stray_age

    if not guesses.take("time", ends):
        guesses.questions["time"] = "", "name the column with the time of the event or of censoring."


def _guess_origin(guesses: Guesses) -> None:
    timed = guesses.chosen.get("visit_time") or guesses.chosen.get("time")
    if timed is None:
        return
    aged = _is_age(timed)
    if timed.kind != "date" and not aged:
        return

    def starts(each: Profile) -> bool:
        return each.kind == timed.kind and guesses.steady(each) and (not aged or _is_age(each))

    if guesses.take("origin", starts):
        return
    if "visit_time" in guesses.data:
        guesses.data["origin"] = FIRST_VISIT
    else:
        guesses.questions["origin"] = "", f"name the column that '{timed.name}' is counted from."


def _guess_unit(guesses: Guesses) -> None:
    timed = [each for role in ("visit_time", "time") if (each := guesses.chosen.get(role))]
    numbers = [each for each in timed if each.kind == "number"]
    named = {
        unit
        for each in numbers
        for unit, pattern in (("days", "day"), ("months", "month"), ("years", r"year|\bage"))
        if re.search(pattern, words(each.name))
    }
    if len(named) == 1:
        guesses.data["time_unit"] = named.pop()
    elif not numbers:
        guesses.data["time_unit"] = "months"
        if not timed:
            guesses.questions["time_unit"] = None, "say which unit the times are in."
    else:
        longest = max(float(np.nanmax(each.numbers)) for each in numbers)
        guesses.data["time_unit"] = "days" if longest > 300 else "months" if longest > 25 else "years"
        guesses.questions["time_unit"] = None, f"the unit is a guess from the longest time, {longest:g}. Is it right?"
