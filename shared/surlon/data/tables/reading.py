"""Any file, folder or data frame as a `Table`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from surlon.core.errors import UserError
from surlon.data.tables.compressed import COMPRESSED, unpack
from surlon.data.tables.delimited import read_delimited
from surlon.data.tables.findings import Findings
from surlon.data.tables.table import MAX_FILE_BYTES, Table, locate_columns, refuse_oversized, without_empty_rows
from surlon.study.data import TableFormat

if TYPE_CHECKING:
    import pandas as pd

TableSource: TypeAlias = "str | PathLike[str] | pd.DataFrame"
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
_STATISTICS = (".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt")
_AS_CSV = "Export its table as CSV."
_OTHER_FORMATS = {
    ".rds": ("an R file", 'In R, write it as CSV: write.csv(readRDS("FILE"), "table.csv", row.names = FALSE).'),
    ".rdata .rda": ("an R file", 'In R, load() it, then write.csv(TABLE, "table.csv", row.names = FALSE).'),
    ".pkl .pickle": ("a Python pickle", "Save the data frame with to_parquet(), or pass it to surlon in Python."),
    ".feather .arrow": ("an Arrow file", "Save it as Parquet."),
    ".sas7bcat": ("a SAS catalogue of value labels", "Name the .sas7bdat file beside it."),
    ".mdb .accdb .db .sqlite .sqlite3": ("a database", _AS_CSV),
    ".json .jsonl .xml .html .htm": ("JSON, XML or HTML", _AS_CSV),
    ".mat .h5 .hdf5": ("a MATLAB or HDF5 file", _AS_CSV),
    ".pdf .doc .docx .numbers": ("a document", _AS_CSV),
    ".7z .rar .tar .tgz": ("an archive", "Unpack it, and name the table."),
    ".nii .dcm .mgz .png .jpg": ("a scan", "Name the table that lists the scans, or a BIDS folder."),
}


def read_patient_table(
    path: Path, visits: TableSource, wanted: Sequence[str] | None, form: TableFormat, findings: Findings
) -> Table:
    """Like `read_table`, for the second table beside `visits`."""
    shared = isinstance(visits, str | PathLike) and Path(visits).resolve() == path.resolve()
    if shared and path.suffix.lower() in _WORKBOOKS and not (form.sheet and form.patients_sheet):
        raise UserError(f"{path} holds both tables. Name their sheets with the settings `sheet` and `patients_sheet`.")
    return read_table(path, wanted, form, findings, sheet_key="patients_sheet")


def read_table(
    source: TableSource, wanted: Sequence[str] | None, form: TableFormat, findings: Findings, sheet_key: str = "sheet"
) -> Table:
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
        suffix, unpacked = unpack(path) if path.suffix.lower() in COMPRESSED else (path.suffix.lower(), None)
        for suffixes, (what, remedy) in _OTHER_FORMATS.items():
            if suffix in suffixes.split():
                raise UserError(f"{path} is {what}, which surlon does not read as a table. {remedy}")
        if unpacked is not None and suffix in (*_WORKBOOKS, *_PARQUET, *COMPRESSED):
            raise UserError(f"{path} holds a {suffix} file. Unpack it, and name that file.")
        if suffix in _STATISTICS:
            from surlon.data.tables.statistics import read_statistics_file

            return read_statistics_file(path, suffix, unpacked, wanted, form.encoding, findings)
        if suffix in _WORKBOOKS:
            from surlon.data.tables.workbook import read_workbook

            return read_workbook(path, wanted, getattr(form, sheet_key), sheet_key, findings)
        if suffix in _PARQUET:
            return _read_parquet(path, wanted)
        return read_delimited(path, unpacked, wanted, form.encoding, findings)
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
    cells = {
        column: _plain(str(path), column, content[header[number]].combine_chunks())
        for column, number in columns.items()
    }

    def every_column() -> Iterator[pa.Array]:
        with ParquetFile(path) as file:
            yield from (file.read([title])[0].combine_chunks() for title in header)

    return Table(str(path), header, *without_empty_rows(cells, np.arange(len(content)) + 1, every_column), path.parent)


def _from_frame(frame: "pd.DataFrame", wanted: Sequence[str] | None) -> Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    name, header = "the data frame", list(map(str, frame.columns))
    columns = locate_columns(name, header, wanted)
    refuse_oversized(name, len(frame), len(columns))

    def values(number: int) -> pa.Array:
        series = frame.iloc[:, number]
        # Mixed values and paths have no Arrow type.
        mixed = series.dtype == object or series.dtype == "category"
        array = pa.array(series.astype("string") if mixed else series, from_pandas=True)
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array

    cells = {column: _plain(name, column, values(number)) for column, number in columns.items()}
    cells, kept = without_empty_rows(cells, np.arange(len(frame)), lambda: map(values, range(len(header))))
    typed = {
        column: [not isinstance(cell, str) for cell in frame.iloc[kept, number]]
        for column, number in columns.items()
        if frame.dtypes.iloc[number] in (object, "category")
    }
    return Table(name, header, cells, kept, typed=typed)


def _plain(name: str, column: str, values: pa.Array) -> pa.Array:
    """Numbers as they are, and anything else as text."""
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return values
    if pa.types.is_decimal(values.type) and values.type.scale > 0:
        return values.cast(pa.string()).cast(pa.float64())
    if not pa.types.is_duration(values.type):
        with suppress(pa.ArrowException):
            return values.cast(pa.string())
    raise UserError(f"{name}: column '{column}' holds {values.type}. Turn it into numbers, dates or text.")
