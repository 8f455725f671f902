"""Stata, SPSS and SAS files, with their value labels, dates and missing codes."""

import io
import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from surlon.core.errors import UserError
from surlon.core.spelling import tidy, value_key
from surlon.data.tables.findings import Findings
from surlon.data.tables.numbers import is_plain_number
from surlon.data.tables.table import Table, locate_columns, most_rows, refuse_oversized, without_empty_rows

_READERS: dict[str, tuple[str, Any]] = {
    ".dta": ("Stata", pyreadstat.read_dta),
    ".sav": ("SPSS", pyreadstat.read_sav),
    ".zsav": ("SPSS", pyreadstat.read_sav),
    ".por": ("SPSS", pyreadstat.read_por),
    ".sas7bdat": ("SAS", pyreadstat.read_sas7bdat),
    ".xpt": ("SAS", pyreadstat.read_xport),
}
_ERRORS = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError)
_WIDTH = r"[0-9]*\.?[0-9]*"
# pyreadstat converts only the commonest formats, and leaves `%tdDD/NN/CCYY`, `MOYR` or `MONYY` as bare counts.
_DATE_FORMATS = {
    "Stata": {
        r"%-?t[cC].*": ("1960", "ms", 1),
        r"%-?t?d.*": ("1960", "D", 1),
        r"%-?tw.*": ("1960", "W", 1),
        r"%-?tm.*": ("1960", "M", 1),
        r"%-?tq.*": ("1960", "M", 3),
        r"%-?th.*": ("1960", "M", 6),
    },
    "SPSS": {rf"([AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR){_WIDTH}": ("1582-10-14", "s", 1)},
    "SAS": {
        r"(?i)(DATETIME|(DATE|MDY)AMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(B|E|IS)8601(D[NTXZ]|LX)|NLDATM[A-Z]*"
        rf"|[A-Z]{{3}}DFDT){_WIDTH}": ("1960", "s", 1),
        r"(?i)(DATE|DAY|DOWNAME|JUL(DAY|IAN)|MON(NAME|TH|YY)|QTRR?|YEAR|YYMON|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)"
        r"[BCDNPS]?|(WEEK|WORD)DAT[EX]|WEEK(DAY|[UVW])|(B|E|IS)8601DA|NLDATE[A-Z]*|MINGUO|NENGO"
        rf"|[A-Z]{{3}}DF(D[DEN]|DWN|M[NY]|W[DK]X)){_WIDTH}": ("1960", "D", 1),
    },
}
"""For each package's display formats: the date that they count from, a NumPy unit, and how many of it are one step."""
_EXACT_IN_SINGLE_PRECISION = 2**24


def read_statistics_file(
    path: Path, suffix: str, unpacked: bytes | None, wanted: Sequence[str] | None, encoding: str, findings: Findings
) -> Table:
    """What the file declares missing, such as Stata's `.a` or a range in SPSS, is missing."""
    package, reader = _READERS[suffix]
    # Most of these files name their own encoding.
    options = {} if encoding == "utf-8" or suffix == ".por" else {"encoding": encoding}

    def read(**part: Any) -> tuple[Any, Any]:
        try:
            file = str(path) if unpacked is None else io.BytesIO(unpacked)
            return reader(file, disable_datetime_conversion=True, **options, **part)
        except _ERRORS as error:
            raise UserError(
                f"{path} cannot be read as a file of {package} ({error}). Export it again or, if its text is the "
                'cause, name its encoding, such as encoding = "cp1252".'
            ) from error

    header = read(metadataonly=True)[1].column_names
    if suffix == ".xpt":
        _refuse_several_data_sets(path, unpacked)
    columns = locate_columns(str(path), header, wanted)
    titles = [header[number] for number in sorted(set(columns.values()))] or header[:1]
    frame, described = read(usecols=titles, row_limit=most_rows(len(titles)) + 1)
    refuse_oversized(str(path), len(frame), len(titles))
    catalogue = _sas_catalogue(path, findings) if package == "SAS" else {}
    cells, aliases = {}, {}
    for column, number in columns.items():
        title = header[number]
        display = described.original_variable_types.get(title) or ""
        values = _array(frame[title])
        steps = next((steps for form, steps in _DATE_FORMATS[package].items() if re.fullmatch(form, display)), None)
        if steps and not pa.types.is_string(values.type):
            cells[column] = _dates(values, *steps)
            continue
        labels = described.variable_value_labels.get(title) or catalogue.get(re.sub(rf"{_WIDTH}$", "", display), {})
        values = _as_displayed(values, single=described.readstat_variable_types[title] == "float")
        cells[column], aliases[column] = _labelled(values, labels)

    def every_column() -> Iterator[pa.Array]:
        whole = read(row_limit=len(frame))[0]
        yield from (_array(whole[title]) for title in header)

    filled = without_empty_rows(cells, np.arange(len(frame)) + 1, every_column)
    return Table(str(path), header, *filled, path.parent, aliases={name: own for name, own in aliases.items() if own})


