"""A check as one page that loads nothing and runs nothing, with its pictures also as files."""

import base64
from pathlib import Path

from surlon.core.errors import UserError
from surlon.reports.check_plots import quality_plot, survival_plot
from surlon.reports.contact_sheet import contact_sheet, sheet_caption
from surlon.reports.csv_files import write_csv
from surlon.reports.templates import templates
from surlon.workflows.check import CheckedData
from surlon.workflows.cohort_summary import has_outcomes
from surlon.workflows.scan_quality import OUTLYING

PAGE, PLOT, INCIDENCE, SHEET = "check.html", "kaplan-meier.png", "cumulative-incidence.png", "contact-sheet.png"
QUALITY_TABLE, QUALITY_PLOT = "scan-quality.csv", "scan-quality.png"
_BESIDE_THE_PAGE = (PLOT, INCIDENCE, SHEET, QUALITY_TABLE, QUALITY_PLOT)
_MEASURES = (
    f"One mark for each scan. An outlier is over {OUTLYING:g} robust standard deviations from the median of all sites' "
    f"usable scans, and stays in the study. {QUALITY_TABLE} has every scan's figures."
)


def write_check(found: CheckedData, folder: Path) -> list[Path]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    page = folder / PAGE
    if not page.exists() and any((folder / name).exists() for name in _BESIDE_THE_PAGE):
        raise UserError(f"{folder} holds files that are not from a check. Name another folder.")
    # An earlier check's files would pass for this one's.
    for name in (*_BESIDE_THE_PAGE, PAGE):
        (folder / name).unlink(missing_ok=True)
    page.touch(mode=0o600)
    pictures, tables = [], []
    if found.records and has_outcomes(found.records):
        data = found.study.data
        name, title = (INCIDENCE, "Aalen-Johansen curves") if data.has_competing else (PLOT, "Kaplan-Meier curves")
        caption = "Patients count as at risk only after their entry." if data.entry else ""
        caption += "Follow-up ends at a patient's first event, or at their first gap." if data.stop else ""
        pictures.append((name, title, caption, survival_plot(found.study, found.records)))
    if quality := found.quality:
        tables.append(folder / QUALITY_TABLE)
        tables[0].touch(mode=0o600)
        write_csv(quality.frame(), tables[0])
        if quality.values:
            pictures.append((QUALITY_PLOT, "The scans' measures", _MEASURES, quality_plot(quality)))
        pictures.append((SHEET, "Contact sheet", sheet_caption(quality), contact_sheet(quality)))
    figures = []
    for name, title, caption, picture in pictures:
        (folder / name).touch(mode=0o600)
        picture.save(folder / name, compress_level=3)
        figures.append((title, caption, base64.b64encode((folder / name).read_bytes()).decode()))
    page.write_text(templates().get_template(PAGE).render(check=found, figures=figures), encoding="utf-8")
    return [page, *tables, *(folder / name for name, *_ in pictures)]
