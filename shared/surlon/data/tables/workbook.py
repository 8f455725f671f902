"""Excel and OpenDocument workbooks."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from surlon.core.errors import UserError
from surlon.core.spelling import listed, quoted
from surlon.data.tables.findings import Findings
from surlon.data.tables.table import (
    HEADER_SEARCH_ROWS,
    MAX_UNPACKED_BYTES,
    Table,
    header_score,
    locate_columns,
    without_empty_rows,
)

MAX_SHEET_CELLS = 100_000_000


def read_workbook(path: Path, wanted: Sequence[str] | None, sheet: str | None, key: str, findings: Findings) -> Table:
    """`key` is the setting that `sheet` comes from."""
    try:
        _refuse_oversized(path)
        with CalamineWorkbook.from_path(path) as book:
            names = book.sheet_names if sheet is None else [_named(path, book.sheet_names, sheet, key, findings)]
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                for name in names
            }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read as a workbook ({error}). Save it again, without a password.") from error
    headers = {}
    for name, rows in sheets.items():
        if scores := [header_score(list(map(_text, row)), wanted) for row in rows[:HEADER_SEARCH_ROWS]]:
            headers[name] = max(scores)[0], scores.index(max(scores))
    if not headers:
        raise UserError(f"{path} is empty. It needs a header row, and a row for each visit.")
    most = max(found for found, _ in headers.values())
    fitting = [name for name, (found, _) in headers.items() if found == most]
    if len(fitting) > 1 and (most or wanted is None):
        raise UserError(f"{path} has a table on the sheets {listed(fitting)}. Name one with the setting `{key}`.")
    position = headers[fitting[0]][1]
    header, *body = sheets[fitting[0]][position:]
    titles = list(map(_text, header))
    columns = locate_columns(str(path), titles, wanted)
    cells, kept = without_empty_rows(
        {column: _column([row[number] for row in body]) for column, number in columns.items()},
        np.arange(len(body)),
        lambda: map(_column, zip(*body, strict=True)),
    )
    typed = {column: [not isinstance(body[at][number], str) for at in kept] for column, number in columns.items()}
    return Table(str(path), titles, cells, kept + position + 2, path.parent, typed=typed)


def _named(path: Path, names: Sequence[str], sheet: str, key: str, findings: Findings) -> str:
    """A lone sheet is taken under any name, because a model's new patients come in other workbooks."""
    if sheet in names:
        return sheet
    absent = f"{path} has no sheet {quoted(sheet)}, which the setting `{key}` names."
    if len(names) != 1:
        raise UserError(f"{absent} Its sheets are {listed(names, 30)}. Correct the setting, or rename the sheet.")
    findings.note(f"{absent} Its only sheet, {quoted(names[0])}, is read.")
    return names[0]


def _text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _column(cells: Sequence[object]) -> pa.Array:
    return pa.array([_text(cell) or None for cell in cells], pa.string())


def _refuse_oversized(path: Path) -> None:
    """A small file can unpack to a huge one, and one stray cell makes the reader allocate all the cells before it."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        cells = 0
        for member in archive.infolist():
            if member.filename.startswith("xl/worksheets/"):
                with archive.open(member) as file:
                    corner = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', file.read(4096))
                if corner:
                    width = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(corner[1])))
                    cells += width * int(corner[2])
        if cells > MAX_SHEET_CELLS or sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(
                f"{path} is past a workbook's limit of {MAX_SHEET_CELLS:,} cells or {MAX_UNPACKED_BYTES // 2**30} GB "
                "unpacked. Delete stray cells far from the table, or save it as CSV or Parquet."
            )
