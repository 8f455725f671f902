"""What each column seems to hold, and which role its name suggests."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from surlon.core.spelling import plain_number, tidy, words
from surlon.data.tables.column import Column
from surlon.data.tables.dates import date_order_shown
from surlon.data.tables.numbers import LIMIT, read_numbers

MOST_LEVELS = 20
Kind = Literal["empty", "date", "number", "scan", "text"]
_SCAN_FILE = re.compile(r".*\.(nii|mgz|mgh|hdr|img|dcm|npy|png|jpe?g|tiff?)(\.gz)?", re.IGNORECASE)
_LISTED_ROWS = 5000
_TIME_OR_STATUS = r"time|date|days?|months?|years?|status|event|cens(or(ed)?)?|\b(to|of|at|flag|ind)\b| "
_UNIT = " ?(time|date|days?|months?|years?)"

# Each role's names, the likelier first, as words joined by spaces.
ROLE_NAMES = {
    "patient": (
        r"(patient|participant|subject|subj|pat|person|case|record|study) ?(id|no|nr|number)?",
        r"([pr]|pt|pat)?id ?(no|nr|num|number)?|usubjid|mrn",
        r".* id",
    ),
    "site": (
        r"(site|cent(er|re)|hospital|inst|institution|clinic|region)( ?(id|name|code|no))?",
        r"(redcap )?data access group",
    ),
    "split": (r"(split|fold|set|subset|partition) ?\d?",),
    "diagnosis": (r"dx|diagnosis|diag",),
    "event": (
        r"(event|status|e|delta)( ?\d)?",
        r".*(event|status|dea(d|th)|died|conver(t|s)|relapse|recur|progress|\bdem|outcome|cens).*",
    ),
    "time": (
        r".*(follow|surv|sur ?time|fu ?time|\bfu ?y(ea)?rs?|duration|tte|time to|event (time|date)).*",
        r"(t|time|os|pfs|fu|end|stop|exit)( (time|date|days?|months?|years?))?",
        r".*(time|day|month|year|date|\bage).*",
    ),
    "visit_time": (
        r".*(visit|exam|scan|session|obs).*(time|day|month|year|date|\bage).*",
        r"(time|day|month|year|date|\bage)s?",
        r".*(time|day|month|year|date|\bage|visit).*",
    ),
    "origin": (r".*(init|entry|baseline|enrol|start|index|origin|inclusion|admission).*|.* bl",),
    "start": (rf"(t ?)?(start|begin)({_UNIT})?|(interval|period|episode) start|t ?0|time ?[01]|from",),
    "stop": (rf"(t ?)?(stop|end)({_UNIT})?|(interval|period|episode) (stop|end)|t ?1|time ?[12]|to",),
    "entry": (
        rf"(t ?|delayed |study )?(entry|enter|start)({_UNIT})?|({_UNIT}) (to |at |of )?entry|t ?0|(left )?trunc.*",
    ),
}


def rank_of(name: str, role: str) -> int | None:
    """How well the name suits the role, with 0 the best; `None` if it does not."""
    return next((at for at, names in enumerate(ROLE_NAMES[role]) if re.fullmatch(names, words(name))), None)


def subject_of(name: str) -> str:
    """What a time or a status is of: `os` for `os_months` and for `statusOS`."""
    return re.sub(_TIME_OR_STATUS, "", words(name))


@dataclass(frozen=True, eq=False)
class Profile:
    column: Column

    @property
    def name(self) -> str:
        return self.column.name

    def rank(self, role: str) -> int | None:
        return rank_of(self.name, role)

    @property
    def position(self) -> int:
        return list(self.column.table.cells).index(self.name)

    @cached_property
    def levels(self) -> list[str]:
        """The values that are not missing, sorted. Of a column with very many, only those in the first rows."""
        cells = self.column.table.cells[self.name][:_LISTED_ROWS].unique()
        if len(cells) > 5 * MOST_LEVELS:
            return sorted(tidy(str(cell)) for cell in cells.drop_null().to_pylist())
        return sorted(map(plain_number, filter(None, self.column.counts())))

    @cached_property
    def _numbers(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        read = read_numbers(self.column.table, self.name, {"inf": "", "-inf": ""}, None, limits=True)
        return read.values[self.column.rows], read.unreadable[self.column.rows]

    @property
    def numbers(self) -> NDArray[np.float64]:
        return self._numbers[0]

    @cached_property
    def known(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.numbers) | self._numbers[1]

    @cached_property
    def times(self) -> NDArray[np.float64]:
        if self.kind != "date":
            return self.numbers
        return self.column.dates(date_order_shown(self.column.table, [self.name]) or "dmy")

    @property
    def numbers_the_rows(self) -> bool:
        return len(self.numbers) > 12 and self.numbers[0] <= 1 and bool(np.all(np.diff(self.numbers) == 1))

    @cached_property
    def kind(self) -> Kind:
        if not self.levels:
            return "empty"
        if self.column.holds_dates:
            return "date"
        if all(map(self._names_scan, self.levels[:MOST_LEVELS])):
            return "scan"
        # A few stray words do not make a column of numbers text: a check will point them out.
        in_words = all(level.isalpha() for level in self.levels)
        return "number" if not in_words and 10 * self._numbers[1].sum() < np.isfinite(self.numbers).sum() else "text"

    def _names_scan(self, cell: str) -> bool:
        try:
            return bool(_SCAN_FILE.fullmatch(cell)) or ("/" in cell and (self.column.table.folder / cell).is_dir())
        except (OSError, ValueError):
            return False

    def has(self, pattern: str) -> bool:
        return bool(pc.match_substring_regex(self.column.table.text(self.name), pattern).true_count)

    @property
    def has_limits(self) -> bool:
        return self.has(rf"^\s*{LIMIT.pattern}[0-9]")

    def varies_within(self, owner: NDArray[np.int64]) -> bool:
        """Whether more than a stray patient's filled cells differ. Each patient's rows must be together."""
        values = (self.numbers if self.kind == "number" else self.column.spellings[0])[self.known]
        later = np.diff(owner[self.known]) == 0
        return bool(np.count_nonzero(later & (np.diff(values) != 0)) > 0.02 * np.count_nonzero(later))
