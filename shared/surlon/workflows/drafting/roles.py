"""Guesses at which column plays which part. What cannot be told from the data is left as a question."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import listed, value_key, words
from surlon.data.cohort.deaths import names_death
from surlon.data.tables.dates import date_order_shown
from surlon.study.data import CENSORED_CODES, EVENT_CODES, FIRST_VISIT
from surlon.workflows.drafting.profile import MOST_LEVELS, Profile

_EVENT_WORDS = {"dead", "death", "died", "deceased", "event", "converted", "relapse", "progressed"}
_CENSORED_WORDS = {"alive", "living", "censor", "censored", "stable"}
_ENDPOINT = r"conver[ts]|relapse|recur|progress|\bdem(entia|ented)?\b"
_NEARLY_ALL = 0.95
_DEMENTIA = {"ad", "dementia", "demented"}
_CENSORING_DEATH = "To count death as censoring, which makes every risk too high, set [data] censor_deaths."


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


def _is_calendar_year(profile: Profile) -> bool:
    return profile.kind == "number" and "year" in words(profile.name) and bool(np.nanmin(profile.numbers) > 1900)


def _is_binary(profile: Profile) -> bool:
    return set(map(value_key, profile.levels)) <= {*EVENT_CODES, *CENSORED_CODES}


def guess_roles(guesses: Guesses) -> None:
    guesses.take("site", lambda each: each.kind != "empty" and guesses.steady(each))
    guesses.take("split", lambda each: set(map(value_key, each.levels)) == {"train", "test"})
    repeated = len(np.unique(guesses.owner)) < len(guesses.owner)
    timed = not repeated or _guess_start_and_stop(guesses)
    if not timed and not guesses.pick("visit_time", lambda each: _is_time(each) and not guesses.steady(each)):
        guesses.questions["visit_time"] = "", "patients have several rows, so name the column with each visit's time."
    if not (repeated and "stop" not in guesses.data and _guess_diagnosis(guesses)):
        _guess_outcome(guesses)
    _guess_origin(guesses)
    _guess_entry(guesses)
    if (visit := guesses.chosen.get("visit_time")) and not _is_age(visit):
        guesses.free.pop(visit.name, None)
    _guess_unit(guesses)


def _times(profile: Profile) -> NDArray[np.float64]:
    if profile.kind == "number":
        return profile.numbers
    return profile.column.dates(date_order_shown(profile.column.table, [profile.name]) or "dmy")


def _guess_start_and_stop(guesses: Guesses) -> bool:
    """Two columns that are named so, where rows stop after they start, and before the patient's next row does."""
    timed = [each for each in guesses.free.values() if _is_time(each) and not guesses.steady(each)]
    for start, stop in permutations(timed, 2):
        if start.rank("start") is None or stop.rank("stop") is None or start.kind != stop.kind:
            continue
        if np.mean(_times(start) <= _times(stop)) >= _NEARLY_ALL:
            guesses.chosen |= {"visit_time": start, "stop": guesses.free.pop(stop.name)}
            guesses.data |= {"visit_time": start.name, "stop": stop.name}
            return True
    return False


def _guess_entry(guesses: Guesses) -> None:
    time = guesses.chosen.get("time")
    named = [each for each in guesses.free.values() if each.rank("entry") is not None and _is_time(each)]
    if not time or not (entry := next((each for each in named if guesses.steady(each) and each.levels != ["0"]), None)):
        return
    question = f"are patients at risk only after '{entry.name}', which counts from the same origin as '{time.name}'?"
    guesses.questions["entry"] = entry.name, question
    if entry.kind == time.kind and np.mean(_times(entry) <= _times(time)) >= _NEARLY_ALL:
        guesses.data["entry"] = guesses.free.pop(entry.name).name


