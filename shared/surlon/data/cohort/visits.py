"""A study's tables as one list of visits, each with its patient."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from surlon.core.blocks import first_rows
from surlon.core.errors import UserError
from surlon.core.spelling import MISSING, column_key, listed, nearest, quoted
from surlon.data.cohort.ids import bare, refuse_rounded, refuse_twins, without_decimals
from surlon.data.cohort.opening import open_tables
from surlon.data.tables.column import Column
from surlon.data.tables.findings import Findings
from surlon.data.tables.reading import TableSource
from surlon.data.tables.table import Table
from surlon.study.data import DataSettings
from surlon.study.local import LocalColumns


@dataclass(frozen=True, eq=False)
class Merged:
    """Where the visits that have several rows take their values from."""

    slot: NDArray[np.int32]
    """For each row of the table: the position in `sources` of the visit that it stands for, or -1."""
    sources: dict[str, NDArray[np.int32]]
    """For each column, a row of the table for each such visit."""

    def rows_of(self, name: str, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return (
            np.where(self.slot[rows] < 0, rows, self.sources[name][self.slot[rows]]) if name in self.sources else rows
        )


@dataclass(frozen=True, eq=False)
class Visits:
    data: DataSettings
    local: LocalColumns
    findings: Findings
    table: Table
    patient_table: Table | None
    ids: NDArray[Any]
    """Every patient in the visit table, sorted."""
    patient_rows: NDArray[np.int64]
    """Each id's row in the patient table; -1 without one."""
    rows: NDArray[np.int64]
    """The visits' rows in the visit table, with each patient's together."""
    owner: NDArray[np.int64]
    """Each visit's position in `ids`."""
    time: NDArray[np.float64] | None = None
    """Each visit's time from the origin, once it is known."""
    approved: bool = False
    """Whether a site has approved these data. What only looks unlikely is then no problem, so that a run can go on."""
    legacy: bool = False
    """Whether to read as release 0.1.0 did, so that what a site approved then keeps its hash."""
    aside: NDArray[np.bool_] | None = None
    """For each row of the table, whether it belongs to no visit and speaks only of the patient."""
    merged: Merged | None = None
    given: DataSettings | None = None
    """`data` as the tables were opened with it. A BIDS folder fills in some of its keys."""

    def take(self, visits: NDArray[Any]) -> Self:
        time = None if self.time is None else self.time[visits]
        return replace(self, rows=self.rows[visits], owner=self.owner[visits], time=time)

    def of_patient(self, patient: str) -> Self:
        own = self.ids == patient
        if not own.any():
            alike = [other for other in self.ids if bare(other) == bare(patient)]
            hint = f"Did you mean {quoted(alike[0])}?" if alike else f"Its ids are {listed(self.ids, 3)}."
            raise UserError(f"{self.table.name} has no patient {quoted(patient)}. {hint}")
        return self.take(own[self.owner])

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """The position of each patient's first visit."""
        return first_rows(self.owner)

    @cached_property
    def group(self) -> NDArray[np.int64]:
        """Each visit's position in `starts`."""
        return np.cumsum(np.diff(self.owner, prepend=-1) != 0) - 1

    def at_first(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For each visit, whether it is the first of a chosen patient."""
        return chosen[self.group] & (np.diff(self.owner, prepend=-1) != 0)

    def all_rows(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For each row, whether it is the first of a patient whose rows are all chosen."""
        return self.at_first(np.logical_and.reduceat(chosen, self.starts))

    def first_where(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The position of each patient's first chosen row or, without one, of their first."""
        known = np.flatnonzero(chosen)
        firsts = known[np.diff(self.group[known], prepend=-1) != 0]
        first = self.starts.copy()
        first[self.group[firsts]] = firsts
        return first

    def filled(self, column: Column) -> NDArray[np.int64]:
        """The position of each patient's first row that has the column."""
        return self.first_where(column.filled)

    def refuse_patients(self, column: Column, wrong: NDArray[np.bool_], remedy: str | Callable[[int], str]) -> None:
        """Report these patients, each at the row that has the column."""
        if wrong.any():
            column.refuse(np.isin(np.arange(len(self.rows)), self.filled(column)[wrong]), remedy)

    def trusts(self, column: Column) -> bool:
        return column_key(column.name) in (column_key(self.local.title(name)) for name in self.data.trusted)

    def doubts(self, column: Column) -> bool:
        """Whether the column's unlikely values are problems."""
        return not (self.approved or self.trusts(column))

    def who(self, at: int) -> str:
        if not self.data.patient:
            return ""
        timed = self.data.visit_time and self.time is not None and np.isfinite(self.time[at])
        when = f", {self.data.time_unit[:-1]} {self.time[at]:.4g}" if timed and self.time is not None else ""
        return f"patient {quoted(self.ids[self.owner[at]])[1:-1]}{when}"

    def place(self, at: int) -> str:
        return self.table.place(self.rows[at]) + (f" ({self.who(at)})" if self.data.patient else "")

    def column(self, name: str) -> Column:
        """A column by the study's name for it, from the visit table or else the patient table."""
        title, table, rows = self.local.title(name), self.table, self.rows
        if title not in table.cells and self.patient_table and title in self.patient_table.cells:
            table, rows = self.patient_table, self.patient_rows[self.owner]
        elif self.merged:
            rows = self.merged.rows_of(name, rows)
        return Column(table, title, rows, self.findings, self.data.replacements(name), self.who)

    def unused_titles(self) -> list[str]:
        """The columns that were not read, and that can be told apart by their names."""
        tables = [table for table in (self.table, self.patient_table) if table is not None]
        used = {column_key(name) for table in tables for name in table.cells} | {""}
        titles: dict[str, str] = {}
        for table in tables:
            unused = Counter(key for key in map(column_key, table.header) if key not in used)
            titles |= {column_key(title): title for title in table.header if unused[column_key(title)] == 1}
        return list(titles.values())

    def per_patient(self, column: Column, values: NDArray[np.float64], remedy: str) -> NDArray[np.float64]:
        """Each patient's one value, from the rows that have it. Rows that disagree are a problem."""
        first = self.first_where(~np.isnan(values))
        other = first[self.group]
        column.refuse(
            np.abs(values - values[other]) > 1e-9 * np.abs(values),
            lambda at: (
                f"but {quoted(column.cell(other[at]))} in {column.table.place(column.rows[other[at]])}. {remedy}"
            ),
        )
        return values[first]


def open_visits(
    data: DataSettings,
    source: "TableSource | None",
    local: LocalColumns,
    findings: Findings,
    *,
    outcomes: bool,
    more: Sequence[str] = (),
    optional: Sequence[str] = (),
    approved: bool = False,
    legacy: bool = False,
) -> Visits:
    """With the columns that `data` names, and `more`. The tables may lack those that are `optional`."""
    given = data
    data, table, patient_table, own_rows, lacking = open_tables(data, source, local, findings, outcomes, more, legacy)
    tables = [table] if patient_table is None else [table, patient_table]
    for name in lacking:
        if name not in tables[-1].cells and name not in map(local.title, [data.patient or "", *optional]):
            _report_absent(name, tables, findings)
    if not table.cells and not data.patient:
        findings.raise_problems()
    if table.cells and not len(table):
        findings.problem(f"{table.name} has a header but no rows. Export it again.")
        findings.raise_problems()

    if data.patient:
        ids, owner = read_ids(table, data, local, findings, approved=approved)
    else:
        ids, owner = (np.unique(own_rows) + 1).astype(str).astype(object), own_rows
        if data.visit_time and len(ids) == len(table):
            findings.note(
                f"{table.name}: each row is read as another patient. If a patient can have several, set [data] patient."
            )
    if not len(ids):
        findings.raise_problems()
        raise UserError(f"{table.name} has no patient left who has not withdrawn.")
    rows = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
    patient_rows = (
        np.full(len(ids), -1) if patient_table is None else _join(ids, patient_table, data, local, findings, approved)
    )
    return Visits(
        data,
        local,
        findings,
        table,
        patient_table,
        ids,
        patient_rows,
        rows,
        owner[rows],
        approved=approved,
        legacy=legacy,
        given=given,
    )


def with_more_columns(visits: Visits, source: "TableSource | None", titles: Sequence[str]) -> Visits:
    """They are read apart, with findings of their own, so that they change nothing else."""
    if not titles:
        return visits
    findings = Findings()
    wider = open_tables(visits.given or visits.data, source, visits.local, findings, outcomes=True, more=titles)
    return replace(visits, table=wider.visits, patient_table=wider.patients, findings=findings)


def _report_absent(name: str, tables: list[Table], findings: Findings) -> None:
    titles = dict.fromkeys(title for table in tables for title in table.header if title.strip())
    guess = nearest(name, titles)
    hint = f"Did you mean {quoted(guess)}?" if guess else f"The columns are {listed(titles, 30)}."
    subject = f"{tables[0].name} has" if len(tables) == 1 else f"{tables[0].name} and {tables[1].name} have"
    findings.problem(f"{subject} no column '{name}'. {hint}")


def read_ids(
    table: Table, data: DataSettings, local: LocalColumns, findings: Findings, *, approved: bool = False
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The sorted ids, and each row's position among them; -1 for a row without one, or of one who has withdrawn."""
    name = data.patient or ""
    column = Column(table, local.title(name), np.arange(len(table)), findings, data.replacements(name))
    if column.absent:
        _report_absent(column.name, [table], findings)
        findings.raise_problems()
    column = _in_full(column)
    codes, values = column.spellings
    joined = "".join(values)
    plain = list(map(without_decimals, values)) if "." in joined or "," in joined else values
    if plain != values and len(set(plain)) < len(set(values)):
        # Only a table that has both spellings is changed, because a patient's place in the split follows from the id.
        values = plain
    used = [code for code in np.flatnonzero(np.bincount(codes)).tolist() if values[code].lower() not in MISSING]
    order = np.array(sorted(used, key=values.__getitem__), np.int64)
    names, positions = np.array(values, object)[order], np.full(len(values), -1)
    is_new = np.append(True, names[1:] != names[:-1])[: len(names)]
    positions[order], ids = is_new.cumsum() - 1, names[is_new].tolist()
    owner = positions[codes]
    column.refuse(
        owner < 0, "so the row belongs to nobody. Fill in the id on every row. Remove only a row that is no patient's."
    )
    refuse_rounded(column, "patients")
    if "\0" in joined:
        damaged = np.array(["\0" in value for value in values])[codes]
        column.refuse(damaged, "with a NUL byte, so the file is damaged. Export it again.")
    if not approved and column_key(name) not in map(column_key, data.trusted):
        refuse_twins(column, ids, "patient")
        column.refuse_changed_ids()
    kept = np.delete(np.arange(len(ids)), local.withdrawn(ids))
    renumbered = np.full(len(ids) + 1, -1)
    renumbered[kept] = np.arange(len(kept))
    return np.array(ids, object)[kept], renumbered[owner]


def _in_full(column: Column) -> Column:
    """Whole numbers that a file holds exactly would be printed with an exponent, as if they were rounded."""
    cells = column.table.cells[column.name]
    if cells.type != pa.float64():
        return column
    try:
        whole = cells.cast(pa.int64())
        whole.cast(pa.float64())
    except pa.ArrowInvalid:
        return column
    return replace(column, table=replace(column.table, cells={column.name: whole}))


def _join(
    ids: NDArray[Any], table: Table, data: DataSettings, local: LocalColumns, findings: Findings, approved: bool
) -> NDArray:
    own_ids, owner = read_ids(table, data, local, findings, approved=approved)
    rows = np.flatnonzero(owner >= 0)
    first = rows[np.unique(owner[rows], return_index=True)[1]]
    findings.problem_at_each(
        np.setdiff1d(rows, first),
        lambda row: (
            f"{table.place(row)}: patient {quoted(own_ids[owner[row]])} is also in row "
            f"{table.rows[first[owner[row]]]}. The table of patients has one row each: put the values of both in one."
        ),
    )
    row_of = dict(zip(own_ids, first.tolist(), strict=True))
    joined = np.array([row_of.get(patient, -1) for patient in ids], np.int64)
    if (joined < 0).any():
        row_of = {without_decimals(patient): row for patient, row in row_of.items()}
        joined[joined < 0] = [row_of.get(without_decimals(patient), -1) for patient in ids[joined < 0]]
    return joined
