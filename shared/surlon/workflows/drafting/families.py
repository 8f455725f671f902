"""Columns that repeat one measure over visits, such as `mmse_m0` and `mmse_m12`, or `score.1` and `score.2`."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from surlon.core.spelling import column_key, words
from surlon.study.data import DAYS_IN
from surlon.workflows.drafting.profile import Profile, rank_of

_DAYS = {"h": 1 / 24, "d": 1, "w": 7, "m": DAYS_IN["months"], "y": DAYS_IN["years"]}
_UNIT = r"h(?:ou)?rs?|h|days?|d|w(?:ee)?ks?|w|months?|mois|monate?|meses|mesi|mths?|mon|mos?|m|y(?:ea)?rs?|y"
_GAP = r"[ ._-]"
_LABELS = (
    rf"(?P<unit>{_UNIT}){_GAP}?(?P<number>\d+)",
    rf"(?P<number>\d+){_GAP}?(?P<unit>{_UNIT})",
    rf"(?:v|vis|visit|wave|round|t|tp|fu|follow{_GAP}?up|ses|session){_GAP}?(?P<number>\d+)",
    r"(?P<first>bl|base|baseline|first|initial|pre)",
)
_JOIN = r"(?:[ ._(\[-]+|(?-i:(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z]{2})(?=[0-9])))"
_LABELLED = [
    re.compile(pattern, re.IGNORECASE)
    for label in _LABELS
    for pattern in (rf"(?P<stem>.+?){_JOIN}{label}[)\]]?", rf"{label}{_GAP}+(?P<stem>.+)")
] + [
    # Inside a name, T1 and T2 are more often kinds of scan.
    re.compile(rf"(?P<stem>.+?){_JOIN}(?!t\d){label}[ ._)\]-]+(?P<rest>.+)", re.IGNORECASE)
    for label in _LABELS
]
_NUMBERED = [re.compile(rf"(?P<stem>.*?[^\d ._-]){_GAP}*(?P<number>\d+)")]
_GENE = r"(?i:[a-z]{2,}\d+[a-z]{1,2}\d*$)"
_NUMBERED_INSIDE = [re.compile(rf"(?!{_GENE})(?P<stem>\D*?){_GAP}*(?P<number>\d++){_GAP}*(?P<rest>.+)")]
_MOST_VISITS = 24
"""A longer run of plain numbers is a panel, as of genes, unless its visits have times."""
_FIRST_YEAR, _LAST_YEAR = 1900, 2100

Family = dict[float, Profile]


class Label(NamedTuple):
    stem: str
    visit: float
    """Days if `unit` is given, and otherwise only an order. The baseline is 0."""
    unit: str | None
    ordinal: int | None
    """The number, unless its unit is spelled out: `w2` may be the second week or the second wave."""


def label_of(name: str, patterns: Iterable[re.Pattern[str]] = _LABELLED) -> Label | None:
    for pattern in patterns:
        if match := pattern.fullmatch(name):
            parts = match.groupdict()
            unit = parts.get("unit", "")[:1].lower() or None
            stem, number = "_".join(filter(None, (parts["stem"], parts.get("rest")))), int(parts.get("number", 0))
            ordinal = number if len(parts.get("unit", "")) < 2 else None
            return Label(stem, float(number) * _DAYS.get(unit or "", 1), unit, ordinal)
    return None


def names_a_later_time(name: str) -> bool:
    """`weight_6m` does. `vitamin_d3`, `stage_M1` and `urine_24h` do not."""
    label = label_of(name)
    return bool(label and label.unit and label.visit > 2) and not re.search(r"(?i)(\b|_)[a-z][1-5](\b|_)", name)


def beside_a_baseline(columns: list[Profile]) -> list[str]:
    """`mmse_exit` beside `mmse_bl`: the same measure by its name and its values, at some other time."""
    first = {each: label.stem for each in columns if (label := label_of(each.name)) and not label.visit}
    return [
        other.name
        for each, stem in first.items()
        for other in columns
        if other not in first
        and re.fullmatch(rf"(\w+ )?{re.escape(words(stem))}( \w+){{0,2}}", words(other.name))
        and _is_one_measure({0: each, 1: other})
    ]


def _siblings(columns: Iterable[Profile]) -> list[Family]:
    """Each short run of names that differ in one number."""
    runs: dict[tuple[str, str], Family] = {}
    for each in columns:
        for number in () if re.match(_GENE, each.name) else re.finditer(r"\d+", each.name):
            runs.setdefault((each.name[: number.start()], each.name[number.end() :]), {})[float(number[0])] = each
    return [dict(sorted(run.items())) for run in runs.values() if 1 < len(run) <= _MOST_VISITS]


def numbered_repeats(columns: list[Profile]) -> list[str]:
    """All but the first column of each run that holds one measure."""
    runs = (run for run in _siblings(columns) if not _is_one_hot(run) and _is_one_measure(run))
    return [each.name for run in runs for each in [*run.values()][1:]]


def later_siblings(columns: Iterable[Profile], of: Container[str]) -> Iterator[tuple[str, str]]:
    """`bp_3` and `bp_4`, each with `bp_2`. `x3` and `x4` have nothing in common with `x2`."""
    for run in _siblings(columns):
        names = [each.name for each in run.values()]
        first = next((at for at, name in enumerate(names) if name in of), None)
        if first is not None and not re.fullmatch(rf"\w{_GAP}?\d+", names[0]):
            yield from ((name, names[first]) for name in names[first + 1 :])


@dataclass(frozen=True, eq=False)
class Layout:
    families: dict[str, Family]
    times: Family | None
    """The columns with the visits' own times."""
    unit: str | None
    """The unit that suits the times in the names, if they have any."""
    may_count: bool
    """Whether those times, such as `w1`, `w2` and `w3`, may as well count the visits."""

    @property
    def visits(self) -> list[float]:
        return sorted({visit for family in self.families.values() for visit in family})

    @property
    def first(self) -> float:
        """The visit that is taken for the baseline while the times are open."""
        return 0 if self.unit == "years" or (self.unit and not self.may_count) else self.visits[0]

    @property
    def later(self) -> list[str]:
        first = self.first
        families = [*self.families.values(), self.times or {}]
        return [each.name for family in families for visit, each in family.items() if visit > first]

    @property
    def follows_patients(self) -> bool:
        """`falls_6m` and `falls_12m` may as well look back from the baseline."""
        return self.visits[0] == 0 or any(map(_thins_out, self.families.values()))


