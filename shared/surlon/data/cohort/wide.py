"""A table with one row a patient and columns for each visit, as one with a row a visit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from surlon.core.spelling import column_key
from surlon.data.tables.column import BLANK, Column
from surlon.data.tables.findings import Findings
from surlon.data.tables.numbers import read_numbers
from surlon.data.tables.table import Table
from surlon.study.data import DAYS_IN, DataSettings
from surlon.study.local import LocalColumns


def wide_titles(data: DataSettings, local: LocalColumns) -> list[str]:
    """The table's own columns that `[data.wide]` names."""
    return [local.title(each) for sources in data.wide.values() for each in sources if each and isinstance(each, str)]


def as_visits(
    table: Table, wanted: Sequence[str], data: DataSettings, local: LocalColumns, *, outcomes: bool
) -> tuple[Table, NDArray[np.int64], list[str]]:
    """The visits, each one's row in `table`, and the columns that it should have and lacks.

    Without `outcomes` it may lack the last visits, which new patients have not had yet.
    """
    timing, titles = data.visit_time or "", set(wide_titles(data, local))
    if local.title(timing) in table.cells and not titles.difference(map(local.title, data.wide)) & set(table.cells):
        # This table has a row for each visit already.
        return table, np.arange(len(table)), []
    # A time that the study spells out is in the study's unit.
    factor = DAYS_IN[data.time_unit] / DAYS_IN[local.time_unit or data.time_unit]
    families = {
        name: [each and local.title(each) if isinstance(each, str) else each * factor for each in sources]
        for name, sources in data.wide.items()
    }
    count = len(families[timing])
    while not outcomes and count > 1 and not any(sources[count - 1] in table.cells for sources in families.values()):
        count -= 1
    families = {name: sources[:count] for name, sources in families.items()}
    needed = [families[name] for name in families if local.title(name) in wanted]
    lacking = [str(each) for sources in needed for each in sources if each in titles and each not in table.cells]

    took_place = np.zeros((len(table), count), bool)
    for name in families.keys() - {timing}:
        took_place |= np.column_stack([_filled(table, each, name, data) for each in families[name]])
    # The first visit has the patient's constants, whatever else is known of it.
    took_place[:, 0] |= _filled(table, families[timing][0], timing, data) | ~took_place.any(axis=1)
    rows, visit = np.nonzero(took_place)

    columns: dict[str, Sequence[str | float]] = {title: [title] for title in wanted if title in table.cells}
    columns |= {local.title(name): sources for name, sources in families.items()}
    cells, origins = {}, {}
    typed: dict[str, Sequence[bool]] = {}
    for title, sources in columns.items():
        at = rows + len(table) * visit * (len(sources) > 1)
        stacked, was_typed = _stacked(table, sources)
        cells[title] = stacked.take(at)
        typed |= {title: was_typed[at].tolist()} if was_typed.any() else {}
    for name, sources in families.items():
        origins[local.title(name)] = np.array([each if each in titles else name for each in sources], object)[visit]
    hidden = set(map(column_key, titles))
    header = [*(title for title in table.header if column_key(title) not in hidden), *origins]
    aliases = {
        title: {key: alias for each in sources for key, alias in table.aliases.get(str(each), {}).items()}
        for title, sources in columns.items()
    }
    stacked_table = replace(table, header=header, cells=cells, rows=table.rows[rows], typed=typed, titles=origins)
    return replace(stacked_table, aliases=aliases), rows, lacking


def _filled(table: Table, source: str | float, name: str, data: DataSettings) -> NDArray[np.bool_]:
    """Which rows have a value, be it readable or not."""
    if not isinstance(source, str) or source not in table.cells:
        return np.full(len(table), not isinstance(source, str))
    if name in data.categorical:
        column = Column(table, source, np.arange(len(table)), Findings(), data.replacements(name))
        return column.positions(data.categorical[name]) != BLANK
    read = read_numbers(table, source, data.replacements(name), data.decimal)
    return ~np.isnan(read.values) | read.unreadable


def _stacked(table: Table, sources: Sequence[str | float]) -> tuple[pa.Array, NDArray[np.bool_]]:
    """The columns one below the other, and which cells of a column of text were not written as text."""
    parts = [
        table.cells.get(each, pa.nulls(len(table))) if isinstance(each, str) else pa.repeat(each, len(table))
        for each in sources
    ]
    kinds = {part.type for part in parts} - {pa.null()}
    kind = pa.string() if pa.string() in kinds else kinds.pop() if len(kinds) == 1 else pa.float64()
    typed = [
        np.asarray(table.typed.get(str(each), np.full(len(table), part.type not in (kind, pa.null()))), bool)
        for each, part in zip(sources, parts, strict=True)
    ]
    stacked = pa.concat_arrays([part.cast(kind, safe=False) for part in parts])
    return stacked, np.concatenate(typed) & (kind == pa.string())
