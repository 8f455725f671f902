"""Guesses at which column plays which part. What cannot be told from the data is left as a question."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import listed, value_key, words
from surlon.data.cohort.deaths import names_death
from surlon.data.cohort.redcap import is_bookkeeping
from surlon.study.data import CENSORED_CODES, EVENT_CODES, FIRST_VISIT
from surlon.workflows.drafting.profile import MOST_LEVELS, Profile, rank_of, subject_of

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
    omitted: dict[str, str] = field(default_factory=dict)
    """The columns that are no inputs, and why."""
    doubtful: list[str] = field(default_factory=list)
    """Those of them that seem to be known only later."""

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

    def assign(self, role: str, column: Profile) -> Profile:
        self.chosen[role], self.data[role] = self.free.pop(column.name), column.name
        return column

    def leave_out(self, names: list[str], why: str) -> None:
        """For columns that seem to be known only later."""
        self.omitted |= dict.fromkeys(names, why)
        self.doubtful += names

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


def _is_any_status(profile: Profile) -> bool:
    """`smoking_status` is named as `os_status` is."""
    subject = subject_of(profile.name)
    is_vague = len(subject) > 1 and subject != "vital" and rank_of(subject, "event") is None
    return is_vague and "status" in words(profile.name) and "event" not in words(profile.name)


def guess_roles(guesses: Guesses) -> None:
    for name in list(filter(is_bookkeeping, guesses.free)):
        guesses.omitted[guesses.free.pop(name).name] = "it is REDCap's own"
    guesses.take("site", lambda each: each.kind != "empty" and guesses.steady(each))
    guesses.take("split", lambda each: set(map(value_key, each.levels)) == {"train", "test"})
    repeated = len(np.unique(guesses.owner)) < len(guesses.owner)
    if repeated and "visit_time" not in guesses.data and not _guess_start_and_stop(guesses):
        _guess_visit_time(guesses)
    if not (repeated and "stop" not in guesses.data and _guess_diagnosis(guesses)):
        _guess_event(guesses)
        if "stop" not in guesses.data:
            _guess_follow_up(guesses)
    _guess_origin(guesses)
    _guess_entry(guesses)
    if (visit := guesses.chosen.get("visit_time")) and not _is_age(visit):
        guesses.free.pop(visit.name, None)
    _guess_unit(guesses)


def _guess_visit_time(guesses: Guesses) -> None:
    def varies(each: Profile) -> bool:
        return _is_time(each) and not guesses.steady(each)

    if guesses.pick("visit_time", varies):
        return
    later = np.diff(guesses.owner) == 0
    rising = (each for each in guesses.free.values() if varies(each) and np.mean(np.diff(each.times)[later] > 0) > 0.98)
    question = "patients have several rows, so name the column with each visit's time, in the unit of the follow-up."
    guesses.questions["visit_time"] = next((each.name for each in rising), ""), question


def _outlasts_the_visits(guesses: Guesses, end: Profile) -> bool:
    """Whether each patient's visits stay within their own value, and not within other patients'."""
    visit = guesses.chosen.get("visit_time")
    if visit is None or visit.kind != end.kind:
        return False
    step = len(end.times) // 20_000 + 1
    # The end may stand on just one of a patient's rows.
    ends = np.full(guesses.owner.max() + 2, np.nan)
    ends[guesses.owner[end.known]] = end.times[end.known]
    at, until = visit.times[::step], ends[guesses.owner[::step]]
    late, by_chance = np.sum(at > until), np.sum(at > np.random.default_rng(0).permutation(until))
    return bool(by_chance >= 20 and late <= 0.1 * by_chance)


def _guess_start_and_stop(guesses: Guesses) -> bool:
    """Two columns that are named so, where rows stop after they start, and before the patient's next row does."""
    timed = [each for each in guesses.free.values() if _is_time(each) and not guesses.steady(each)]
    starts, stops = ([each for each in timed if each.rank(role) is not None] for role in ("start", "stop"))
    for start, stop in product(starts, stops):
        if start is stop or start.kind != stop.kind:
            continue
        if np.mean(start.times <= stop.times) >= _NEARLY_ALL:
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
    if entry.kind == time.kind and np.mean(entry.times <= time.times) >= _NEARLY_ALL:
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


