"""One column at chosen rows, read as numbers, dates or labels. What cannot be read becomes a problem."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import MISSING, listed, quoted, tidy, value_key
from surlon.data.tables.dates import holds_dates, read_dates
from surlon.data.tables.findings import Findings
from surlon.data.tables.numbers import LIMIT, Numbers, read_numbers
from surlon.data.tables.table import Table

BLANK = -1
UNLISTED = -2


@dataclass(frozen=True, eq=False)
class Column:
    table: Table
    name: str
    rows: NDArray[np.int64]
    findings: Findings
    replacements: Mapping[str, str] = field(default_factory=dict)
    who: Callable[[int], str] = lambda _: ""
    """Names the patient and the visit at a position in `rows`."""

    @property
    def absent(self) -> bool:
        """An absent column has been reported once. It then reads as missing, so that other checks can go on."""
        return self.name not in self.table.cells

    def place(self, at: int) -> str:
        who = self.who(at)
        return self.table.place(self.rows[at]) + (f" ({who})" if who else "")

    def cell(self, at: int) -> str:
        value = self.table.cells[self.name][self.rows[at]].as_py()
        return "" if value is None else tidy(str(value))

    def refuse(self, wrong: NDArray[np.bool_], remedy: str | Callable[[int], str]) -> None:
        """Report these cells. `remedy` goes on from "'age' is 'x', "."""
        if self.absent or not wrong.any():
            return
        titles = self.table.titles.get(self.name)
        # Every visit of a wide table repeats the patient's constants.
        cells = self.table.rows[self.rows] if self.table.titles and titles is None else self.rows
        _, first = np.unique(cells[wrong], return_index=True)

        def describe(at: int) -> str:
            value = quoted(self.cell(at)) if self.cell(at) else "blank"
            title = self.name if titles is None else titles[self.rows[at]]
            return f"{self.place(at)}: '{title}' is {value}, {remedy if isinstance(remedy, str) else remedy(at)}"

        self.findings.problem_at_each(np.flatnonzero(wrong)[first], describe)

    @cached_property
    def spellings(self) -> tuple[NDArray[np.int64], list[str]]:
        """Each row's position in a list of tidied and recoded values."""
        if self.absent:
            return np.zeros(len(self.rows), np.int64), [""]
        codes, values = self.table.spellings(self.name)
        if self.replacements:
            values = [self.replacements.get(value_key(value), value) for value in values]
        return codes[self.rows], list(map(tidy, values))

    def positions(self, levels: Sequence[str]) -> NDArray[np.int32]:
        """Each row's position among `levels`, or `BLANK`, or `UNLISTED`."""
        known = dict.fromkeys(MISSING, BLANK) | {value_key(level): number for number, level in enumerate(levels)}
        codes, values = self.spellings
        return np.array([known.get(value_key(value), UNLISTED) for value in values], np.int32)[codes]

    def categories(self, levels: Sequence[str]) -> NDArray[np.int32]:
        positions = self.positions(levels)
        self.refuse(
            positions == UNLISTED,
            f"which the study does not list ({listed(levels)}). Correct it, add it to the levels, or recode it.",
        )
        if doubtful := [value for value in self.possible_levels() if value_key(value) not in map(value_key, levels)]:
            self.findings.note(
                f"{self.table.name}: {listed(doubtful)} in '{self.name}' is read as missing. If it is a category, "
                "add it to the levels."
            )
        return np.maximum(positions, BLANK)

    def possible_levels(self) -> list[str]:
        """Those spellings of a missing value that may as well be a category here."""
        codes, values = self.spellings
        used = {value_key(values[code]): values[code] for code in np.flatnonzero(np.bincount(codes))}
        return [used[key] for key in (("none", "nil", "-") if "+" in used else ("none", "nil")) if key in used]

    def counts(self) -> dict[str, int]:
        """How many rows each value has, commonest first. Missing values count as ""."""
        codes, values = self.spellings
        shown: dict[str, str] = {}
        counts: dict[str, int] = {}
        for value, count in sorted(zip(values, np.bincount(codes, minlength=len(values)).tolist(), strict=True)):
            if count:
                label = "" if value_key(value) in MISSING else shown.setdefault(value_key(value), value)
                counts[label] = counts.get(label, 0) + count
        return dict(sorted(counts.items(), key=lambda item: -item[1]))

    def numbers(self, decimal: str | None, *, limits: bool = False, is_time: bool = False) -> NDArray[np.float64]:
        """NaN where missing. `[data] missing` does not apply to a column that `is_time`."""
        if self.absent:
            return np.full(len(self.rows), np.nan)

        def remedy(at: int) -> str:
            if is_time:
                return "which is not a number. Correct it."
            if LIMIT.match(self.cell(at)):
                return "a detection limit. To read it as the limit itself, set [data] detection_limits = true."
            return "which is not a finite number. Correct it or, if it means missing, list it in [data] missing."

        return self._checked(
            read_numbers(self.table, self.name, self.replacements, decimal, limits),
            remedy,
            'where the mark may be decimal or may group thousands. Set decimal = "," or decimal = ".".',
        )

    @cached_property
    def holds_dates(self) -> bool:
        return not self.absent and holds_dates(self.table, self.name)

    def dates(self, order: str | None) -> NDArray[np.float64]:
        return self._checked(
            read_dates(self.table, self.name, order),
            f"which is not a date{f' in the order {order}' if order else ''}. Write it as 2020-03-31.",
            'and the table does not show whether the day or the month comes first. Set date_order = "dmy" or "mdy".',
        )

    def _checked(self, read: Numbers, unreadable: str | Callable[[int], str], ambiguous: str) -> NDArray[np.float64]:
        values, wrong, unclear = read.values[self.rows], read.unreadable[self.rows], read.ambiguous[self.rows]
        self.refuse(wrong, unreadable)
        # One setting settles them all, so one example is enough.
        self.refuse(unclear & (np.cumsum(unclear) == 1), ambiguous)
        return np.where(unclear, np.nan, values)
