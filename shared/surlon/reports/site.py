"""A hospital's own report at the end of a study. It is made from the site's patients, and stays at the site."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from lifelines import KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test

from surlon.data.cohort.roles import Selection
from surlon.estimation.cohort_flow import cohort_flow
from surlon.estimation.evaluation import evaluate_held_out, exact_workspace
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.questions.evaluation import ScoredCohort, scored_cohorts
from surlon.questions.follow_up import shared_grid
from surlon.reports import sections
from surlon.reports.content import Section, Series, Table, spread
from surlon.reports.csv_files import write_csv
from surlon.reports.page import write_page
from surlon.reports.verdict import verdict
from surlon.survival.grid import snap
from surlon.survival.metrics.groups import quantile_labels
from surlon.survival.metrics.results import RISK_TIERS
from surlon.survival.metrics.table import metrics_frame

THIS_SITE = "this site"
_CURVE_POINTS = 241


def write_site_report(workspace: Workspace, model: FittedModel, folder: Path) -> None:
    """Write report.html and metrics.csv: the final model on this site's test patients, or on all if it saw them all."""
    site = exact_workspace(workspace.study, workspace.records, workspace.device)
    study = site.study
    held_out = study.held_out_folds == 1
    selection = Selection(role="test" if held_out else "all")
    evaluation = evaluate_held_out(site.ask, study, model, selection, shared_grid(site.ask, study))
    found = verdict(study, evaluation)
    who = "This site's test patients, who took no part in training."
    if not held_out:
        who = "The final model was trained on these same patients, so the figures flatter it."
        found = replace(found, cautions=(who, *found.cautions))
    parts = [
        sections.performance(study, evaluation, who),
        *_risk_groups(site, scored_cohorts(site, model, selection)),
        *([sections.calibration(study, evaluation)] if evaluation.calibration else []),
        sections.cohort(cohort_flow(site.ask, study)),
    ]
    note = "This page shows groups of any size, without noise. Keep it at the site."
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(metrics_frame(None, {THIS_SITE: evaluation}), folder / "metrics.csv")
    write_page(
        folder / "report.html", study.name, [f"{study.model.kind} model", "this site alone"], found, [note], parts
    )


def _risk_groups(site: Workspace, cohorts: list[ScoredCohort | None]) -> Iterator[Section]:
    prediction = site.study.prediction
    charts, rows = [], []
    for landmark, start, cohort in zip(prediction.landmarks, prediction.starts, cohorts, strict=True):
        if cohort is None:
            continue
        elapsed, event = cohort.outcome.since(start)
        _, rank, tied = np.unique(snap(cohort.forecast.score), return_inverse=True, return_counts=True)
        tier = quantile_labels(tied.astype(np.float64), len(RISK_TIERS))[rank]
        series = []
        for each in np.unique(tier):
            members = tier == each
            times = snap(np.linspace(0, elapsed[members].max(), _CURVE_POINTS))
            survival = KaplanMeierFitter().fit(elapsed[members], event[members]).survival_function_at_times(times)
            colour, label = sections.TIER_COLOURS[each], RISK_TIERS[each]
            series.append(Series(x=times.tolist(), y=survival.tolist(), colour=colour, style="steps", label=label))
        charts.append(sections.survival_chart(site.study, landmark, series))
        sizes = [f"{event[tier == each].sum()} of {(tier == each).sum()}" for each in range(len(RISK_TIERS))]
        test = "no estimate"
        if len(series) > 1 and (event & (elapsed < elapsed.max())).any():
            p_value = multivariate_logrank_test(elapsed, tier, event).p_value
            test = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
        rows.append((f"{landmark:g}", *sizes, test))
    if charts:
        yield Section(
            title="Survival by risk group",
            text=("What happened to the patients, in thirds by risk score (Kaplan-Meier). The table counts events.",),
            charts=tuple(spread(charts)),
            tables=(Table(header=("Landmark", *RISK_TIERS, "Log-rank test"), rows=tuple(rows)),),
        )
