"""A report as one HTML file that loads nothing and runs nothing."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from surlon.reports.charts import COLOURS, chart_image
from surlon.reports.content import RunSummary, Section
from surlon.reports.sections import report_sections
from surlon.reports.verdict import Verdict, verdict


def write_report(summary: RunSummary, path: Path | str) -> None:
    study, sites = summary.study, len(summary.sites)
    facts = [
        f"{study.model.kind} model",
        f"{sites} sites" if sites > 1 else summary.sites[0],
        f"{summary.flow.patients.max():,} patients",
        "external validation" if summary.tested_on else f"{study.training.strategy} training",
    ]
    found = verdict(study, summary.evaluation)
    found = replace(found, cautions=(*summary.flags, *found.cautions))
    write_page(Path(path), study.name, facts, found, summary.notes, report_sections(summary))


def write_page(
    path: Path, title: str, facts: Iterable[str], found: Verdict, notes: Iterable[str], sections: Iterable[Section]
) -> None:
    environment = Environment(
        loader=PackageLoader("surlon.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(image=chart_image, legend=_legend)
    template = environment.get_template("page.html")
    page = template.render(title=title, facts=facts, verdict=found, notes=list(notes), sections=list(sections))
    path.write_text(page, encoding="utf-8")


def _legend(section: Section) -> dict[str, str]:
    return {each.label: COLOURS[each.colour] for chart in section.charts for each in chart.series if each.label}
