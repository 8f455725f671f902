"""Thresholds and subgroups, against the patients themselves."""

from dataclasses import replace

import numpy as np
import pytest
from lifelines import AalenJohansenFitter

from benchmarks.evaluation import values
from benchmarks.known_outcomes import outcome_cohort, outcome_model, outcome_study
from benchmarks.known_risk import EVERYONE, evaluate_everyone, known_cohort, known_model, known_study, split, summed
from surlon.estimation.evaluation import evaluate_held_out
from surlon.features.workspace import Workspace
from surlon.questions.evaluation import Ranking, ScoreCounts
from surlon.questions.follow_up import shared_grid
from surlon.questions.scored_cohorts import scored_cohorts
from surlon.survival.isotonic import Calibration
from surlon.survival.metrics.folds import combine
from surlon.survival.metrics.table import metrics_frame


def decided(evaluation, threshold, horizon=24):
    return {row.metric: row for row in evaluation.decisions if (row.threshold, row.horizon) == (threshold, horizon)}


def incidence(records, horizon):
    status = records.event + 2 * (0 if records.competing is None else records.competing)
    curve = AalenJohansenFitter(calculate_variance=False).fit(records.time, status, 1).cumulative_density_
    return curve.loc[:horizon].iloc[-1, 0]


@pytest.mark.parametrize(("competing", "min_cell"), [(False, 10), (True, 10), (True, 1)])
def test_each_threshold_is_exact(competing, min_cell):
    tables = {"evaluation": {"thresholds": [0.15, 0.4]}, "prediction": {"horizons": [12, 24], "time_step": 0.25}}
    model = outcome_model(outcome_study(min_cell, competing=competing, **tables))
    records = outcome_cohort(300, 0, competing=competing)
    records = replace(records, time=(np.argsort(np.argsort(records.time)) + 1) / 4)  # lifelines jitters ties.
    found = evaluate_everyone(model, split(records, np.arange(300) % 3))
    for curve, risk in zip(found.decision_curves, model.forecast(records, 0).risk(np.array([12.0, 24])).T, strict=True):
        for p in (0.15, 0.4):
            share, everyone = (risk >= p).mean(), incidence(records, curve.horizon)
            high, low = (incidence(records.take(np.flatnonzero(who)), curve.horizon) for who in (risk >= p, risk < p))
            expected = {
                "net_benefit": high * share - (1 - high) * share * p / (1 - p),
                "net_benefit_treat_all": everyone - (1 - everyone) * p / (1 - p),
                "sensitivity": high * share / (high * share + low * (1 - share)),
                "specificity": (1 - low) * (1 - share) / (1 - high * share - low * (1 - share)),
                "ppv": high,
                "npv": 1 - low,
                "flagged": share,
            }
            rows = decided(found, p, curve.horizon)
            assert {metric: row.value for metric, row in rows.items()} == pytest.approx(expected)
            assert all(row.lower < row.value < row.upper and not row.note for row in rows.values())
            assert curve.net_benefit[curve.thresholds.index(p)] == pytest.approx(expected["net_benefit"])


def test_thresholds_follow_isotonic_calibration():
    study = known_study(landmarks=[0, 6], horizons=[24]).with_settings(evaluation={"thresholds": [0.25]})
    model = known_model(study).replace(calibration=Calibration.of([[np.array([[0.5], [0.2]])], [np.empty((2, 0))]]))
    records = known_cohort(200, 0)
    rows = [row for row in evaluate_everyone(model, records).decisions if row.metric == "flagged"]
    for row in rows:
        risk = model.forecast(records.take(np.flatnonzero(records.at_risk(row.landmark))), row.landmark).risk(
            np.array([24.0])
        )
        assert (row.value, row.note) == (pytest.approx((risk >= 0.25).mean()), "")
    assert rows[0].value < 0.3 < rows[1].value


def test_a_threshold_with_few_patients_beside_it_is_moved_or_withheld():
    records = outcome_cohort(200, 1)
    risk = np.sort(outcome_model(outcome_study()).forecast(records, 0).risk(np.array([24.0]))[:, 0])
    kept, near, highest, above_all = (float(value) - 1e-6 for value in (risk[100], risk[103], risk[-2], 1))
    found = evaluate_everyone(
        outcome_model(outcome_study(evaluation={"thresholds": [kept, near, highest, above_all]})), records
    )
    assert (decided(found, kept)["flagged"].value, decided(found, kept)["flagged"].note) == (0.5, "")
    assert decided(found, near)["flagged"].value == 0.5
    assert "moves the threshold" in decided(found, near)["flagged"].note
    assert "too few" in decided(found, highest)["net_benefit"].note
    assert decided(found, highest)["net_benefit_treat_all"].value < 0
    assert decided(found, above_all)["net_benefit"].value == 0
    assert "nobody is flagged" in decided(found, above_all)["ppv"].note


def at_level(records, column, level):
    return records.take(np.flatnonzero(records.categorical[:, column] == level))


