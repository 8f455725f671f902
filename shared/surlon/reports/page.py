"""A report as one HTML file that loads nothing and runs nothing."""

from collections.abc import Iterable
from pathlib import Path

from surlon.reports.content import RunSummary, Section
from surlon.reports.figures import draw_figures
from surlon.reports.sections import Contents, terms
from surlon.reports.templates import templates
from surlon.reports.verdict import Verdict
from surlon.study.schema import Study


def write_report(
    summary: RunSummary, path: Path | str, figures: Path | None = None, contents: Contents | None = None
) -> None:
    study, sites = summary.study, len(summary.sites)
    facts = [
        f"{study.model.kind} model",
        f"{sites} sites" if sites > 1 else summary.sites[0],
        f"{summary.flow.patients.max():,} patients",
        "external validation" if summary.tested_on else _how_trained(study),
    ]
    (sections, found), notes = contents or Contents.of(summary), (terms(study), *summary.notes)
    write_page(Path(path), study.name, facts, found, notes, sections, figures)


def _how_trained(study: Study) -> str:
    strategy = study.training.strategy
    return "trained on the pooled likelihood" if strategy == "exact" else f"trained by {strategy}"


def write_page(
    path: Path,
    title: str,
    facts: Iterable[str],
    found: Verdict,
    notes: Iterable[str],
    sections: Iterable[Section],
    figures: Path | None = None,
) -> None:
    """With `figures`, a folder beside the page, each chart is also written there."""
    sections = list(sections)
    parts = list(zip(sections, draw_figures(sections, figures), strict=True))
    template = templates().get_template("page.html")
    page = template.render(title=title, facts=facts, verdict=found, notes=list(notes), parts=parts, folder=figures)
    path.write_text(page, encoding="utf-8")
