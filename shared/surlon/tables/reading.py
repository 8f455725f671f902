"""Any file, folder or data frame as a `Table`."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from surlon.errors import UserError
from surlon.study.data import TableFormat
from surlon.tables.delimited import read_delimited
from surlon.tables.findings import Findings
from surlon.tables.table import MAX_FILE_BYTES, Table, locate_columns, refuse_oversized, without_empty_rows

if TYPE_CHECKING:
    import pandas as pd

TableSource: TypeAlias = "str | PathLike[str] | pd.DataFrame"


def read_table(source: TableSource, wanted: Sequence[str] | None, form: TableFormat, findings: Findings) -> Table:
    """Those of the `wanted` columns that `source` has, or with `None` all of them."""
    if not isinstance(source, str | PathLike):
        return _from_frame(source, wanted)
    path = Path(source)
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise UserError(
                f"{path} is {size / 2**30:.1f} GB, past the limit of {MAX_FILE_BYTES // 2**30} GB. "
                "Export only the study's patients and columns."
            )
        if path.suffix.lower() in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
            from surlon.tables.workbook import read_workbook

            return read_workbook(path, wanted, form.sheet)
        if path.suffix.lower() in (".parquet", ".pq"):
            return _read_parquet(path, wanted)
        return read_delimited(path, wanted, form.encoding, findings)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}. Check the path of the table.") from error


def _read_parquet(path: Path, wanted: Sequence[str] | None) -> Table:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            header = file.schema_arrow.names
            columns = locate_columns(str(path), header, wanted)
            refuse_oversized(str(path), file.metadata.num_rows, len(columns))
            content = file.read(list({header[number] for number in columns.values()}))
    except pa.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}). Export it again.") from error
    cells = {column: content[header[number]] for column, number in columns.items()}
    return _typed_table(str(path), header, cells, np.arange(content.num_rows) + 1, path.parent)


def _from_frame(frame: "pd.DataFrame", wanted: Sequence[str] | None) -> Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    name, header = "the data frame", list(map(str, frame.columns))
    columns = locate_columns(name, header, wanted)
    refuse_oversized(name, len(frame), len(columns))
    cells = {}
    for column, number in columns.items():
        series = frame.iloc[:, number]
        # Mixed values and paths have no Arrow type.
        cells[column] = pa.array(series.astype("string") if series.dtype == object else series, from_pandas=True)
    return _typed_table(name, header, cells, np.arange(len(frame)), Path())


def _typed_table(name: str, header: list[str], cells: Mapping[str, pa.Array], rows: np.ndarray, folder: Path) -> Table:
    plain = {}
    for column, values in cells.items():
        values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        try:
            numeric = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
            plain[column] = values if numeric else values.cast(pa.string())
        except pa.ArrowException as error:
            raise UserError(f"{name}: column '{column}' holds {values.type}, not single values. Flatten it.") from error
    return Table(name, header, *without_empty_rows(plain, rows), folder)
