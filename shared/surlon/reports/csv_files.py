"""The one way a table becomes a CSV file."""

import re
from pathlib import Path

import pandas as pd

# What a spreadsheet would run: a leading =, +, - or @, unless the whole cell is a number.
_FORMULA = re.compile(r"(?![+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)\s*[=+\-@]")


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(frame: pd.DataFrame, path: Path | str) -> None:
    """Write `frame` as UTF-8, without its index. Text that a spreadsheet would run gets an apostrophe in front."""
    safe = frame.copy(deep=False)
    for name in frame.select_dtypes(["object", "string", "category"]):
        if any(_as_text(cell) is not cell for cell in frame[name].unique()):
            safe[name] = frame[name].astype(object).map(_as_text)
    # A field is quoted if it holds a character of the terminator, so this keeps a lone carriage return in its cell.
    safe.rename(columns=_as_text).to_csv(path, index=False, lineterminator="\r\n")
