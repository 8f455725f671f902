"""A BIDS or Clinica CAPS folder as a table with one row a session."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from surlon.core.errors import UserError
from surlon.core.spelling import column_key, listed, tidy
from surlon.data.tables.findings import Findings
from surlon.data.tables.reading import read_table
from surlon.data.tables.table import Table
from surlon.study.data import TableFormat

PARTICIPANT, SESSION, SESSION_MONTH = "participant_id", "session_id", "session_month"
PARTICIPANTS_FILE = "participants.tsv"
_SCAN = re.compile(r"sub-.+\.nii(\.gz)?")
_Row = dict[str, str]


def read_bids(
    folder: Path,
    clinical: Path | None,
    wanted: Sequence[str] | None,
    form: TableFormat,
    findings: Findings,
    *,
    with_participants: bool = True,
) -> Table:
    """One row a session. A wanted name such as `T1w` becomes a column of those scans.

    `clinical` is the BIDS folder that holds the tables of a CAPS folder.
    """
    scans, tables = _subjects(folder), _subjects(clinical or folder)
    if not scans:
        raise UserError(
            f"{folder} has no sub-* folders, so it is neither BIDS nor CAPS. Give a table, or the top folder."
        )
    header = dict.fromkeys([PARTICIPANT, SESSION])

    def rows_of(path: Path, key: str) -> list[tuple[int, _Row]]:
        if not path.exists():
            return []
        table = read_table(path, None if wanted is None else [key, *wanted], form, findings)
        header.update(dict.fromkeys(table.header))
        cells = {column_key(name): table.text(name).to_pylist() for name in table.cells}
        if key not in cells:
            raise UserError(f"{path} has no column '{key}', which BIDS requires. Add it.")
        return [
            (int(row), {name: tidy(values[at] or "") for name, values in cells.items()})
            for at, row in enumerate(table.rows)
        ]

    listing = rows_of((clinical or folder) / PARTICIPANTS_FILE, PARTICIPANT) if with_participants else []
    participants = {row[PARTICIPANT]: row for _, row in listing}
    rows: list[_Row] = []
    places: list[tuple[str, int]] = []
    files: list[list[str]] = []
    for subject in sorted(scans | tables):
        home = scans.get(subject, subject)
        sheet = (clinical or folder).joinpath(tables.get(subject, subject), f"{subject}_sessions.tsv")
        sessions = [
            ("ses-" + row[SESSION].removeprefix("ses-"), (str(sheet), number), row)
            for number, row in rows_of(sheet, SESSION)
        ]
        present = {name for name in _names_in(f"{folder}/{home}", folders=True) if name.startswith("ses-")}
        unlisted = sorted(present - {label for label, _, _ in sessions})
        sessions += [(label, (str(folder / home / label), -1), {}) for label in unlisted]
        for label, place, row in sessions or [("", (str(folder / home), -1), {})]:
            month = re.fullmatch(r"ses-M(\d+)", label, re.IGNORECASE)
            own = {SESSION_MONTH: month[1]} if month else {}
            header.update(dict.fromkeys(own))
            rows.append(own | participants.get(subject, {}) | row | {PARTICIPANT: subject, SESSION: label})
            places.append(place)
            files.append(_scans_in(folder, f"{home}/{label}".rstrip("/")))

    suffixes = sorted({_parts(path)[-1] for paths in files for path in paths})
    titles = set(map(column_key, header))
    cells = {}
    for name in [*filter(str.strip, header), *suffixes] if wanted is None else wanted:
        if column_key(name) in titles:
            cells[name] = pa.array([row.get(column_key(name)) or None for row in rows], pa.string())
        elif any(found := _scans_named(name, folder, files, findings)):
            cells[name] = pa.array(found, pa.string())
    numbers = np.array([number for _, number in places])
    return Table(str(folder), [*header, *suffixes], cells, numbers, folder, [file for file, _ in places])


def _names_in(folder: str, *, folders: bool) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir() == folders)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return []
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}. Every subject's folders must be readable.") from error


def _subjects(folder: Path) -> dict[str, str]:
    """Each subject's folder. Like the paths of scans it is relative, and text, because pathlib is slow."""
    root = "subjects/" if (folder / "subjects").is_dir() else ""
    return {name: root + name for name in _names_in(f"{folder}/{root}", folders=True) if name.startswith("sub-")}


def _scans_in(folder: Path, session: str) -> list[str]:
    return [
        f"{session}/{kind}/{name}"
        for kind in _names_in(f"{folder}/{session}", folders=True)
        for name in _names_in(f"{folder}/{session}/{kind}", folders=False)
        if _SCAN.fullmatch(name)
    ]


def _parts(path: str) -> list[str]:
    return path.rpartition("/")[2].partition(".nii")[0].split("_")


def _scans_named(name: str, folder: Path, files: list[list[str]], findings: Findings) -> list[str | None]:
    """Each session's scan with this suffix. Entities may come before it, as in `run-2_T1w`."""
    *entities, suffix = name.lower().split("_")
    matches = []
    for paths in files:
        alike = [
            path
            for path in paths
            if _parts(path)[-1].lower() == suffix and set(entities) <= set(map(str.lower, _parts(path)))
        ]
        # Clinica writes each scan twice, cropped and not.
        matches.append([path for path in alike if "desc-Crop" in _parts(path)] or alike)
    findings.problem_at_each(
        [at for at, alike in enumerate(matches) if len(alike) > 1],
        lambda at: (
            f"{(folder / matches[at][0]).parent} has several {name} scans: "
            f"{listed(Path(path).name for path in matches[at])}. "
            f'Keep one, or name an entity in [data] image, as in "run-1_{name}".'
        ),
    )
    return [alike[0] if alike else None for alike in matches]
