"""A check as one page that loads nothing and runs nothing, with its pictures also as files."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from surlon.core.errors import UserError
from surlon.reports.contact_sheet import MOST_VISITS, contact_sheet, survival_plot
from surlon.workflows.check import CheckedData
from surlon.workflows.cohort_summary import has_outcomes

PAGE, PLOT, SHEET = "check.html", "kaplan-meier.png", "contact-sheet.png"


def write_check(found: CheckedData, folder: Path) -> list[Path]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    page = folder / PAGE
    if not page.exists() and any((folder / name).exists() for name in (PLOT, SHEET)):
        raise UserError(f"{folder} holds pictures that are not from a check. Name another folder.")
    # An earlier check's pictures would pass for this one's.
    for name in (PLOT, SHEET, PAGE):
        (folder / name).unlink(missing_ok=True)
    page.touch(mode=0o600)
    pictures = []
    if found.records and has_outcomes(found.records):
        pictures.append((PLOT, "Kaplan-Meier curves", "", survival_plot(found.study, found.records)))
    if found.scans and found.scans.readable.any():
        caption = (
            f"Up to {MOST_VISITS} visits as the model gets them, with failed registrations first. "
            "In a volume, the patient's left is on the left."
        )
        pictures.append((SHEET, "Scans", caption, contact_sheet(found.study, found.scans)))
    figures = []
    for name, title, caption, picture in pictures:
        (folder / name).touch(mode=0o600)
        picture.save(folder / name, compress_level=3)
        figures.append((title, caption, base64.b64encode((folder / name).read_bytes()).decode()))
    environment = Environment(loader=PackageLoader("surlon.reports", "."), autoescape=True, undefined=StrictUndefined)
    page.write_text(environment.get_template(PAGE).render(check=found, figures=figures), encoding="utf-8")
    return [page, *(folder / name for name, *_ in pictures)]
