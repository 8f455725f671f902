"""Which files hold each visit's scans, and what becomes of those that fail."""

import glob
import os
from dataclasses import dataclass
from itertools import groupby
from math import ceil
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from surlon.core.spelling import MISSING, listed, quoted, value_key
from surlon.core.terminal import Watcher
from surlon.data.cohort.visits import Visits
from surlon.data.scans.errors import ScanError
from surlon.data.scans.failures import ANOTHER_PERSON, most_failures
from surlon.data.scans.method import about_the_method, with_method
from surlon.data.scans.preparing import VisitFiles, prepare_scans
from surlon.data.tables.column import Column
from surlon.study.data import PLACEHOLDER
from surlon.study.scans import ScanSettings
from surlon.study.schema import Study


@dataclass(frozen=True, eq=False)
class VisitScans:
    index: NDArray[np.int64]
    """Each visit's row in `arrays`; -1 without a scan, or with one that failed."""
    names: list[str]
    """Each visit's file name; "" without a scan."""
    arrays: NDArray[np.float32]
    labels: list[str]
    """Each row's patient and visit."""
    fit: NDArray[np.float64]
    """How well each row was registered, from 0 to 1; NaN if it was not."""
    readable: NDArray[np.bool_]
    files: list[VisitFiles]
    """Each row's files, failed or not."""
    settings: ScanSettings
    """With the method settled."""
    descriptors: NDArray[np.float32] | None
    quality: NDArray[np.float64]
    """(rows, fields of `Quality`)"""
    visit: NDArray[np.int64]
    """Each row's visit."""
    errors: dict[int, ScanError]
    """Why a row has failed."""
    notes: tuple[str, ...]
    """About the rows that are left out."""

    @property
    def failed(self) -> NDArray[np.bool_]:
        """(rows,)"""
        return self.index[self.visit] < 0

    @property
    def usable_files(self) -> list[VisitFiles]:
        """Of the visits that have a scan in the records, in their order."""
        return [files for row, files in enumerate(self.files) if row not in self.errors]

    def in_records(self) -> dict[str, Any]:
        failed = np.isin(np.arange(len(self.index)), self.visit[self.failed]) if self.errors else None
        return {
            "scans": self.arrays,
            "scan_method": self.settings.prepared_as,
            "descriptors": self.descriptors,
            "scan_failed": failed,
            "scan_failures": self.notes,
        }


def read_scans(
    visits: Visits, study: Study, watch: Watcher, *, to_predict: bool, sites: NDArray[Any] | None
) -> VisitScans:
    """A visit whose scan fails, in any contrast, counts as having none. `sites` has one for each of `visits.ids`."""
    table, findings, place = visits.table, visits.findings, visits.place
    contrasts = list(zip(*(_paths(visits, image) for image in visits.data.images), strict=True))
    scanned = [at for at, paths in enumerate(contrasts) if all(paths)]
    if partial := [at for at, paths in enumerate(contrasts) if any(paths) and not all(paths)]:
        findings.note(f"{place(partial[0])} lacks a contrast. Such visits ({len(partial):,}) count as having no scan.")
    first_use: dict[tuple[str, ...], int] = {}
    if again := [at for at in scanned if first_use.setdefault(contrasts[at], at) != at]:
        findings.note(
            f"{place(again[0])} has the same scan as {place(first_use[contrasts[again[0]]])}. Check such visits "
            f"({len(again):,}): a scan that was taken after its visit would give the model information from the "
            "future."
        )
    files = [VisitFiles(int(visits.owner[at]), contrasts[at]) for at in scanned]
    settings, firsts = study.scans, [next(own).paths[0] for _, own in groupby(files, itemgetter(0))]
    # A site hashes its prepared scans, and BLAS rounds differently on other threads. 0.1.0 hashed them on all.
    with threadpool_limits(None if settings.registration == "single" else 1, "blas"):
        settings = with_method(settings, firsts, by_format=study.is_private)
        prepared = prepare_scans(files, len(visits.data.images), settings, watch)
    if study.scans.is_undecided and (note := about_the_method(settings, len(files))):
        findings.note(note)
    errors = {scanned[row]: error for row, error in sorted(prepared.errors.items())}
    # Leaving these out would make one patient's inputs depend on the others' scans, so they stop the study.
    strays = {scanned[row]: error for row, error in sorted(prepared.strays.items())}
    findings.problem_at_each(list(strays), lambda at: f"{place(at)}: {strays[at]}")
    index = np.full(len(contrasts), -1)
    index[scanned] = np.arange(len(scanned))
    index[[*errors, *strays]] = -1
    notes = []
    # New patients are scored one by one, so one's failure is no reason to refuse another.
    if len(errors) > most_failures(len(scanned), 1 if to_predict else settings.max_failed):
        _refuse(visits, errors, len(scanned), settings)
    elif errors:
        notes = [f"Scan left out: {place(at)}: {error}" for at, error in errors.items()]
        if sites is not None:
            notes += _failing_sites(sites[visits.owner[scanned]], index[scanned] < 0, settings)
        findings.notes += notes
    findings.notes += _doubted_firsts(visits, scanned, errors)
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
        np.array(scanned, np.int64),
        prepared.errors | prepared.strays,
        tuple(notes),
    )