@pytest.mark.parametrize("design", [{}, {"competing": True, "entry": True}])
def test_a_subgroup_is_evaluated_as_a_cohort_of_its_own(design):
    tables = {"evaluation": {"thresholds": [0.3]}, "prediction": {"time_step": 0.5}}
    study, records = outcome_study(1, **design, **tables), outcome_cohort(240, 2, **design)
    records.categorical[:50, 1] = -1
    model = outcome_model(study.with_settings(evaluation={"subgroups": ["stage", "sex"]}))
    found = evaluate_everyone(model, split(records, np.arange(240) % 3))
    assert list(found.subgroups) == ["stage=I", "stage=II", "stage=III", "stage=(missing)", "sex=F", "sex=M"]
    edges = shared_grid(Workspace(study, records).ask, study)
    for name, column, level in (("stage=II", 1, 1), ("stage=(missing)", 1, -1), ("sex=M", 0, 1)):
        own = Workspace(study, at_level(records, column, level))
        alone = evaluate_held_out(own.ask, study, outcome_model(study), EVERYONE, edges)
        assert values(found.subgroups[name]) == pytest.approx(values(alone))
        assert [row.value for row in found.subgroups[name].decisions] == pytest.approx(
            [r.value for r in alone.decisions]
        )
    frame = metrics_frame(found, {"sex=F": found})
    assert not frame.duplicated(["scope", "landmark", "horizon", "metric"]).any()
    assert frame.query("scope == 'global'").equals(metrics_frame(found.replace(subgroups={}), {}))


def test_subgroups_cost_two_trips_and_stay_close_at_the_default_min_cell():
    records, trips = outcome_cohort(900, 3), []
    for subgroups in ([], ["sex", "stage"]):
        study = outcome_study(evaluation={"subgroups": subgroups})
        ask, asked = summed(study, [records]), []
        found = evaluate_held_out(
            lambda question, ask=ask, asked=asked: asked.append(question) or ask(question),
            *(study, outcome_model(study), EVERYONE, shared_grid(ask, study)),
        )
        trips.append(len(asked))
    assert trips[1] == trips[0] + 2
    exact = evaluate_everyone(outcome_model(study.with_settings(privacy={"min_cell": 1})), records)
    for name, own in found.subgroups.items():
        for metric, tolerance in (("auc", 0.025), ("brier", 0.002), ("observed_over_expected", 0.01)):
            assert own.find(metric, 0, 24).value == pytest.approx(
                exact.subgroups[name].find(metric, 0, 24).value, abs=tolerance
            )


def test_a_small_subgroup_is_withheld_with_the_one_that_would_show_it():
    model, records = outcome_model(outcome_study(evaluation={"subgroups": ["sex"]})), outcome_cohort(200, 4)
    whole = evaluate_everyone(model, outcome_cohort(200, 5))
    records.categorical[:, 0] = np.repeat([0, 1, -1], [110, 87, 3])
    found = evaluate_everyone(model, records)
    rows = {name: own.find("brier", 0, 24) for name, own in found.subgroups.items()}
    assert rows["sex=F"].patients == 110
    assert "would differ by fewer than 10" in rows["sex=M"].note
    assert "there are fewer than 10" in rows["sex=(missing)"].note
    assert rows["sex=M"].patients == rows["sex=(missing)"].patients == rows["sex=(missing)"].events == 0
    both = combine([found, whole]).subgroups
    assert both["sex=M"].find("brier", 0, 24).note == "based on 1 of 2 folds"
    assert both["sex=F"].find("brier", 0, 24).patients == 110 + whole.subgroups["sex=F"].find("brier", 0, 24).patients


def test_a_level_is_the_latest_known_by_the_landmark():
    study = outcome_study(evaluation={"subgroups": ["stage"]}, prediction={"landmarks": [0, 2]})
    records = outcome_cohort(2, 0)
    visits = {"offsets": np.array([0, 4, 6]), "visit_time": np.array([0, 1, 2, 3, 0, 3.0]), "time": np.full(2, 9.0)}
    stages = np.array([[0, 0], [0, 1], [0, -1], [0, 2], [0, -1], [0, 0]])
    records = replace(records, **visits, categorical=stages, numeric=np.zeros((6, 2)), scan_index=np.full(6, -1))
    cohorts = scored_cohorts(Workspace(study, records), outcome_model(study), EVERYONE)
    assert [cohort.levels[:, 0].tolist() for cohort in cohorts] == [[0, 3], [1, 3]]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"evaluation": {"subgroups": ["x"]}}, "which .data. categorical does not list"),
        ({"evaluation": {"subgroups": ["sex", "sex"]}}, "twice"),
        ({"evaluation": {"subgroups": ["sex"]}, "data": {"categorical": {"sex": list(range(70))}}}, "71 groups"),
        (
            {"evaluation": {"subgroups": ["sex"]}, "privacy": {"epsilon": 3, "expected_patients": 500}},
            "cannot have subg",
        ),
    ],
)
def test_unusable_subgroups_are_refused(tables, message):
    with pytest.raises(ValueError, match=message):
        outcome_study(**tables)


def test_a_site_refuses_a_subgroup_that_the_study_lacks():
    model = outcome_model(outcome_study())
    question = ScoreCounts(model=model, selection=EVERYONE, rankings=[Ranking(landmark=0, level=0, cuts=np.empty(0))])
    question.check(outcome_study(evaluation={"subgroups": ["sex"]}))
    with pytest.raises(ValueError, match="subgroup"):
        question.check(model.study)
