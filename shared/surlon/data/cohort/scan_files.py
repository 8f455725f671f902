"""Which files hold each visit's scans."""

import glob
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import MISSING, listed, value_key
from surlon.core.terminal import Watcher
from surlon.data.cohort.visits import Visits
from surlon.data.scans.method import with_method
from surlon.data.scans.preparing import VisitFiles, prepare_scans
from surlon.data.tables.column import Column
from surlon.study.data import PLACEHOLDER
from surlon.study.scans import ScanSettings


@dataclass(frozen=True, eq=False)
class VisitScans:
    index: NDArray[np.int64]
    """Each visit's row in `arrays`; -1 without a scan."""
    names: list[str]
    """Each visit's file name; "" without a scan."""
    arrays: NDArray[np.float32]
    labels: list[str]
    """Each row's patient and visit."""
    fit: NDArray[np.float64]
    """How well each row was registered, from 0 to 1; NaN if it was not."""
    readable: NDArray[np.bool_]
    files: list[VisitFiles]
    """Each row's files."""
    settings: ScanSettings
    """With the method settled."""
    descriptors: NDArray[np.float32] | None
    quality: NDArray[np.float64]
    """(rows, fields of `Quality`)"""

    def in_records(self) -> dict[str, Any]:
        return {"scans": self.arrays, "scan_method": self.settings.prepared_as, "descriptors": self.descriptors}


def read_scans(visits: Visits, settings: ScanSettings, watch: Watcher) -> VisitScans:
    table, findings, place = visits.table, visits.findings, visits.place
    contrasts = list(zip(*(_paths(visits, image) for image in visits.data.images), strict=True))
    scanned = [at for at, paths in enumerate(contrasts) if all(paths)]
    if partial := [at for at, paths in enumerate(contrasts) if any(paths) and not all(paths)]:
        findings.note(f"{place(partial[0])} lacks a contrast. Such visits ({len(partial):,}) count as having no scan.")
    first_use: dict[tuple[str, ...], int] = {}
    if again := [at for at in scanned if first_use.setdefault(contrasts[at], at) != at]:
        findings.note(
            f"{place(again[0])} has the same scan as {place(first_use[contrasts[again[0]]])}. Check such visits "
            f"({len(again):,}): a scan that was taken after its visit shows the future."
        )
    files = [VisitFiles(int(visits.owner[at]), contrasts[at]) for at in scanned]
    settings = with_method(settings, [visit.paths[0] for visit in files])
    prepared = prepare_scans(files, len(visits.data.images), settings, watch)
    by_kind: dict[str, list[int]] = {}
    for row, error in sorted(prepared.errors.items()):
        by_kind.setdefault(error.kind, []).append(row)
    for rows in by_kind.values():
        findings.problem_at_each(rows, lambda row: f"{place(scanned[row])}: {prepared.errors[row]}")
    index = np.full(len(contrasts), -1)
    index[scanned] = np.arange(len(scanned))
    return VisitScans(
        index,
        [paths[0].rpartition(os.sep)[2] for paths in contrasts],
        prepared.arrays,
        [visits.who(at) or f"row {table.rows[visits.rows[at]]}" for at in scanned],
        prepared.fit,
        prepared.readable,
        files,
        settings,
        prepared.descriptors,
        prepared.quality,
    )


def _cells(column: Column) -> list[str]:
    """Names of files are taken as written, but for spaces around them."""
    if column.absent:
        return [""] * len(column.rows)
    codes, values = column.table.spellings(column.name)
    if column.replacements:
        values = [column.replacements.get(value_key(value), value) for value in values]
    values = ["" if value.strip().lower() in MISSING else value.strip().replace("\\", "/") for value in values]
    return [values[code] for code in codes[column.rows].tolist()]


def _paths(visits: Visits, image: str) -> list[str]:
    """One path for each visit, or "" where a cell that it needs is blank."""
    if not PLACEHOLDER.search(image):
        column = visits.column(image)
        folder = f"{column.table.folder}{os.sep}".removeprefix(f".{os.sep}")
        return [cell if not cell or os.path.isabs(cell) else folder + cell for cell in _cells(column)]  # noqa: PTH117
    columns = [visits.column(name) for name in PLACEHOLDER.findall(image)]
    between = PLACEHOLDER.split(image)[::2]
    folder = "" if image.startswith("/") else f"{visits.table.folder}{os.sep}".removeprefix(f".{os.sep}")
    paths, several = [], {}
    for at, cells in enumerate(zip(*map(_cells, columns), strict=True)):
        path = folder + "".join(text + cell for text, cell in zip(between, [*cells, ""], strict=True))
        if "*" in image and all(cells):
            matches = sorted(glob.glob("*".join(map(glob.escape, path.split("*")))))  # noqa: PTH207
            path = matches[0] if matches else path
            if len(matches) > 1:
                several[at] = matches
        paths.append(path if all(cells) else "")
    visits.findings.problem_at_each(
        list(several),
        lambda at: f"{columns[0].place(at)}: several files fit the pattern: {listed(several[at])}. Narrow it.",
    )
    return paths
