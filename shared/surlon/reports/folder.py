"""The files of results that a training run or a validation leaves."""

from pathlib import Path

from surlon.reports.baselines import baselines_of
from surlon.reports.content import RunSummary
from surlon.reports.csv_files import write_csv
from surlon.reports.model_card import write_model_card
from surlon.reports.page import write_report
from surlon.reports.privacy import write_statement
from surlon.reports.sections import Contents


def write_results(out: Path, summary: RunSummary) -> None:
    write_csv(summary.metrics, out / "metrics.csv")
    write_csv(baselines_of(summary), out / "baseline.csv")
    contents = Contents.of(summary)
    for section in contents.sections:
        for file in section.files:
            write_csv(file.frame, out / file.name)
    if summary.privacy:
        write_statement(summary.study, len(summary.sites), out / "privacy.json")
    write_model_card(summary, out / "model_card.md", contents)
    write_report(summary, out / "report.html", out / "figures", contents)
