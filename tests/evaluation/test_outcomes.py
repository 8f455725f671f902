"""Competing events and delayed entry: against R, against the patients themselves, and against the whole cohort."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from benchmarks.evaluation import values
from benchmarks.known_outcomes import outcome_cohort, outcome_model, outcome_study
from benchmarks.known_risk import evaluate_everyone, records_of, split, summed
from in_r import in_r
from surlon.data.cohort.roles import Selection
from surlon.estimation.evaluation import evaluate_held_out
from surlon.features.workspace import Workspace
from surlon.questions.follow_up import shared_grid
from surlon.reports.site import log_rank_p, write_site_report
from surlon.survival.metrics import discrimination
from surlon.survival.metrics.folds import combine
from surlon.survival.metrics.intervals import jackknife
from surlon.survival.metrics.life_table import outcomes_at, tabulate

BOTH = {"competing": True, "entry": True}


def in_months(records):
    entry = None if records.entry is None else np.floor(records.entry)
    return replace(records, time=np.ceil(records.time), entry=entry)


def frame_of(records, model):
    entry = 0 if records.entry is None else records.entry
    risk = model.forecast(records, 0).risk(np.array([24.0]))[:, 0]
    return pd.DataFrame(
        {"entry": entry, "time": records.time, "status": records.event + 2 * records.competing, "risk": risk}
    )


def test_tied_times_against_r():
    cohorts, found = {}, {}
    for name, entry in (("d", False), ("late", True)):
        model = outcome_model(outcome_study(1, competing=True, entry=entry), effect=1.4)
        records = in_months(outcome_cohort(300, 0, competing=True, entry=entry))
        cohorts[name], found[name] = (
            frame_of(records, model),
            evaluate_everyone(model, split(records, np.arange(300) % 3)),
        )
    untied = outcome_cohort(150, 1, **BOTH)
    cohorts["untied"] = frame_of(untied, model).assign(group=untied.categorical[:, 1])
    expected = in_r(
        """
        at <- Score(list(m = d$risk), Hist(time, status) ~ 1, d, times = 24, cause = 1)
        g <- prodlim(Hist(time, status > 0) ~ 1, d, reverse = TRUE)
        d$w <- ifelse(d$time > 24, 1, d$status > 0) / predict(g, times = 0:24)[pmin(d$time, 25)]
        line <- glm(I(status == 1 & time <= 24) ~ log(-log(1 - risk)), quasibinomial("cloglog"), d, weights = w)
        curve <- summary(survfit(Surv(entry, time, factor(status)) ~ 1, late, id = seq_len(nrow(late))), times = 24)
        pairs <- concordance(Surv(entry, ifelse(status == 2, 1e9, time), status == 1) ~ risk, late, reverse = TRUE)
        list(auc = at$AUC$score$AUC, brier = at$Brier$score$Brier[2], calibration_slope = coef(line)[[2]],
             risks = c(curve$pstate)[2:3], errors = c(curve$std.err)[2:3], c = pairs$concordance,
             log_rank = summary(coxph(Surv(entry, time, status == 1) ~ factor(group), untied))$sctest[[3]])
        """,
        ("survival", "prodlim", "riskRegression"),
        **cohorts,
    )
    for metric in ("auc", "brier", "calibration_slope"):
        assert found["d"].find(metric, 0, 24).value == pytest.approx(expected[metric], abs=1e-5), metric
    rows = [found["late"].find(metric, 0, 24) for metric in ("observed_risk", "observed_competing_risk")]
    assert [row.value for row in rows] == pytest.approx(expected["risks"])
    assert [row.standard_error for row in rows] == pytest.approx(expected["errors"], rel=0.02)
    assert found["late"].find("harrell_c", 0).value == pytest.approx(expected["c"])
    assert log_rank_p(untied.outcome, untied.categorical[:, 1]) == pytest.approx(expected["log_rank"])


def test_weights_for_entry_against_a_loop_over_patients():
    model, records = outcome_model(outcome_study(1, **BOTH), effect=1.4), in_months(outcome_cohort(120, 2, **BOTH))
    entry, time, status, risk = frame_of(records, model).to_numpy().T
    months = np.arange(1, 25)
    at_risk = (entry[:, None] < months) & (months <= time[:, None])
    free = np.append(1, np.cumprod(1 - ((time[:, None] == months) & (status[:, None] > 0)).sum(0) / at_risk.sum(0)))
    each = free[:-1] / at_risk.sum(0)
    ended, survives = (time <= 24) & (status > 0), (entry < 24) & (time > 24)
    weight = np.where(ended, each[np.minimum(time, 24).astype(int) - 1], survives * free[-1] / survives.sum())
    case, competing_risk = ended & (status == 1), 1 - risk - model.forecast(records, 0).survival(np.array([24.0]))[:, 0]
    concordant = comparable = 0
    for i in np.flatnonzero(case):
        month = int(time[i]) - 1
        ruled_out = (status == 2) & (time <= time[i])
        other = np.where(ruled_out, weight, (at_risk[:, month] & ~((time == time[i]) & (status == 1))) * each[month])
        concordant, comparable = concordant + weight[i] * other @ (risk < risk[i]), comparable + weight[i] * other.sum()
    expected = {
        "auc": roc_auc_score(case, risk, sample_weight=weight),
        "brier": weight @ (case - risk) ** 2,
        "uno_c": concordant / comparable,
        "observed_over_expected": weight @ case / (weight @ risk),
        "competing_observed_over_expected": weight @ (ended & (status == 2)) / (weight @ competing_risk),
    }
    found = values(evaluate_everyone(model, split(records, np.arange(120) % 2)))
    assert {metric: found[metric, 0, 24] for metric in expected} == pytest.approx(expected)


def test_late_entrants_give_the_whole_cohorts_figures():
    def evaluation(entry, censoring):
        study = outcome_study(
            competing=True, entry=entry, prediction={"time_step": 0.125}, evaluation={"thresholds": [0.3]}
        )
        return evaluate_everyone(
            outcome_model(study), outcome_cohort(30_000, 3, competing=True, entry=entry, censoring=censoring)
        )

    seen, whole = evaluation(True, 1 / 90), evaluation(False, 1e-9)
    for row, truth in zip(seen.estimates + seen.decisions, whole.estimates + whole.decisions, strict=True):
        if row.metric not in ("harrell_c", "antolini_c", "calibration_error"):
            assert abs(row.value - truth.value) < 3 * np.hypot(row.standard_error, truth.standard_error), row.metric
    assert seen.find("calibration_error", 0, 24).lower == 0
    assert seen.find("calibration_slope", 0, 24).lower < 1 < seen.find("calibration_slope", 0, 24).upper


def test_errors_with_entry_agree_with_resampling_patients():
    records, edges = in_months(outcome_cohort(500, 4, **BOTH)), np.arange(1.0, 26)
    group = np.digitize(records.numeric[:, 0], np.linspace(-1.5, 1.5, 9))

    def table(rows):
        return torch.from_numpy(tabulate(records.outcome.take(rows), edges, group[rows], 10, 4)).double()

    def auc(counts):
        return discrimination.cumulative_dynamic_auc(outcomes_at(counts, 23))

    again = [auc(table(rows)).item() for rows in np.random.default_rng(0).integers(500, size=(600, 500))]
    assert jackknife(auc, table(np.arange(500)))[1] == pytest.approx(np.std(again), rel=0.1)


def test_one_causes_view_censors_the_other():
    study, records = outcome_study(competing=True), outcome_cohort(200, 5, competing=True)
    plain, ask = outcome_model(outcome_study()), summed(study, [records])
    found = evaluate_held_out(ask, study, plain, Selection(role="all", cause="competing"), shared_grid(ask, study))
    assert found == evaluate_everyone(plain, replace(records, event=records.competing, competing=None))


def test_a_risk_set_that_dies_out_before_others_enter_gives_no_estimate():
    records = outcome_cohort(40, 0, entry=True)
    records = replace(records, entry=np.append(0, np.full(39, 5.0)), time=np.append(2, records.time[1:] + 5))
    row = evaluate_everyone(outcome_model(outcome_study(entry=True)), replace(records, event=np.arange(40) % 2 == 0))
    assert "before others entered" in row.find("observed_risk", 0, 24).note


@given(
    st.lists(
        st.tuples(
            *map(st.sampled_from, ([-9, 0, 0.5, 9], [0, 0, 3, 12, 25], [1, 3, 12, 24, 70], [0, 1, 2], [-1, 0, 1]))
        ),
        min_size=1,
        max_size=25,
    ),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_awkward_cohorts_give_a_finite_figure_or_a_reason(patients, min_cell, competing):
    x, entry, stay, status, sex = np.array(patients, float).T
    tables = {
        "evaluation": {"thresholds": [0.3], "subgroups": ["sex"]},
        "prediction": {"horizons": [12, 24], "time_step": 1},
    }
    records = replace(
        records_of(x, entry + stay, status == 1),
        numeric=np.column_stack([x, x[::-1]]),
        categorical=np.column_stack([sex, sex]).astype(np.int32),
        competing=(status == 2) if competing else None,
        entry=entry,
    )
    found = evaluate_everyone(
        outcome_model(outcome_study(min_cell, competing=competing, entry=True, **tables)), records
    )
    for each in (found, *combine([found, found]).subgroups.values()):
        for row in (*each.estimates, *each.decisions):
            assert row.note.startswith("no estimate: ") == (row.value is None)
            assert row.note != "no estimate: "
            if row.value is not None:
                assert np.isfinite(row.value), row
                assert row.note if row.lower is None else row.lower <= row.value <= row.upper < np.inf


def test_a_sites_report(tmp_path):
    study = outcome_study(**BOTH, evaluation={"thresholds": [0.3], "subgroups": ["sex"]}, prediction={"time_step": 0.5})
    write_site_report(Workspace(study, outcome_cohort(600, 0, **BOTH)), outcome_model(study), tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("Cumulative incidence by risk group", "Net benefit", "sex=F"))
    for name in ("metrics", "thresholds", "decision_curves"):
        assert list(pd.read_csv(tmp_path / f"{name}.csv")["scope"].unique()) == ["this site", "sex=F", "sex=M"]