def _guess_diagnosis(guesses: Guesses) -> bool:
    stated = any(each.rank("event") == 0 or each.rank("time") == 0 for each in guesses.free.values())
    if stated or not guesses.take("diagnosis", lambda each: 1 < len(each.levels) <= MOST_LEVELS):
        return False
    outcome = guesses.data["outcome"] = {"column": guesses.data.pop("diagnosis")}
    levels = guesses.chosen["diagnosis"].levels
    start, end = ([level for level in levels if value_key(level) in group] for group in ({"mci"}, _DEMENTIA))
    if deaths := list(filter(names_death, levels)):
        guesses.questions["outcome.competing"] = deaths, f"does {listed(deaths)} rule the event out? {_CENSORING_DEATH}"
    living = [level for level in levels if level not in deaths] or levels
    if start and end:
        outcome |= {"from": start, "to": end, "other": [level for level in living if level not in start + end]}
    else:
        guesses.questions["outcome.from"] = living[:1], f"which of {listed(levels)} do patients start from?"
        guesses.questions["outcome.to"] = living[-1:], "which diagnoses are the event?"
    return True


def _guess_codes(guesses: Guesses, event: Profile) -> None:
    levels, questions = event.levels, guesses.questions
    censored = [level for level in levels if value_key(level) in _CENSORED_WORDS]
    ends = [level for level in levels if level not in censored]
    if len(ends) == 1 and value_key(ends[0]) in _EVENT_WORDS:
        guesses.data |= {"event_values": ends, "censored_values": censored}
        return
    # 1 is the event in some tables and censoring in others, and the wrong choice turns the model upside down.
    counts = ", ".join(f"{code} ({count:,} rows)" for code, count in event.column.counts().items() if code)
    if not censored or not ends:
        censored, ends = levels[:-1][:1], levels[1:] or levels
    if len(ends) > 1:
        # A transplant competes with death, and death with anything else.
        ends.sort(key=lambda level: (bool(re.search("transpl|other|discharg", words(level))), names_death(level)))
        questions["competing_values"] = (
            ends[1:],
            f"'{event.name}' has more than one way to end. Which codes rule the event out, as death does? Counted as "
            "censoring, they would make every risk too high.",
        )
    questions["event_values"] = ends[:1], f"which codes of '{event.name}' are the event: {counts}?"
    questions["censored_values"] = censored, "which codes are censoring, after which the event can still happen?"


def _guess_outcome(guesses: Guesses) -> None:
    def coded(each: Profile) -> bool:
        return 0 < len(each.levels) <= 5 and each.kind != "date" and (by_row or guesses.steady(each))

    by_row = "stop" in guesses.data
    event = guesses.take("event", lambda each: coded(each) and _is_binary(each)) or guesses.take("event", coded)
    rivals = [name for name, each in guesses.free.items() if re.search(_ENDPOINT, words(name)) and coded(each)]
    if event and names_death(event.name) and rivals:
        guesses.questions["event"] = (
            None,
            (
                f"is the event '{event.name}', or {listed(rivals)}? Beside another event, death is a competing event. "
                "What was not known at the visit cannot be an input."
            ),
        )
    if event is None:
        guesses.questions["event"] = "", "name the column that says whether the event happened."
    elif not _is_binary(event) or "cens" in words(event.name):
        _guess_codes(guesses, event)

    def ends(each: Profile) -> bool:
        # An age ends follow-up only where visits are timed by age too.
        visit = guesses.chosen.get("visit_time")
        stray_age = _is_age(each) and not (visit and _is_age(visit))
        begins = each.rank("origin") is not None or each.rank("entry") is not None
        return _is_time(each) and guesses.steady(each) and not (begins or stray_age or _is_calendar_year(each))

    def ends_by_the_event(each: Profile) -> bool:
        return ends(each) and (not names_death(each.name) or bool(event and names_death(event.name)))

    if not (by_row or guesses.take("time", ends_by_the_event) or guesses.take("time", ends)):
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
    timed = [each for role in ("visit_time", "time", "stop") if (each := guesses.chosen.get(role))]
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
