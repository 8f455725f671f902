import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from sksurv.metrics import brier_score
from sksurv.util import Surv

from benchmarks.evaluation import pooled_reference, values
from benchmarks.known_risk import (
    EVERYONE,
    crossing_model,
    evaluate_everyone,
    known_cohort,
    known_model,
    known_study,
    records_of,
    split,
    summed,
)
from surlon.estimation import evaluation as federated
from surlon.estimation import rankings
from surlon.estimation.evaluation import evaluate_held_out
from surlon.questions.evaluation import PredictionSums, Ranking, ScoreCounts, ScoreTables
from surlon.questions.follow_up import shared_grid
from surlon.survival.metrics.folds import combine
from surlon.survival.metrics.results import Evaluation
from surlon.survival.metrics.table import metrics_frame
from surlon_sim.in_process import federate

TOLERANCE = 0.002


def grid_of(model, records):
    return shared_grid(summed(model.study, [records]), model.study)


def assert_matches_references(model, records, site):
    found, edges = values(evaluate_everyone(model, split(records, site))), grid_of(model, records)
    for cell, expected in pooled_reference(model, records, edges):
        assert found[cell] == pytest.approx(expected, abs=TOLERANCE), cell
    for landmark in model.study.prediction.landmarks:
        cohort = records.take(np.flatnonzero(records.at_risk(landmark)))
        interval, event = cohort.outcome.on_grid(edges)
        expected = concordance_index(interval, -model.forecast(cohort, landmark).score, event)
        assert found["harrell_c", landmark, None] == pytest.approx(expected, abs=TOLERANCE)
        curve = KaplanMeierFitter().fit(edges[interval] - landmark, event)
        for horizon in model.study.prediction.horizons:
            assert found["observed_risk", landmark, horizon] == pytest.approx(1 - curve.predict(horizon))


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), sites=st.integers(1, 12), step=st.sampled_from([None, 1, 6]), tied=st.booleans())
def test_any_partition_matches_scikit_survival_and_lifelines(seed, sites, step, tied):
    records = known_cohort(150, seed)
    x = records.numeric[:, 0].round(1 if tied else 9)
    by_risk = np.argsort(np.argsort(x)) * sites // len(x)
    model = known_model(known_study(min_cell=1, landmarks=[0, 6], time_step=step))
    assert_matches_references(model, records_of(x, *records.outcome), by_risk)


def test_more_patients_than_a_table_has_groups_still_give_the_exact_auc():
    model, records = known_model(known_study(min_cell=1, landmarks=[0], horizons=[1, 48])), known_cohort(4000, 0)
    found = values(evaluate_everyone(model, split(records, np.arange(4000) % 3)))
    for cell, expected in pooled_reference(model, records, grid_of(model, records), every_metric=False):
        assert found[cell] == pytest.approx(expected, abs=1e-4 if cell[0] == "harrell_c" else 1e-8), cell


def test_crossing_curves_are_ranked_by_their_risk_at_each_horizon():
    model, records = crossing_model(known_study(min_cell=1, landmarks=[0, 6], time_step=1)), known_cohort(200, 3)
    assert_matches_references(model, records, np.arange(200) % 4)

    found, horizons = values(evaluate_everyone(model, records)), np.array([12.0, 24, 48])
    time, event = np.ceil(records.time), records.event
    survival = model.forecast(records, 0).survival(horizons)
    for until in (12, 48, None):
        concordant = comparable = 0
        for i in np.flatnonzero(event & (time <= (until or np.inf))):
            later = (time > time[i]) | ((time == time[i]) & ~event)
            column = survival[:, min(np.searchsorted(horizons, time[i]), 2)]
            concordant, comparable = concordant + (column[later] > column[i]).sum(), comparable + later.sum()
        assert found["antolini_c", 0, until] == pytest.approx(concordant / comparable, abs=1e-4)
        assert found["antolini_c", 0, until] != pytest.approx(found["harrell_c", 0, until], abs=1e-4)


