"""Several rows of a patient at one time, such as one for each form, as one visit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import MISSING, listed, quoted, value_key
from surlon.data.cohort.redcap import UNCHECKED, is_checkbox
from surlon.data.cohort.visits import Merged, Visits
from surlon.data.tables.findings import Findings
from surlon.data.tables.numbers import read_numbers

_MOST_COLUMNS = 5


def comparable(visits: Visits, name: str) -> NDArray[np.float64]:
    """A number for each row's cell, equal where cells mean the same. NaN if missing; -inf for an unchecked box."""
    data, column = visits.data, visits.column(name)
    if name in data.numeric or (name in data.include and data.include[name].values is None):
        quiet = replace(column, findings=Findings())
        values = quiet.numbers(data.decimal, limits=data.detection_limits)
        if quiet.findings.problems:
            # A cell that cannot be read is no blank: it must be reported, not passed over.
            read = read_numbers(column.table, column.name, column.replacements, data.decimal, data.detection_limits)
            values[(read.unreadable | read.ambiguous)[column.rows] & np.isnan(values)] = np.inf
    else:
        levels = data.outcome.levels if data.outcome and name == data.status else data.categorical.get(name, ())
        codes, spellings = column.spellings
        keys: dict[str, float] = dict.fromkeys(MISSING.difference(map(value_key, levels)), np.nan)
        values = np.array([keys.setdefault(value_key(value), len(keys)) for value in spellings], float)[codes]
    return np.where(column.positions(UNCHECKED) >= 0, -np.inf, values) if is_checkbox(column.name) else values


def one_row_a_visit(visits: Visits, names: Sequence[str]) -> Visits:
    """Each of the columns `names` comes from the visit's last row that has it, or in release 0.1.0 from its last."""
    if visits.aside is not None:
        visits = visits.take(~visits.aside[visits.rows])
    assert visits.time is not None
    last = (np.diff(visits.owner, append=-1) != 0) | (np.diff(visits.time, append=np.nan) != 0)
    if last.all() or visits.legacy:
        return visits.take(last)
    shared = ~last | ~np.roll(last, 1)
    parts, ends = visits.take(shared), np.flatnonzero(last[shared])
    starts = np.append(0, ends[:-1] + 1)
    visits.findings.note(
        f"{visits.table.name}: rows of one patient at one time are read as one visit. Such visits ({len(ends):,}) "
        f"have {len(parts.rows):,} rows, such as {parts.place(0)}."
    )
    slot = np.full(len(visits.table), -1, np.int32)
    slot[parts.rows[ends]] = np.arange(len(ends))
    sources, disputed = {}, []
    for name in names:
        source, differs = _source(comparable(parts, name), starts)
        sources[name] = parts.rows[source].astype(np.int32)
        disputed += [name] * bool(differs.any())
        if differs.any() and len(disputed) <= _MOST_COLUMNS:
            _report(parts, name, differs, np.repeat(source, ends - starts + 1))
    if more := disputed[_MOST_COLUMNS:]:
        tell = visits.findings.note if visits.data.same_time == "last" else visits.findings.problem
        tell(f"{visits.table.name}: rows of one visit also disagree in {listed(more)}.")
    return replace(visits.take(last), merged=Merged(slot, sources))


def _source(values: NDArray[np.float64], starts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For each visit, the position of the row that gives its value; and which rows have another."""
    known, count = values > -np.inf, len(values)
    source = np.maximum.reduceat(np.arange(count) + count * (2 * known + (values == -np.inf)), starts) % count
    return source, known & (values != np.repeat(values[source], np.diff(starts, append=count)))


def _report(parts: Visits, name: str, differs: NDArray[np.bool_], other: NDArray[np.int64]) -> None:
    column = parts.column(name)
    if parts.data.same_time == "last":
        at = int(differs.argmax())
        parts.findings.note(
            f"{column.place(at)}: '{column.name}' is {quoted(column.cell(at))}. Such values ({differs.sum():,}) are "
            f"replaced by those of a row further down for the same visit, here to {quoted(column.cell(other[at]))}."
        )
        return
    remedy = (
        'If they are two visits, give each its own time. If not, correct one, or set [data] same_time = "last" to take '
        "the value that is further down the table wherever two differ."
        if parts.data.visit_time
        else "If they are two visits, set [data] visit_time. If not, correct one."
    )
    column.refuse(
        differs,
        lambda at: (
            f"but {quoted(column.cell(other[at]))} in {column.table.place(column.rows[other[at]])}, which is of the "
            f"same patient at the same time. {remedy}"
        ),
    )
