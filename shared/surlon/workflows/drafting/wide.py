"""The `[data.wide]` table of a draft, from families of columns."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.spelling import column_key, listed, words
from surlon.data.cohort.hindsight import is_rare_early
from surlon.study.data import DAYS_IN
from surlon.workflows.drafting.families import Layout, label_of
from surlon.workflows.drafting.roles import Guesses, guess_roles

_LATEST = 1.3
"""A visit may be this much later than planned."""
_CHANCE = 1e-4


@dataclass(frozen=True)
class WideDraft:
    settings: dict[str, Any]
    """Keys under `[data]`."""
    is_timed: bool
    has_columns_of_time: bool = False


def draft_wide(layout: Layout, guesses: Guesses) -> WideDraft:
    """`guesses` are of the table as it stands, and have no roles yet."""
    members = {each.name for family in [*layout.families.values(), layout.times or {}] for each in family.values()}
    constants = {name: each for name, each in guesses.free.items() if name not in members}
    taken = set(map(column_key, [*constants, guesses.data.get("patient", "")]))

    def named(stem: str) -> str:
        while column_key(stem) in taken:
            stem += "_"
        taken.add(column_key(stem))
        return stem

    visits = layout.visits
    settings: dict[str, Any] = {}
    times: list[Any] | None
    roles = Guesses(dict(constants), guesses.owner)
    guess_roles(roles)
    # Ages cannot time the visits of a follow-up that is counted from the start.
    is_age = layout.times is not None and any(re.search(r"\bage", words(each.name)) for each in layout.times.values())
    if layout.times and not (is_age and "time" in roles.chosen):
        first = next(iter(layout.times.values())).name
        name = label.stem if (label := label_of(first)) and not label.unit else re.sub(r"\d", "", first).strip(" ._-")
        times = [layout.times[visit].name if visit in layout.times else 0 for visit in visits]
    else:
        # The patient's constants are known from the origin on.
        visits = sorted({0, *visits}) if layout.unit else visits
        name, (times, settings) = "visit", _times_in_names(layout, visits, roles)
        visits = visits if times else [visit for visit in visits if visit >= layout.first]
    name = named(name)
    wide = {name: times or [0, *"?" * (len(visits) - 1)]}
    for stem, family in layout.families.items():
        wide[named(stem)] = [family[visit].name if visit in family else "" for visit in visits]
    return WideDraft(settings | {"visit_time": name, "wide": wide}, times is not None, layout.times is not None)


def _times_in_names(layout: Layout, visits: list[float], guesses: Guesses) -> tuple[list[float] | None, dict[str, str]]:
    """The times in the unit of the follow-up, and that unit."""
    follow_up, unit = guesses.chosen.get("time"), guesses.data["time_unit"]
    is_counted = follow_up is not None and follow_up.kind == "number"

    def fits(time: float, visit: float = visits[1]) -> bool:
        """Whether those who came to the visit were followed until then, and some for little longer."""
        came = np.any([each[visit].known for each in layout.families.values() if visit in each], axis=0)
        followed = follow_up.numbers[came & follow_up.known] if follow_up and is_counted else np.empty(0)
        return bool(len(followed) and not came.all() and 0.7 * time <= np.quantile(followed, 0.02) <= 2 * time)

    per_number: float | None = 1
    if not layout.unit:
        # Numbers such as 0, 6 and 12 are times only if the follow-up bears that out.
        counts = visits[0] > 0 or visits[1] == 1
        units = () if counts else (unit, *DAYS_IN)
        per_number = next((DAYS_IN[each] for each in units if fits(visits[1] * DAYS_IN[each] / DAYS_IN[unit])), None)
    elif not follow_up or not is_counted:
        unit = layout.unit
    elif "time_unit" in guesses.questions:
        unit = next((each for each in DAYS_IN if fits(visits[1] / DAYS_IN[each])), unit)
    if per_number is None or (layout.unit and not layout.follows_patients):
        return None, {}
    times = [round(visit * per_number / DAYS_IN[unit], 4) for visit in visits]
    later = [*zip(times, visits, strict=True)][1:]
    if layout.may_count and not all(fits(time, visit) for time, visit in later):
        return None, {}
    if follow_up and is_counted and any(_came_later(layout, visit, follow_up.numbers, time) for time, visit in later):
        return None, {}
    return [int(time) if time == int(time) else time for time in times], {"time_unit": unit}


def _came_later(layout: Layout, visit: float, followed: Floats, time: float) -> bool:
    """Whether a new value takes a follow-up well beyond the visit's supposed time."""
    came = np.zeros(len(followed), bool)
    for family in (each for each in layout.families.values() if visit in each):
        before = [each.numbers for at, each in family.items() if at < visit]
        came |= family[visit].known & (family[visit].numbers != (before[-1] if before else np.nan))
    beyond = followed > _LATEST * time
    return is_rare_early(came[beyond], followed[beyond], _CHANCE)


def ask_for_times(guesses: Guesses, draft: WideDraft, left_out: list[str]) -> None:
    guesses.questions["wide"] = (
        draft.settings["wide"],
        f"columns such as {listed(left_out, 3)} look like later visits, whose times the table does not show, so they "
        "are left out. To use them, fill in the times in [data.wide], set visit_time = "
        f'"{draft.settings["visit_time"]}", and list its other names as inputs. '
        "If they were all known at the start, list them as they are.",
    )
