"""A BIDS or Clinica CAPS folder as a table with one row a session."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from surlon.core.errors import UserError
from surlon.core.spelling import column_key, listed, quoted, tidy
from surlon.data.tables.bids_scans import named_exactly, scans_named, suffix_of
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
    legacy: bool = False,
) -> Table:
    """One row a session. A wanted name such as `T1w` becomes a column of those scans.

    `clinical` is the BIDS folder that holds the tables of a CAPS folder. `legacy` reads as release 0.1.0 did.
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
    first_rows = {row[PARTICIPANT]: number for number, row in reversed(listing)}
    for number, row in () if legacy else listing:
        if row[PARTICIPANT] and number != (first := first_rows[row[PARTICIPANT]]):
            raise UserError(
                f"{(clinical or folder) / PARTICIPANTS_FILE}, row {number}: patient {quoted(row[PARTICIPANT])} is also "
                f"in row {first}. The table of patients has one row each: put the values of both in one."
            )
    rows: list[_Row] = []
    places: list[tuple[str, int]] = []
    files: list[list[str]] = []
    without_row: dict[int, str] = {}
    without_sheet: dict[int, str] = {}
    without_folder: list[str] = []
    for subject in sorted(scans | tables):
        home = scans.get(subject, subject)
        sheet = (clinical or folder).joinpath(tables.get(subject, subject), f"{subject}_sessions.tsv")
        sessions = [
            ("ses-" + row[SESSION].removeprefix("ses-"), (str(sheet), number), row)
            for number, row in rows_of(sheet, SESSION)
        ]
        has_sheet = sheet.exists()
        present = {name for name in _names_in(f"{folder}/{home}", folders=True) if name.startswith("ses-")}
        unlisted = sorted(present - {label for label, _, _ in sessions})
        homeless = {label: place for label, place, _ in sessions if label not in present} if present else {}
        for at, label in enumerate(unlisted if has_sheet else (), start=len(rows) + len(sessions)):
            twin = next((other for other in homeless if _label_key(other) == _label_key(label)), None)
            without_row[at] = f"{folder / home / label} has no row in {sheet}. {_remedy(twin, homeless)}"
            if twin and not legacy:
                findings.problem(without_row[at])
                del homeless[twin]
        without_folder += [f"{quoted(label)} in {file}, row {number}" for label, (file, number) in homeless.items()]
        sessions += [(label, (str(folder / home / label), -1), {}) for label in unlisted]
        for label, place, row in sessions or [("", (str(folder / home), -1), {})]:
            month = re.fullmatch(r"ses-M(\d+)", label, re.IGNORECASE)
            own = {SESSION_MONTH: month[1]} if month else {}
            header.update(dict.fromkeys(own))
            if not has_sheet:
                without_sheet[len(rows)] = f"{place[0]} has no row, because {sheet} is missing. Add that file."
            rows.append(own | participants.get(subject, {}) | row | {PARTICIPANT: subject, SESSION: label})
            places.append(place)
            files.append(_scans_in(folder, f"{home}/{label}".rstrip("/")))

    if len(without_sheet) < len(rows):
        without_row |= without_sheet
    if unsaid := [why for why in without_row.values() if why not in findings.problems]:
        findings.note(f"{unsaid[0]} Sessions without a row ({len(unsaid):,}) have no values but their scans.")
    if without_folder:
        findings.note(
            f"The session {without_folder[0]} has no folder in {folder}. Such sessions ({len(without_folder):,}) are "
            "visits without a scan."
        )
    suffixes = sorted({suffix_of(path) for paths in files for path in paths})
    titles = set(map(column_key, header))
    cells = {}
    for name in [*filter(str.strip, header), *suffixes] if wanted is None else wanted:
        if column_key(name) in titles:
            cells[name] = pa.array([row.get(column_key(name)) or None for row in rows], pa.string())
        elif any(found := scans_named(name, folder, named_exactly(name, files) if legacy else files, findings)):
            cells[name] = pa.array(found, pa.string())
    numbers = np.array([number for _, number in places])
    sources = [file for file, _ in places]
    return Table(str(folder), [*header, *suffixes], cells, numbers, folder, sources, unlisted=without_row)


def _remedy(twin: str | None, homeless: dict[str, tuple[str, int]]) -> str:
    """For a folder without a row. `homeless` has the place of each row without a folder."""
    if twin:
        return f"Its row {homeless[twin][1]} has {quoted(twin)}, which has no folder. Spell them alike."
    return f"Add one, or correct the label of a row without a folder: {listed(homeless)}." if homeless else "Add one."


def _label_key(label: str) -> str:
    """`ses-M012`, `ses-m12` and `ses-12` are meant alike."""
    return re.sub(r"(?<![0-9])0+(?=[0-9])|[\W_]|m(?=[0-9])", "", label.lower())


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