def _refuse(visits: Visits, errors: dict[int, ScanError], scans: int, settings: ScanSettings) -> None:
    if len(errors) < scans:
        visits.findings.problem(
            f"{visits.table.name}: {_too_many(len(errors), scans, settings)}. Correct or replace those below or, to go "
            f"on without them, set max_failed = {ceil(100 * len(errors) / scans) / 100:g}. `surlon check` lists and "
            "shows them."
        )
    elif scans > 1:
        visits.findings.problem(
            f"{visits.table.name}: all {scans:,} scans have failed. Check that their disk is there, and that "
            "[data] image and [scans] suit them."
        )
    by_kind: dict[str, list[int]] = {}
    for at, error in errors.items():
        by_kind.setdefault(error.kind, []).append(at)
    for alike in by_kind.values():
        visits.findings.problem_at_each(alike, lambda at: f"{visits.place(at)}: {errors[at]}")


def _doubted_firsts(visits: Visits, scanned: list[int], errors: dict[int, ScanError]) -> list[str]:
    """A first scan stays whatever follows it, since a landmark must not know of later scans. So the user is told."""
    notes = []
    for patient in sorted({visits.owner[at] for at, error in errors.items() if error.kind == ANOTHER_PERSON}):
        own = np.compress(visits.owner[scanned] == patient, scanned).tolist()
        usable = [at for at in own if at not in errors]
        unlike = sum(errors[at].kind == ANOTHER_PERSON for at in own if at in errors)
        if len(usable) == 1 and unlike > 1:
            notes.append(
                f"{visits.place(usable[0])}: none of the patient's {unlike} later scans matches this one, so it is "
                "most likely the wrong one. If it is, replace or blank it, and the later ones are judged anew."
            )
    return notes


def _failing_sites(site: NDArray[Any], failed: NDArray[np.bool_], settings: ScanSettings) -> list[str]:
    """One table is judged as a whole, but a real hospital is judged by its own scans."""
    names, home, scans = np.unique(site.astype(str), return_inverse=True, return_counts=True)
    failures = np.bincount(home[failed], minlength=len(names))
    return [
        f"Site {quoted(name)}: {_too_many(count, total, settings)}. On its own data it could not approve the study."
        for name, count, total in zip(names.tolist(), failures.tolist(), scans.tolist(), strict=True)
        if count > most_failures(total, settings.max_failed)
    ]


def _too_many(failures: int, scans: int, settings: ScanSettings) -> str:
    return f"{failures:,} of {scans:,} scans failed, more than [scans] max_failed = {settings.max_failed:g} allows"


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
        lambda at: (
            f"{columns[0].place(at)}: several files fit the pattern: {listed(several[at])}. Make [data] image more "
            "specific."
        ),
    )
    return paths
