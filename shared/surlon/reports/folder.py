"""The files of results that a training run or a validation leaves."""

from pathlib import Path

import numpy as np
import pandas as pd

from surlon.reports.content import RunSummary
from surlon.reports.csv_files import write_csv
from surlon.reports.page import write_report
from surlon.reports.privacy import write_statement
from surlon.reports.sections import report_sections
from surlon.survival.metrics.table import GLOBAL, site_scope


def baselines_of(summary: RunSummary) -> pd.DataFrame:
    """`time` counts from the origin, and `cumulative_hazard` from the landmark, for a patient whose score is 0."""
    baseline, prediction = summary.baseline, summary.study.prediction
    curves = []
    for index, (landmark, start) in enumerate(zip(prediction.landmarks, prediction.starts, strict=True)):
        followed = (baseline.edges > start) & (baseline.edges <= baseline.follow_up[index])
        curves.append((GLOBAL, landmark, baseline.edges[followed], baseline.cumulative_hazard[index, followed]))
    for site, own in summary.site_figures.items():
        curves += [
            (site_scope(site), c.landmark, np.array(c.time), np.array(c.cumulative_hazard)) for c in own.baseline
        ]
    columns = "scope", "landmark", "time", "cumulative_hazard"
    return pd.concat([pd.DataFrame(dict(zip(columns, curve, strict=True))) for curve in curves], ignore_index=True)


def write_results(out: Path, summary: RunSummary) -> None:
    write_csv(summary.metrics, out / "metrics.csv")
    write_csv(baselines_of(summary), out / "baseline.csv")
    for section in report_sections(summary):
        for file in section.files:
            write_csv(file.frame, out / file.name)
    if summary.privacy:
        write_statement(summary.study, len(summary.sites), out / "privacy.json")
    write_report(summary, out / "report.html", out / "figures")