def _guess_event(guesses: Guesses) -> None:
    def coded(each: Profile) -> bool:
        return 0 < len(each.levels) <= 5 and each.kind != "date" and ("stop" in guesses.data or guesses.steady(each))

    named = [each for each in guesses.free.values() if each.rank("event") is not None and coded(each)]
    if not named:
        guesses.questions["event"] = "", "name the column that says whether the event happened."
        return
    event = min(named, key=lambda each: (_is_any_status(each), not _is_binary(each), each.rank("event")))
    guesses.assign("event", event)
    rivals = [name for name, each in guesses.free.items() if re.search(_ENDPOINT, words(name)) and coded(each)]
    guesses.leave_out(rivals, "its name suggests another endpoint")
    if names_death(event.name) and rivals:
        guesses.questions["event"] = (
            None,
            (
                f"is the event '{event.name}', or {listed(rivals)}? Beside another event, death is a competing event. "
                "What was not known at the visit cannot be an input."
            ),
        )
    elif _is_any_status(event):
        guesses.questions["event"] = None, f"is '{event.name}' the event, and not a status at the visit?"
        guesses.leave_out([each.name for each in named if each is not event], "it may be the event")
    if not _is_binary(event) or "cens" in words(event.name):
        _guess_codes(guesses, event)


def _guess_follow_up(guesses: Guesses) -> None:
    event, visit = guesses.chosen.get("event"), guesses.chosen.get("visit_time")
    subject = subject_of(event.name) if event else None

    def ends(each: Profile) -> bool:
        # An age ends follow-up only where visits are timed by age too.
        stray_age = _is_age(each) and not (visit and _is_age(visit))
        begins = each.rank("origin") is not None or each.rank("entry") is not None
        return _is_time(each) and not (begins or stray_age or _is_calendar_year(each)) and guesses.steady(each)

    possible = [each for each in guesses.free.values() if (visit or each.rank("time") is not None) and ends(each)]
    outlasting = [each for each in possible if _outlasts_the_visits(guesses, each)]
    if not (possible := [each for each in possible if each in outlasting or each.rank("time") is not None]):
        guesses.questions["time"] = "", "name the column with the time of the event or of censoring."
        return

    def doubts(each: Profile) -> tuple[int, ...]:
        is_partial = len(np.unique(guesses.owner[each.known])) < _NEARLY_ALL * len(np.unique(guesses.owner))
        of_other_death = names_death(each.name) and not (event and names_death(event.name))
        rank = 3 if (rank := each.rank("time")) is None else rank
        # `days` beside `status` says nothing of its subject.
        is_paired = subject_of(each.name) == subject and (bool(subject) or rank < 2)
        return of_other_death, is_partial, not is_paired, each not in outlasting, rank, each.kind == "date"

    time = guesses.assign("time", min(possible, key=doubts))
    is_vague = time.rank("time") == 2 and time not in outlasting and subject_of(time.name) not in ("", subject)
    if event and is_vague and abs(time.position - event.position) > 1:
        guesses.questions["time"] = None, f"is '{time.name}' the time of '{event.name}', or of censoring?"
        guesses.leave_out([each.name for each in possible if each is not time], "it may be the follow-up")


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
    if "visit_time" in guesses.chosen:
        guesses.data["origin"] = FIRST_VISIT
    else:
        guesses.questions["origin"] = "", f"name the column that '{timed.name}' is counted from."


def _guess_unit(guesses: Guesses) -> None:
    timed = [each for role in ("visit_time", "time", "stop") if (each := guesses.chosen.get(role))]
    numbers = [each for each in timed if each.kind == "number"]
    named = {
        unit
        for each in numbers
        for unit, pattern in (("days", "day"), ("months", "month"), ("years", r"year|yrs?\b|\bage"))
        if re.search(pattern, words(each.name))
    }
    if "time_unit" in guesses.data:
        # The times in a wide table's names have been put into this unit.
        if numbers and not named:
            guesses.questions["time_unit"] = (
                None,
                "the unit is a guess, which the times in [data.wide] share. Is it right?",
            )
    elif len(named) == 1:
        guesses.data["time_unit"] = named.pop()
    elif not numbers:
        guesses.data["time_unit"] = "months"
        if not timed:
            guesses.questions["time_unit"] = None, "say which unit the times are in."
    else:
        longest = max(float(np.nanmax(each.numbers)) for each in numbers)
        guesses.data["time_unit"] = "days" if longest > 300 else "months" if longest > 25 else "years"
        guesses.questions["time_unit"] = None, f"the unit is a guess from the longest time, {longest:g}. Is it right?"
