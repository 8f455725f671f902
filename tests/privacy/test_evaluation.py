import numpy as np
import pytest

from privacy.made_up import baseline_of, table, table_study
from surlon.core.terminal import unwatched
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.roles import Selection
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.evaluation import evaluate_held_out, exact_workspace
from surlon.estimation.job import Job
from surlon.estimation.noisy_evaluation import evaluate_privately
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.questions.allocation import budget_of
from surlon.questions.bounded import blank_predictor
from surlon.questions.follow_up import shared_grid
from surlon.survival.metrics.noisy_tables import repaired
from training import clinic

TEST = Selection(role="test")
METRICS = "auc", "harrell_c", "uno_c", "brier", "reference_brier", "observed_risk", "observed_over_expected"
RECORDS = read_records(table_study(), table(24_000))


def true_model(study):
    baseline = baseline_of(study, np.log(np.diff(budget_of(study).pieces) / 20)[None])
    return FittedModel(
        study=study, predictor=blank_predictor(study).replace(linear=np.array([2.0, -1])), baseline=baseline
    )


def privately(epsilon, records):
    study = table_study(privacy={"epsilon": epsilon}, evaluation={"thresholds": [0.4]})
    job = Job(study, Workspace(study, records).ask, 1, Checkpoint(), unwatched)
    return evaluate_privately(job, true_model(study), TEST)


@pytest.fixture(scope="module")
def exact():
    site = exact_workspace(study := table_study(evaluation={"thresholds": [0.4]}), RECORDS)
    return evaluate_held_out(site.ask, site.study, true_model(study), TEST, shared_grid(site.ask, study))


def test_with_little_noise_the_figures_are_the_exact_ones(exact):
    found = privately(100, RECORDS)
    for metric in METRICS:
        tolerance = 0.035 if metric == "observed_over_expected" else 0.008
        assert found.find(metric, 0, 12).value == pytest.approx(exact.find(metric, 0, 12).value, abs=tolerance), metric
    assert all(abs(group.observed - group.predicted) < 0.04 for group in found.calibration)
    assert [curve.survival[-1] for curve in found.curves] == pytest.approx(
        [c.survival[-1] for c in exact.curves], abs=0.03
    )


def test_intervals_include_the_noise(exact):
    cohorts = [RECORDS.take(np.arange(part, len(RECORDS), 30)) for part in range(30)]
    found = [privately(1.5, cohort) for cohort in cohorts]
    for metric in METRICS:
        rows = [row for each in found if (row := each.find(metric, 0, 12)).value is not None]
        truth = exact.find(metric, 0, 12).value
        assert len(rows) > 20
        assert sum(not row.lower <= truth <= row.upper for row in rows) <= 7, metric
    for truth, *rows in zip(exact.decisions, *(each.decisions for each in found), strict=True):
        assert sum(row.value is not None and not row.lower <= truth.value <= row.upper for row in rows) <= 7, truth
        assert truth.metric != "net_benefit" or sum(row.value is not None for row in rows) > 20
    quiet = np.mean([privately(100, cohort).find("auc", 0, 12).standard_error for cohort in cohorts[:3]])
    assert np.median([each.find("auc", 0, 12).standard_error or 1 for each in found]) > 1.3 * quiet


def test_no_estimate_where_noise_dominates():
    rows = [privately(0.2, RECORDS.take(np.arange(40))).find("auc", 0, 6) for _ in range(5)]
    assert sum(row.note == "no estimate: privacy noise dominates" and row.value is None for row in rows) >= 4


def test_repair_leaves_no_negative_count_and_keeps_the_totals():
    noisy = np.random.default_rng(0).normal(1, 3, (50, 5, 3, 2))
    noisy[..., -1, 1] = 0
    counts = repaired(noisy)
    assert counts.min() == 0
    np.testing.assert_allclose(counts.sum(1), np.maximum(noisy.sum(1), 0), atol=1e-12)
    np.testing.assert_allclose(repaired(counts), counts, atol=1e-12)


def test_competing_events_late_entry_and_thresholds_with_little_noise():
    privacy = {"epsilon": 100, "expected_patients": 9000, "bounds": {"a": [-4, 4], "b": [-4, 4]}}
    study = clinic.study(late=True, privacy=privacy, evaluation={"thresholds": [0.25], "test_fraction": 0.9})

    def cause(rate, linear):
        baseline = baseline_of(study, np.log(np.diff(budget_of(study).pieces) * rate)[None])
        return FittedModel(
            study=study, predictor=blank_predictor(study).replace(linear=np.array(linear)), baseline=baseline
        )

    model = cause(0.05, [2.0, -1]).with_competing(cause(0.08, [1.0, 2]))
    records = read_records(study, clinic.cohort(30_000, late=True))
    found = evaluate_privately(Job(study, Workspace(study, records).ask, 1, Checkpoint(), unwatched), model, TEST)
    site = exact_workspace(study, records.take(np.flatnonzero(records.entry <= 0)))
    exact = evaluate_held_out(site.ask, site.study, model, TEST, np.arange(1, 301) / 20)
    expected = {row.metric: row.value for row in (*exact.estimates, *exact.decisions) if row.horizon == 10}
    rows = [row for row in (*found.estimates, *found.decisions) if row.horizon == 10 and row.value is not None]
    assert {"observed_competing_risk", "net_benefit", "sensitivity", *METRICS} <= {row.metric for row in rows}
    for row in rows:
        assert row.lower <= expected[row.metric] <= row.upper, row
        assert row.upper - row.lower < 0.2 and "under observation at the landmark" in row.note
    assert found.decision_curves[1].net_benefit[:50] == pytest.approx(
        exact.decision_curves[1].net_benefit[:50], abs=0.015
    )