@pytest.mark.parametrize(
    ("folder", "time", "event", "site", "inputs"),
    [
        ("lung", "time", "status == 2", "inst", ["age", "sex", "ph.ecog"]),
        ("eortc_bladder", "Surtime", "Status == 1", "Center", ["Chemo", "Tustat"]),
    ],
)
def test_real_centres_on_a_daily_grid(real_data, folder, time, event, site, inputs):
    frame = pd.read_csv(next((real_data / folder).glob("*.csv"))).dropna(subset=[site, *inputs])
    frame["happened"] = frame.eval(event)
    score = CoxPHFitter().fit(frame[[time, "happened", *inputs]], time, "happened").predict_log_partial_hazard(frame)
    study = known_study(min_cell=1, landmarks=[0, 90], horizons=[180, 365], time_step=1)
    records = records_of(score.to_numpy(), frame[time].to_numpy(), frame["happened"].to_numpy())
    assert_matches_references(known_model(study, hazard=1 / 500, follow_up=1000), records, frame[site].to_numpy())


def test_calibration_and_integrated_brier_match_the_patients_themselves():
    model = known_model(known_study(min_cell=1, landmarks=[6], time_step=0.25), effect=1.5, hazard=1 / 40)
    records = known_cohort(400, 1)
    evaluation = evaluate_everyone(model, split(records, np.arange(400) % 3))
    cohort = records.take(np.flatnonzero(records.at_risk(6)))
    time, event, forecast = np.ceil(cohort.time * 4) / 4 - 6, cohort.event, model.forecast(cohort, 6)
    risk = 1 - forecast.survival(np.array([48.0]))[:, 0]

    observed = 1 - KaplanMeierFitter().fit(time, event).predict(48)
    assert evaluation.find("observed_over_expected", 6, 48).value == pytest.approx(observed / risk.mean())
    frame = pd.DataFrame({"x": forecast.score, "time": time, "event": event & (time <= 48)})
    slope = CoxPHFitter().fit(frame, "time", "event").params_["x"]
    assert evaluation.find("calibration_slope", 6, 48).value == pytest.approx(slope, abs=TOLERANCE)

    times, outcome = np.arange(time.min(), 48.1, 0.25), Surv.from_arrays(event, time + 1e-6 * ~event)
    curve = brier_score(outcome, outcome, forecast.survival(times), times + 2e-6)[1]
    area = np.trapezoid(np.append(0, curve), np.append(0, times))
    assert evaluation.find("integrated_brier", 6, 48).value == pytest.approx(area / 48, abs=TOLERANCE / 4)

    groups = [group for group in evaluation.calibration if group.horizon == 12]
    risk = 1 - forecast.survival(np.array([12.0]))[:, 0]
    members = np.split(np.argsort(risk), np.cumsum([group.patients for group in groups])[:-1])
    assert len(groups) == 10
    for group, own in zip(groups, members, strict=True):
        observed = 1 - KaplanMeierFitter().fit(time[own], event[own]).predict(12)
        assert (group.predicted, group.observed) == pytest.approx((risk[own].mean(), observed))

    order = np.split(np.argsort(risk), np.cumsum([curve.patients for curve in evaluation.curves])[:-1])
    for curve, own in zip(evaluation.curves, order, strict=True):
        expected = KaplanMeierFitter().fit(time[own], event[own]).survival_function_at_times(curve.elapsed)
        assert curve.survival == pytest.approx(expected.to_numpy())


def test_compacting_the_time_axis_changes_nothing(monkeypatch):
    model, records = known_model(known_study(time_step=0.25, landmarks=[6])), known_cohort(150, 2, censoring=1 / 30)
    compact = evaluate_everyone(model, records)
    monkeypatch.setattr(federated, "compact_axis", lambda needed, occupied: np.arange(len(needed)))
    whole = evaluate_everyone(model, records)
    pd.testing.assert_frame_equal(metrics_frame(compact, {}), metrics_frame(whole, {}), rtol=1e-9)
    assert [curve.survival[:40] for curve in compact.curves] == [curve.survival[:40] for curve in whole.curves]