def _refuse_several_data_sets(path: Path, unpacked: bytes | None) -> None:
    """pyreadstat would take the bytes of the later ones for more rows of the first."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        count = len(re.findall(rb"HEADER RECORD\*{7}MEMB(?:ER|V8)", unpacked or mapped))
    if count > 1:
        raise UserError(f"{path} holds {count} data sets. In SAS, export each to a file of its own.")


def _array(series: Any) -> pa.Array:
    values = pa.array(series.to_numpy(), from_pandas=True)
    return values.cast(pa.float64()) if pa.types.is_null(values.type) else values


def _sas_catalogue(path: Path, findings: Findings) -> dict[str, Any]:
    """SAS keeps value labels in a file of their own, by the name of their format."""
    stem = re.sub(r"(?i)\.sas7bdat$", "", path.stem)
    for file in (path.with_name(f"{stem}.sas7bcat"), path.with_name("formats.sas7bcat")):
        if file.is_file():
            try:
                return pyreadstat.read_sas7bcat(str(file))[1].value_labels
            except _ERRORS as error:
                findings.note(f"{file} cannot be read ({error}), so name the values of {path.name} by their codes.")
    return {}


def _dates(values: pa.Array, origin: str, unit: str, step: int) -> pa.Array:
    counts = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
    whole = np.floor(np.nan_to_num(counts).clip(-1e15, 1e15)).astype(np.int64) * step
    if unit == "W":
        # Stata's years have 52 weeks each.
        days = (np.datetime64(origin) + whole // 52).astype("M8[D]") + 7 * (whole % 52)
    else:
        days = (np.datetime64(origin) + whole.astype(f"m8[{unit}]")).astype("M8[D]")
    return pa.array(days.astype(str).astype(object), pa.string(), mask=np.isnan(counts))


def _as_displayed(values: pa.Array, *, single: bool) -> pa.Array:
    """Whole numbers as integers, so that a long id keeps its digits, and Stata's 0.10000000149 as 0.1."""
    if not pa.types.is_floating(values.type):
        return values
    largest = pc.max(pc.abs(values)).as_py() or 0
    if largest < 2**53 and pc.equal(values, pc.floor(values)).false_count == 0:
        # Its type then shows that these numbers were rounded, which ids must not be.
        return values.cast(pa.float32() if single and largest > _EXACT_IN_SINGLE_PRECISION else pa.int64())
    return values.cast(pa.float32()).cast(pa.string()).cast(pa.float64()) if single else values


def _labelled(values: pa.Array, labels: Mapping[Any, str]) -> tuple[pa.Array, dict[str, str]]:
    """The labels if every value has one of its own, and otherwise the codes; and each one's other name."""
    if not labels:
        return values, {}
    encoded = values.dictionary_encode()
    codes = [value_key(code) for code in encoded.dictionary.cast(pa.string()).to_pylist()]
    names = [tidy(labels.get(code, "")) for code in encoded.dictionary.to_pylist()]
    keys = list(map(value_key, names))
    # After Stata's `encode`, the code 2 may be labelled 1. Only the label is then the value.
    misleading = any(key != code and key in codes for code, key in zip(codes, keys, strict=True))
    if not misleading and not (all(names) and len(set(keys)) == len(keys)):
        return values, {code: name for code, name in zip(codes, names, strict=True) if name}
    shown = pa.array([name or code for code, name in zip(codes, names, strict=True)], pa.string())
    numbered = all(map(is_plain_number, names))
    return shown.take(encoded.indices), {} if misleading or numbered else dict(zip(keys, codes, strict=True))