def find_layout(columns: list[Profile]) -> Layout | None:
    """`visit_day_2` is a label or a number, so each reading is tried."""
    found = [layout for patterns in (_LABELLED, _NUMBERED, _NUMBERED_INSIDE) if (layout := _layout(columns, patterns))]
    return min(found, key=lambda layout: layout.times is None, default=None)


def _layout(columns: list[Profile], patterns: list[re.Pattern[str]]) -> Layout | None:
    labels = {each: label for each in columns if (label := label_of(each.name, patterns))}
    units = Counter(label.unit for label in labels.values() if label.visit)
    is_timed = 2 * units[None] <= units.total()
    stems: dict[str, str] = {}
    families: dict[str, Family] = {}
    for each, label in labels.items():
        if not label.visit or bool(label.unit) == is_timed:
            families.setdefault(stems.setdefault(column_key(label.stem), label.stem), {})[label.visit] = each
    for each in columns:
        if stem := stems.get(column_key(each.name)):
            families[stem].setdefault(0, each)
    families = {stem: dict(sorted(family.items())) for stem, family in families.items()}
    repeated = {stem: family for stem, family in families.items() if len(family) > 1}
    clocks = [stem for stem, family in families.items() if _tells_the_time(stem, family)]
    # Dates are the most exact, and ages the least.
    clocks.sort(key=lambda stem: (_first(families[stem]).kind != "date", "age" in stem.lower()))
    measures = {stem: family for stem, family in repeated.items() if stem not in clocks[:1]}

    def is_covered(family: Family) -> bool:
        """Time since the baseline needs no column at the baseline."""
        times = families[clocks[0]]
        return all(visit in times for visit in [*family][_first(times).kind == "number" :])

    def is_of_visits(family: Family) -> bool:
        if clocks and is_covered(family):
            return True
        return (
            len(family) <= _MOST_VISITS and _is_one_measure(family)
            if patterns is not _LABELLED
            else not _is_one_hot(family)
        )

    if not (visits := {visit for family in measures.values() if is_of_visits(family) for visit in family}):
        return None
    alone = families if patterns is _LABELLED else repeated
    chosen = {stem: family for stem, family in alone.items() if family.keys() <= visits and max(family) > min(visits)}
    chosen = {stem: family for stem, family in chosen.items() if not _is_one_hot(family)}
    unit = {"m": "months", "y": "years"}.get(next(iter(units)) or "", "days") if is_timed else None
    times = None
    if clocks and is_covered(dict.fromkeys(sorted(visits), columns[0])) and not (unit and "age" in clocks[0].lower()):
        times = families[clocks[0]]
        chosen.pop(clocks[0], None)
    counts = {labels[each].ordinal for family in chosen.values() for visit, each in family.items() if visit}
    may_count = counts <= set(range(len(counts) + 2))
    return Layout(chosen, times, unit, may_count) if chosen else None


def _first(family: Family) -> Profile:
    return family[min(family)]


def _tells_the_time(stem: str, family: Family) -> bool:
    """Dates or times that always rise. The times of two endpoints often tie."""
    if len(family) < 2 or not (rank_of(stem, "visit_time") in (0, 1) or _first(family).kind == "date"):
        return False
    kinds = {each.kind for each in family.values()} - {"empty"}
    if kinds not in ({"date"}, {"number"}):
        return False
    steps = np.concatenate([after.times - before.times for before, after in pairwise(family.values())])
    return bool(np.sum(steps > 0) > 20 * np.sum(steps <= 0))


def _is_one_hot(family: Family) -> bool:
    if len(family) < 2 or any(each.levels != ["0", "1"] or not each.known.all() for each in family.values()):
        return False
    return bool(np.sum([each.numbers for each in family.values()], axis=0).max() <= 1)


def _thins_out(family: Family) -> bool:
    known = [each.known.mean() for each in family.values()]
    return known[-1] < known[0] - 0.02 and all(after <= before + 0.02 for before, after in pairwise(known))


def _is_one_measure(family: Family) -> bool:
    """Alike in their values, and either tied to each other or ever more often missing."""
    visits, ties = list(family), []
    if visits[0] > 1 and not _FIRST_YEAR <= visits[0] <= _LAST_YEAR:
        return False
    for before, after in pairwise(each for each in family.values() if each.kind != "empty"):
        if before.kind != after.kind:
            return False
        if before.kind != "number":
            ties.append(False)
            if before.kind != "text" or len(set(before.levels) & set(after.levels)) < 2:
                return before.kind == "scan"
        elif (both := before.known & after.known).sum() >= 20:
            one, other = before.numbers[both], after.numbers[both]
            if abs(one.mean() - other.mean()) > 2 * max(one.std(), other.std()):
                return False
            ties.append(np.cov(one, other, bias=True)[0, 1] > 0.5 * one.std() * other.std())
    return bool(ties) and (all(ties) or _thins_out(family))