def test_tables_asked_one_by_one_give_the_same(monkeypatch):
    model, records = crossing_model(known_study(landmarks=[0, 6])), known_cohort(100, 0)
    together = evaluate_everyone(model, records)
    monkeypatch.setattr(rankings, "_CELLS_IN_A_QUESTION", 1)
    assert evaluate_everyone(model, records) == together


def test_masked_messages_give_the_pooled_result_from_large_groups_and_a_short_axis():
    study = known_study(time_step=1 / 30).with_settings(simulation={"masks": True})
    model, records = known_model(study), known_cohort(200, 4)
    site = np.where(records.event, np.arange(200) % 3, 3)
    site[0] = 4
    tables = []

    def job(federation, _):
        def ask(question):
            answer = federation.ask(question)
            if isinstance(question, ScoreTables):
                tables.extend(question.split(answer, study))
            return answer

        return evaluate_held_out(ask, study, model, EVERYONE, shared_grid(ask, study))

    found = federate(study, split(records, site), job)
    pooled = evaluate_everyone(model, records)
    pd.testing.assert_frame_equal(metrics_frame(found, {}), metrics_frame(pooled, {}), atol=1e-7)
    assert Evaluation.unpack(*found.pack()) == found
    assert len(tables) == 3
    for table in tables:
        assert table.sum((1, 2)).min() >= 10
        assert table.shape[1] <= 2 * (records.event.sum() + 3) + 1 < len(grid_of(model, records)) / 10


def test_constant_scores_are_chance():
    evaluation = evaluate_everyone(known_model(known_study(), effect=0), known_cohort(100, 0))
    for metric in ("auc", "harrell_c", "uno_c", "antolini_c"):
        row = evaluation.find(metric, 6, 24)
        assert (row.lower, row.value, row.upper) == pytest.approx((0.5, 0.5, 0.5))
    assert "do not differ" in evaluation.find("calibration_slope", 6, 24).note


@pytest.mark.parametrize(("effect", "sign"), [(1, 1), (1, -1), (0, 1)])
def test_coarse_groups_neither_understate_nor_flatter_a_model(effect, sign):
    """With ties within the three groups, a true effect would lose 0.04."""
    models = [known_model(known_study(size, landmarks=[0], horizons=[36]), effect=sign) for size in (1, 10)]
    cohorts = [known_cohort(40, seed, effect) for seed in range(40)]
    fine, coarse = (pd.DataFrame(values(evaluate_everyone(model, each)) for each in cohorts) for model in models)
    for (metric, *_), change in (coarse - fine).mean().items():
        if metric in ("auc", "mean_auc", "harrell_c", "uno_c", "antolini_c"):
            assert abs(change) < 0.015, metric


def test_patients_with_one_score_stay_tied_in_coarse_groups():
    records = known_cohort(80, 0)
    records = records_of(np.sign(records.numeric[:, 0]), *records.outcome)
    model = known_model(known_study(landmarks=[0]))
    found = values(evaluate_everyone(model, records))
    for cell, expected in pooled_reference(model, records, grid_of(model, records)):
        assert found[cell] == pytest.approx(expected), cell


def test_coarse_groups_are_said_and_one_group_is_never_called_chance():
    model = known_model(known_study(landmarks=[0]))
    one, few, many = (evaluate_everyone(model, known_cohort(patients, 0)) for patients in (19, 50, 200))
    assert "two risk groups" in one.find("auc", 0, 24).note
    assert one.find("auc", 0, 24).value is one.find("harrell_c", 0).value is None
    assert one.find("brier", 0, 24).value > 0
    assert "fewer than 8 risk groups" in few.find("auc", 0, 24).note
    assert many.find("auc", 0, 24).note == ""


