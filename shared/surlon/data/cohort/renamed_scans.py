"""Scans that a pattern misses because an id in the table has lost or gained leading zeros."""

import glob
from itertools import product

from surlon.core.spelling import quoted
from surlon.data.cohort.ids import bare
from surlon.data.cohort.scan_files import VisitScans
from surlon.data.cohort.visits import Visits
from surlon.study.data import PLACEHOLDER

_MOST_DIGITS, _MOST_TRIED = 12, 200


def refuse_renamed_scans(visits: Visits, scans: VisitScans) -> None:
    """A few missing scans are left out with a note. These are not missing."""
    found: dict[int, str] = {}
    for image in filter(PLACEHOLDER.search, visits.data.images):
        columns = {name: visits.column(name) for name in PLACEHOLDER.findall(image)}
        for at in scans.visit[scans.failed][:_MOST_TRIED].tolist():
            cells = {name: column.cell(at) for name, column in columns.items()}
            if _files(visits, image, cells):
                continue
            for name, digits in product(cells, range(1, _MOST_DIGITS + 1)):
                other = bare(cells[name]).zfill(digits)
                if other.isdigit() and (files := _files(visits, image, cells | {name: other})):
                    found[at] = (
                        f"{visits.place(at)}: '{columns[name].name}' is {quoted(cells[name])}, and no scan has that "
                        f"name, but {files[0]} has {quoted(other)}. If it is this visit's scan, spell them alike. A "
                        "spreadsheet keeps leading zeros only in a column of text."
                    )
                    break
    visits.findings.problem_at_each(list(found), found.__getitem__)


def _files(visits: Visits, image: str, cells: dict[str, str]) -> list[str]:
    path = PLACEHOLDER.sub(lambda match: cells[match[1]], image)
    return sorted(glob.glob("*".join(map(glob.escape, path.split("*"))), root_dir=visits.table.folder))  # noqa: PTH207
