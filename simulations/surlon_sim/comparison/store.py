"""The finished cells of a comparison, so that an interrupted one resumes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from surlon.core.errors import UserError
from surlon.core.files import locked, write_atomically
from surlon_sim.comparison.cells import CellResult

FORMAT_VERSION = 1
_CELLS = f"cells-v{FORMAT_VERSION}"


@dataclass(frozen=True)
class Store:
    folder: Path | None

    def find(self, key: str) -> CellResult | None:
        if self.folder is not None:
            # A damaged cell is simply run again.
            with suppress(FileNotFoundError, ValueError):
                return CellResult.model_validate_json((self.folder / f"{key}.json").read_bytes())
        return None

    def keep(self, result: CellResult) -> None:
        """A failure is not kept, because its cause may lie outside the cell, as a missing library does."""
        if self.folder is not None and result.failure is None:
            write_atomically(self.folder / f"{result.key}.json", result.model_dump_json())


@contextmanager
def open_store(out: Path | None) -> Iterator[Store]:
    if out is None:
        yield Store(None)
        return
    if out.exists() and not (out / _CELLS).is_dir() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists, and is not a comparison that can resume. Give --out a new folder.")
    (out / _CELLS).mkdir(parents=True, exist_ok=True)
    with locked(out / _CELLS, f"Another comparison is running in {out}. Wait for it, or give --out a new folder."):
        yield Store(out / _CELLS)