def test_a_perfect_ranking_of_few_patients_has_a_wide_interval():
    records = records_of(-np.arange(8) / 4, np.arange(8) * 4.0 + 1, np.ones(8))
    row = evaluate_everyone(known_model(known_study(min_cell=1, landmarks=[0])), records).find("auc", 0, 12)
    assert row.value == row.upper == 1
    assert row.lower < 0.6


@pytest.mark.parametrize(
    ("records", "follow_up", "cell", "note"),
    [
        (records_of(np.zeros(30), np.full(30, 3), np.ones(30)), 120, ("auc", 6, 12), "no patients"),
        (known_cohort(9, 0), 120, ("brier", 0, 12), "fewer than 10 patients"),
        (records_of(np.arange(30) / 9, np.full(30, 70), np.zeros(30)), 120, ("auc", 0, 12), "no events"),
        (records_of(np.arange(30) / 9, np.full(30, 9), np.ones(30)), 120, ("harrell_c", 0, None), "no event comes"),
        (records_of(np.arange(30) / 9, np.arange(19, 49), np.arange(30) % 2), 120, ("brier", 0, 48), "nobody is foll"),
        (known_cohort(100, 0), 40, ("brier", 0, 48), "that the model was trained on"),
    ],
)
def test_no_estimate_says_why(records, follow_up, cell, note):
    evaluation = evaluate_everyone(known_model(known_study(), follow_up=follow_up), records)
    assert evaluation.find(*cell).value is None
    assert note in evaluation.find(*cell).note
    assert len(evaluation.estimates) == 3 * (3 * 13 + 3)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([-50, -1, 0, 0.5, 50]), st.sampled_from([0, 3, 6, 12, 18, 24, 30, 99]), st.booleans()
        ),
        min_size=1,
        max_size=25,
    ),
    st.sampled_from([1, 3]),
    st.sampled_from([0, 1 / 60]),
    st.booleans(),
)
def test_awkward_cohorts_give_a_finite_figure_or_a_reason(patients, min_cell, hazard, crossing):
    x, time, event = np.array(patients, float).T
    study = known_study(min_cell, landmarks=[0, 6], horizons=[12, 24])
    model = crossing_model(study) if crossing else known_model(study, hazard=hazard)
    records = records_of(x.clip(-20, 20) if crossing else x, time, event)
    evaluation = evaluate_everyone(model, split(records, np.arange(len(x)) % 3))
    for row in (*evaluation.estimates, *combine([evaluation, evaluation]).estimates):
        assert row.note.startswith("no estimate: ") == (row.value is None)
        if row.value is not None:
            assert np.isfinite(row.value)
            assert row.note if row.lower is None else row.lower <= row.value <= row.upper < np.inf


def test_intervals_cover_the_truth():
    model = known_model(known_study(landmarks=[0], horizons=[24]))
    truth = values(evaluate_everyone(model, known_cohort(60_000, 1000)))
    hits = pd.DataFrame(
        (row.metric, row.lower <= truth[row.metric, 0, row.horizon] <= row.upper, row.upper - row.lower, row.value)
        for seed in range(100)
        for row in evaluate_everyone(model, known_cohort(175, seed)).estimates
        if row.horizon
    ).groupby(0)
    assert hits[1].mean().min() >= 0.88
    assert (hits[2].mean() / (2 * 1.96 * hits[3].std())).drop("calibration_error").max() < 1.5


def test_a_site_refuses_a_malformed_question():
    model = known_model(known_study())
    about = {"model": model, "selection": EVERYONE}
    with pytest.raises(ValueError, match="landmark"):
        ScoreCounts(**about, rankings=[Ranking(landmark=3, cuts=np.zeros(1))]).check(model.study)
    with pytest.raises(ValueError, match="more than 1024"):
        PredictionSums(**about, rankings=[Ranking(landmark=0, cuts=np.arange(1024.0))]).check(model.study)
