"""CSV and TSV files: any usual delimiter, a title above the header, empty rows."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from surlon.core.errors import UserError
from surlon.core.spelling import quoted
from surlon.data.tables.findings import Findings
from surlon.data.tables.numbers import is_plain_number
from surlon.data.tables.table import (
    HEADER_SEARCH_ROWS,
    Table,
    header_score,
    locate_columns,
    refuse_oversized,
    without_empty_rows,
)

_DELIMITERS = ",;\t|"
_LONGEST_LINE = 2**22


def read_delimited(
    path: Path, unpacked: bytes | None, wanted: Sequence[str] | None, encoding: str, findings: Findings
) -> Table:
    """`unpacked` is the text of a compressed file."""
    try:
        return _read(path, unpacked, wanted, encoding, findings)
    except LookupError as error:
        raise UserError(f"encoding = {quoted(encoding)} is not a known encoding. Try 'cp1252' or 'utf-16'.") from error
    except (UnicodeError, pa.ArrowInvalid, csv.Error) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise UserError(
                f"{path} is not {encoding} text. Save it as 'CSV UTF-8', or name its encoding, such as "
                'encoding = "cp1252" or "utf-16". A workbook, or a file of Parquet, Stata, SPSS or SAS, needs its '
                "usual suffix. Export any other format as CSV."
            ) from error
        raise UserError(f"{path} cannot be read as a table ({error}). Look for a quote that is not closed.") from error


def _text(path: Path, unpacked: bytes | None, encoding: str) -> io.TextIOWrapper:
    if unpacked is None:
        return path.open(encoding=encoding, newline="")
    return io.TextIOWrapper(io.BytesIO(unpacked), encoding, newline="")


def _read(path: Path, unpacked: bytes | None, wanted: Sequence[str] | None, encoding: str, findings: Findings) -> Table:
    with _text(path, unpacked, encoding) as file:
        lines = list(islice(iter(lambda: file.readline(_LONGEST_LINE), ""), HEADER_SEARCH_ROWS))
    if not any(line.strip("\ufeff \t\r\n") for line in lines):
        raise UserError(f"{path} is empty. It needs a header row, and a row for each visit.")
    lines[0] = lines[0].removeprefix("\ufeff")
    delimiter, position, header, width = _find_header(lines, wanted)
    columns = locate_columns(str(path), header, wanted)
    ragged: dict[int, tuple[int, str]] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number] = row.actual_columns, row.text[:200]
        return "skip"

    def parse(numbers: Iterable[int]) -> pa.Table:
        names = [str(number) for number in numbers]
        source = pa.OSFile(str(path)) if unpacked is None else pa.BufferReader(unpacked)
        reader = pyarrow.csv.open_csv(
            source,
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(width))),
                encoding=encoding,
                use_threads=False,
                # Arrow clears a whole block for each file, and BIDS has a tiny one for each patient.
                block_size=min(4 * source.size(), _LONGEST_LINE),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=names,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        batches, count = [], 0
        for batch in reader:
            batches.append(batch)
            count += len(batch)
            refuse_oversized(str(path), count + len(ragged), len(names))
        return pa.Table.from_batches(batches, reader.schema)

    # The title and header go through the same parser as the rest, so that row numbers are a spreadsheet's.
    parsed = parse(sorted(set(columns.values())) or [0])
    count = len(parsed) + len(ragged)
    _refuse_open_quote(path, _text(path, unpacked, encoding), delimiter, count)
    rows = np.delete(np.arange(1, count + 1), np.array(list(ragged), int) - 1)
    first = int(np.searchsorted(rows, position + 1, side="right"))
    findings.problem_at_each(
        [row for row, (_, text) in ragged.items() if row > position + 1 and text.strip(_DELIMITERS + ' "\x1a')],
        lambda row: (
            f"{path}, row {row} has {ragged[row][0]} cells where the header has {width}: {quoted(ragged[row][1])}. "
            f"Give it a cell for each column, and put quotes around any value with {delimiter!r} in it. Remove it only "
            "if it is no patient's."
        ),
    )
    # Each column's pieces are given up as it is joined, so that the table is not held twice.
    pieces, parsed = {int(number): parsed[number] for number in parsed.column_names}, None
    joined = {number: pieces.pop(number)[first:].combine_chunks() for number in list(pieces)}
    cells = {column: joined[number] for column, number in columns.items()}
    filled = without_empty_rows(
        cells, rows[first:], lambda: (values[first:].combine_chunks() for values in parse(range(width)).columns)
    )
    return Table(str(path), header, *filled, path.parent, delimiter=delimiter)


def _refuse_open_quote(path: Path, file: io.TextIOWrapper, delimiter: str, rows: int) -> None:
    """A quote that is never closed takes the rows below it into one cell, and Arrow does not object."""
    with file:
        file.reconfigure(newline=None)
        lines, last = 0, "\n"
        for text in iter(lambda: file.read(_LONGEST_LINE), ""):
            lines, last = lines + text.count("\n"), text[-1]
        if lines + (last != "\n") == rows:
            return
        file.seek(0)
        done = 0
        try:
            for _ in csv.reader(file, delimiter=delimiter, strict=True):
                done += 1
        except csv.Error as error:
            raise UserError(
                f"{path}, row {done + 1} has a quote that is not closed ({error}). Close it, or remove it."
            ) from error


def _has_row_names(line: str, delimiter: str, row: list[str], titles: int) -> bool:
    """R's `write.table` starts each row with its number, without a title. It is the only number in quotes."""
    if len(row) != titles + 1 or not row[-1] or not re.match(r'"[0-9]+"', line):
        return False
    return any(map(is_plain_number, line.strip().split(delimiter)))


def _find_header(lines: list[str], wanted: Sequence[str] | None) -> tuple[str, int, list[str], int]:
    """The delimiter, the header's position and cells, and the number of cells in a row."""
    readings = {}
    for delimiter in _DELIMITERS:
        if delimiter == "," or any(delimiter in line for line in lines):
            try:
                readings[delimiter] = list(csv.reader(lines, delimiter=delimiter))
            except csv.Error:
                # Under the wrong delimiter, a wide table's row is one overlong cell.
                continue
    if not readings:
        raise csv.Error("a cell is too long")
    delimiter, position = max(
        ((delimiter, position) for delimiter, rows in readings.items() for position in range(len(rows))),
        key=lambda candidate: header_score(readings[candidate[0]][candidate[1]], wanted),
    )
    header, *below = readings[delimiter][position:]
    if position == 0 and below and _has_row_names(lines[1], delimiter, below[0], len(header)):
        return delimiter, position, ["", *header], len(header) + 1
    # Some programs end every row but the header, or only the header, with a delimiter.
    first = next((row for row in below if any(row)), header)
    named = max((number + 1 for number, title in enumerate(header) if title.strip()), default=1)
    return delimiter, position, header, len(first) if len(first) >= named and not any(first[named:]) else len(header)
