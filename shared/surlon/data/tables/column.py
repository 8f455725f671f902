"""One column at chosen rows, read as numbers, dates or labels. What cannot be read becomes a problem."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from surlon.core.spelling import MISSING, all_tidy, listed, quoted, tidy, value_key
from surlon.data.tables.dates import holds_dates, parse_date, read_dates
from surlon.data.tables.findings import Findings
from surlon.data.tables.numbers import LIMIT, Numbers, is_plain_number, read_numbers
from surlon.data.tables.spreadsheet_damage import ids_turned_into_dates, looks_like_a_date
from surlon.data.tables.table import Table

BLANK = -1
UNLISTED = -2
_NO_ANSWER = re.compile(
    r"(.* )?(missing|unknown|refused|refusal|declined|(don.?t|do not) know|no (answer|data|response)|n/?a"
    r"|not (known|done|applicable|available|asked|answered|assessed|collected|measured|recorded|tested))\W*"
)
_NINES = re.compile(r"9+(\.9+)?|9+[678]")
_DAY_COUNT = re.compile(r"\d{4,5}([.,]\d+)?")
_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average):?")
_IMPORT_AGAIN = "Take the column from the original export again, and import it as text."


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
            if not self.cell(at) and (why := self.table.unlisted.get(int(self.rows[at]))):
                return why
            value = quoted(self.cell(at)) if self.cell(at) else "blank"
            title = self.name if titles is None else titles[self.rows[at]]
            return f"{self.place(at)}: '{title}' is {value}, {remedy if isinstance(remedy, str) else remedy(at)}"

        self.findings.problem_at_each(np.flatnonzero(wrong)[first], describe)

    def refuse_first(self, wrong: NDArray[np.bool_], remedy: str | Callable[[int], str]) -> None:
        """Where one change settles all these cells, one example is enough."""
        self.refuse(wrong & (np.cumsum(wrong) == 1), remedy)

    @cached_property
    def filled(self) -> NDArray[np.bool_]:
        """Which rows have a value, be it readable or not."""
        return self.positions(()) != BLANK

    @cached_property
    def spellings(self) -> tuple[NDArray[np.int64], list[str]]:
        """Each row's position in a list of tidied and recoded values."""
        if self.absent:
            return np.zeros(len(self.rows), np.int64), [""]
        codes, values = self.table.spellings(self.name)
        if recoded := self._recoded:
            values = [recoded.get(value_key(value), value) for value in values]
        return codes[self.rows], all_tidy(values)

    @property
    def aliases(self) -> Mapping[str, str]:
        return self.table.aliases.get(self.name, {})

    @cached_property
    def _recoded(self) -> dict[str, str]:
        """`replacements`, which may name a labelled value by its label or by its code."""
        others = {key: value_key(alias) for key, alias in self.aliases.items()}
        return {key: self.replacements[other] for key, other in others.items() if other in self.replacements} | dict(
            self.replacements
        )

    @cached_property
    def labels(self) -> dict[str, str]:
        """The label of each code that has one, both by `value_key`."""
        pairs = [(key, value_key(alias)) for key, alias in self.aliases.items()]
        shows_labels = any(is_plain_number(alias) and not is_plain_number(key) for key, alias in pairs)
        return dict((alias, key) if shows_labels and is_plain_number(alias) else (key, alias) for key, alias in pairs)

    def positions(self, levels: Sequence[str]) -> NDArray[np.int32]:
        """Each row's position among `levels`, or `BLANK`, or `UNLISTED`."""
        named = {value_key(level): number for number, level in enumerate(levels)}
        by_alias = {key: named[value_key(alias)] for key, alias in self.aliases.items() if value_key(alias) in named}
        with_full_stop = {f"{key}.": number for key, number in named.items() if key[-1:].isalpha()}
        known = with_full_stop | dict.fromkeys(MISSING, BLANK) | by_alias | named
        codes, values = self.spellings
        return np.array([known.get(value_key(value), UNLISTED) for value in values], np.int32)[codes]

    def categories(self, levels: Sequence[str]) -> NDArray[np.int32]:
        positions = self.positions(levels)

        def remedy(at: int) -> str:
            unlisted = f"which the study does not list ({listed(levels)})."
            if looks_like_a_date(self.cell(at)):
                return f"{unlisted} A spreadsheet may have made a date of a code such as 1-3. {_IMPORT_AGAIN}"
            return f"{unlisted} Correct it, add it to the levels, or recode it."

        self.refuse(positions == UNLISTED, remedy)
        named = set(map(value_key, levels))
        named |= {key for key, alias in self.aliases.items() if value_key(alias) in named}
        if doubtful := [value for value in self.possible_levels() if value_key(value) not in named]:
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
            if looks_like_a_date(self.cell(at)) or parse_date(self.cell(at)) != (None, None):
                return (
                    "a date among numbers. Either the numbers are dates that have lost their format, or a spreadsheet "
                    f"has made a date of a number such as 1.5. {_IMPORT_AGAIN}"
                )
            if is_time:
                return "which is not a number. Correct it."
            if LIMIT.match(self.cell(at)):
                return "a detection limit. To read it as the limit itself, set [data] detection_limits = true."
            return "which is not a finite number. Correct it or, if it means missing, list it in [data] missing."

        values = self._checked(
            read_numbers(self.table, self.name, self._labels_as_numbers() | self._recoded, decimal, limits),
            remedy,
            'where the mark may be decimal or may group thousands. Set decimal = "," or decimal = ".".',
        )
        self._refuse_outlying_codes(values)
        return values

    def _labels_as_numbers(self) -> dict[str, str]:
        """A label is read as its code. A code such as 99 is missing if its label says that there was no answer."""
        unanswered = {code: label for code, label in self.labels.items() if _NO_ANSWER.fullmatch(label)}
        if told := [f"{code} = {label}" for code, label in unanswered.items() if code not in self.replacements]:
            self.findings.note(f"{self.table.name}: {listed(told)} in '{self.name}' is read as missing.")
        codes = {label: code for code, label in self.labels.items() if label in self.aliases}
        return codes | dict.fromkeys([*unanswered, *unanswered.values()], "")

    def _refuse_outlying_codes(self, values: NDArray[np.float64]) -> None:
        """A labelled code beyond the measurements is no measurement, in whatever language its label is."""
        codes = [float(code) for code in self.labels if is_plain_number(code) and code not in self._recoded]
        if not codes or not (coded := np.isin(values, codes)).any():
            return
        measured = np.unique(values[~coded & ~np.isnan(values)])
        # A scale such as -3 to 3 has labels at both ends.
        reach = top if (top := np.nanmax(values)) in codes and -top in codes and top > 1 else 0
        usual = [code for code in codes if code < -reach or _NINES.fullmatch(f"{code:.15g}")]
        if not len(measured):
            usual = [code for code in usual if code != 9 or 8 not in codes]
        others = measured if len(measured) else values[coded & ~np.isin(values, usual)]
        low, high = others.min(initial=np.inf), others.max(initial=-np.inf)
        far = np.isin(values, usual) & ((values < low) | (values > high))
        if len(measured) >= 5:
            far |= coded & ((values > 2 * high - low) | (values < 2 * low - high))
        self.refuse(
            far & (values != 0),
            lambda at: (
                f"which is labelled {quoted(self.aliases.get(value_key(self.cell(at)), ''))} and lies beyond the "
                'other values. Recode it: to "" if it means missing, or to itself if it is a true value.'
            ),
        )

    def refuse_changed_ids(self) -> None:
        """Ids that a spreadsheet or a statistics package has changed, and a row of totals."""
        self.refuse(
            ids_turned_into_dates(self.table, self.name)[self.rows],
            f"a date that a spreadsheet has made of an id, so patients may have merged. {_IMPORT_AGAIN}",
        )
        if len(self.rows) > 1 and _SUMMARY.fullmatch(value_key(self.cell(-1))):
            self.refuse(
                self.rows == self.rows[-1], "so this last row sums up the others, and is no patient. Remove it."
            )
            # Its sums would only raise other problems, with remedies that do not apply.
            self.findings.raise_problems()
        if self.table.cells[self.name].type == pa.float32():
            self.refuse(
                np.abs(read_numbers(self.table, self.name, {}, None).values[self.rows]) > 2**24,
                "too long for the single precision (Stata's float) in which it is stored, so patients may have "
                "merged. Take the ids from the original export again, as text.",
            )

    @cached_property
    def holds_dates(self) -> bool:
        return not self.absent and holds_dates(self.table, self.name)

    def dates(self, order: str | None) -> NDArray[np.float64]:
        def remedy(at: int) -> str:
            if _DAY_COUNT.fullmatch(self.cell(at)):
                return (
                    "a number among dates. It may be a year, or count days from 1900 or 1904 (Excel), 1960 (SAS, "
                    "Stata) or 1970 (R). Format it as a date in the program that wrote it, and export it again."
                )
            return f"which is not a date{f' in the order {order}' if order else ''}. Write it as 2020-03-31."

        return self._checked(
            read_dates(self.table, self.name, order),
            remedy,
            'and the table does not show whether the day or the month comes first. Set date_order = "dmy" or "mdy".',
        )

    def _checked(self, read: Numbers, unreadable: str | Callable[[int], str], ambiguous: str) -> NDArray[np.float64]:
        values = read.values[self.rows]
        if not (read.unreadable.any() or read.ambiguous.any()):
            return values
        wrong, unclear = read.unreadable[self.rows], read.ambiguous[self.rows]
        self.refuse(wrong, unreadable)
        self.refuse_first(unclear, ambiguous)
        return np.where(unclear, np.nan, values)
