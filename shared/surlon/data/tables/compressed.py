"""A compressed table, unpacked in memory so that no second copy of the patients is left on a disk."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from surlon.core.errors import UserError
from surlon.core.spelling import listed
from surlon.data.tables.table import MAX_UNPACKED_BYTES

_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
}
COMPRESSED = (*_OPENERS, ".zip")
MAX_RATIO, ALWAYS_UNPACKED_BYTES = 500, 2**26
_TABLES = (".csv", ".tsv", ".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt")


def unpack(path: Path) -> tuple[str, bytes]:
    """The suffix and the content of the one file in `path`."""
    limit = min(MAX_UNPACKED_BYTES, max(ALWAYS_UNPACKED_BYTES, MAX_RATIO * path.stat().st_size))
    try:
        if path.suffix.lower() != ".zip":
            with _OPENERS[path.suffix.lower()](path) as file:
                return Path(path.stem).suffix.lower(), _content(path, file, limit)
        with zipfile.ZipFile(path) as archive:
            member = _only_table(path, archive.namelist())
            with archive.open(member) as file:
                return PurePosixPath(member).suffix.lower(), _content(path, file, limit)
    except PermissionError:
        raise
    except (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be unpacked ({error}). Copy it again, or give the table in it.") from error


def _only_table(path: Path, names: list[str]) -> str:
    # A Mac adds a hidden twin of every file.
    files = [name for name in names if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")]
    tables = [name for name in files if name.lower().endswith(_TABLES)] or files
    if len(tables) != 1:
        raise UserError(f"{path} holds {listed(tables) or 'nothing'}, not one table. Unpack it, and name the table.")
    return tables[0]


def _content(path: Path, file: Any, limit: int) -> bytes:
    content = io.BytesIO()
    while block := file.read(2**20):
        content.write(block)
        if content.tell() > limit:
            raise UserError(
                f"{path} unpacks to more than {limit // 2**20:,} MB, the limit for a compressed file of its size. "
                "If it is a table, unpack it and give that."
            )
    return content.getvalue()
