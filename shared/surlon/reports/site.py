"""A hospital's own report at the end of a study. It is made from the site's patients, and stays at the site."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from lifelines.statistics import multivariate_logrank_test
from numpy.typing import NDArray

from surlon.core.wording import p_value_text
from surlon.data.cohort.roles import Selection
from surlon.estimation.cohort_flow import cohort_flow
from surlon.estimation.evaluation import evaluate_held_out, exact_workspace
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import shared_grid
from surlon.questions.scored_cohorts import ScoredCohort, scored_cohorts
from surlon.reports import sections
from surlon.reports.content import Section, Series, Table, spread
from surlon.reports.csv_files import write_csv
from surlon.reports.decisions import decision_sections
from surlon.reports.page import write_page
from surlon.reports.subgroups import subgroup_sections
from surlon.reports.verdict import verdict
from surlon.survival.grid import snap
from surlon.survival.metrics.groups import quantile_labels
from surlon.survival.metrics.life_table import aalen_johansen, table_columns, tabulate
from surlon.survival.metrics.results import RISK_TIERS
from surlon.survival.metrics.table import GLOBAL, metrics_frame
from surlon.survival.outcome import Outcome

THIS_SITE = "this site"
_CURVE_POINTS = 241


def write_site_report(workspace: Workspace, model: FittedModel, folder: Path) -> None:
    """Write report.html and its tables: the final model on this site's test patients, or on all if it saw them all."""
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
        *decision_sections(study, evaluation),
        *subgroup_sections(evaluation),
        sections.cohort(cohort_flow(site.ask, study)),
    ]
    note = "This page shows groups of any size, without noise. Keep it at the site."
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(metrics_frame(None, {THIS_SITE: evaluation} | evaluation.subgroups), folder / "metrics.csv")
    for file in (file for part in parts for file in part.files):
        write_csv(file.frame.replace({"scope": {GLOBAL: THIS_SITE}}), folder / file.name)
    write_page(
        folder / "report.html",
        study.name,
        [f"{study.model.kind} model", "this site alone"],
        found,
        [note, sections.terms(study)],
        parts,
        folder / "figures",
    )


def _risk_groups(site: Workspace, cohorts: list[ScoredCohort | None]) -> Iterator[Section]:
    study, prediction, competing = site.study, site.study.prediction, site.study.data.has_competing
    charts, rows = [], []
    for landmark, start, cohort in zip(prediction.landmarks, prediction.starts, cohorts, strict=True):
        if cohort is None:
            continue
        outcome = cohort.outcome.since(start)
        marker = cohort.log_hazard(prediction.horizons[-1]) if competing else cohort.forecast.score
        _, rank, tied = np.unique(snap(marker), return_inverse=True, return_counts=True)
        tier = quantile_labels(tied.astype(np.float64), len(RISK_TIERS))[rank]
        series = [_curve(outcome.take(tier == each), each) for each in np.unique(tier)]
        charts.append(sections.survival_chart(study, landmark, series))
        sizes = [f"{outcome.event[tier == each].sum()} of {(tier == each).sum()}" for each in range(len(RISK_TIERS))]
        p_value = log_rank_p(outcome, tier)
        test = "no estimate" if np.isnan(p_value) else f"p {p_value_text(p_value, '= ')}"
        rows.append((f"{landmark:g}", *sizes, test))
    if charts:
        text = f"What happened to the patients, in thirds by risk ({sections.observed_by(study)})."
        text += (
            " The table counts events." + " Its log-rank test compares the event's cause-specific hazards." * competing
        )
        yield Section(
            title=f"{'Cumulative incidence' if competing else 'Survival'} by risk group",
            text=(text,),
            charts=tuple(spread(charts)),
            tables=(Table(header=("Landmark", *RISK_TIERS, "Log-rank test"), rows=tuple(rows)),),
        )


def _curve(outcome: Outcome, tier: int) -> Series:
    """The event's cumulative incidence where another competes, and otherwise survival."""
    edges, competing = np.unique(outcome.time), outcome.competing is not None
    columns = table_columns(competing=competing, entry=outcome.entry is not None)
    table = torch.from_numpy(tabulate(outcome, edges, 0, 1, columns)[0]).double()
    times = snap(np.linspace(0, edges[-1], _CURVE_POINTS))
    risk = np.append(0, aalen_johansen(table).numpy())[np.searchsorted(edges, times, side="right")]
    shown, colour = risk if competing else 1 - risk, sections.TIER_COLOURS[tier]
    return Series(x=times.tolist(), y=shown.tolist(), colour=colour, style="steps", label=RISK_TIERS[tier])


def log_rank_p(outcome: Outcome, group: NDArray[np.int64]) -> float:
    """Of the groups having one hazard of the event. NaN if they cannot be compared."""
    if len(np.unique(group)) < 2 or not (outcome.event & (outcome.time < outcome.time.max())).any():
        return np.nan
    # lifelines' test takes no entry times. A row of weight −1 keeps a patient out of the risk set until theirs.
    late = outcome.enters_after(0)
    entries = np.empty(0) if outcome.entry is None else outcome.entry[late]
    times, events = np.append(outcome.time, entries), np.append(outcome.event, np.zeros(len(entries), bool))
    weights = np.append(np.ones(len(group)), -np.ones(len(entries)))
    return float(multivariate_logrank_test(times, np.append(group, group[late]), events, weights=weights).p_value)
