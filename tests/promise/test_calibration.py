import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.isotonic import IsotonicRegression

import surlon
from benchmarks.known_risk import HAZARD, known_cohort, known_model, known_study
from surlon.estimation.calibration import fit_calibration
from surlon.features.workspace import Workspace
from surlon.models.files import read_model
from surlon.models.insight import is_trained
from surlon.questions.follow_up import shared_grid
from surlon.survival.isotonic import Calibration, isotonic_knots
from surlon_sim.simulation import simulate
from training import small

PREDICTION = small.study().prediction
seeds = given(st.integers(0, 2**32).map(np.random.default_rng))


@seeds
def test_exact_bins_give_the_isotonic_regression(random):
    predicted, observed, sizes = np.sort(random.random(8)), random.random(8), random.integers(10, 99, 8) * 1.0
    centres, calibrated = isotonic_knots(predicted, observed, np.full(8, 1e-9), sizes)
    fitted = IsotonicRegression().fit_transform(predicted, observed, sample_weight=sizes)
    np.testing.assert_allclose(calibrated, np.unique(fitted))
    pools = [fitted == value for value in np.unique(fitted)]
    np.testing.assert_allclose(centres, [np.average(predicted[pool], weights=sizes[pool]) for pool in pools])


def test_bins_that_chance_explains_change_nothing():
    predicted, error = np.array([0.1, 0.3, 0.6]), np.full(3, 0.05)
    assert not isotonic_knots(predicted, predicted + error, error, np.ones(3)).size
    assert not isotonic_knots(*np.empty((4, 0))).size
    moved = isotonic_knots(predicted, predicted + 3 * error, error, np.ones(3))[1] - predicted
    assert ((moved > 0) & (moved < 3 * error)).all()


def exponential(rates):
    return lambda horizons: np.exp(-rates[:, None] * horizons)


@seeds
def test_risk_never_falls_with_the_horizon_whatever_the_maps(random):
    maps = [[np.sort(random.random((2, random.integers(4)))) for _ in range(2)] for _ in range(2)]
    rates = np.append(np.exp(random.normal(-3, 3, 30)), [0, 1e9])
    at = np.append(4, random.uniform(4, 8, len(rates) - 1))
    survival = Calibration.of(maps).apply(PREDICTION, at, exponential(rates))
    curve = survival(np.arange(0, 30, 0.25))
    assert (curve[:, 0] == 1).all() and (np.diff(curve) <= 1e-15).all() and curve.min() >= 0
    first = np.interp(1 - np.exp(-6 * rates[0]), *np.hstack([[[0], [0]], maps[0][0], [[1], [1]]]))
    assert 1 - survival(np.array([6.0]))[0, 0] == pytest.approx(first)


def test_maps_without_knots_leave_every_time_alone():
    raw, horizons = exponential(np.array([0.001, 0.1, 0.5])), np.array([1, 6, 7, 12, 40.0])
    nothing = Calibration.of([[np.empty((2, 0))] * 2] * 2)
    np.testing.assert_allclose(nothing.apply(PREDICTION, np.array([4, 5, 8.0]), raw)(horizons), raw(horizons))


def test_a_wrong_model_is_mended_under_censoring_and_saved(tmp_path):
    study = known_study()
    records, wrong = known_cohort(30_000, 0), known_model(study, effect=1.6, hazard=2 * HAZARD)
    site = Workspace(study, records)
    calibration = fit_calibration(site.ask, study, wrong, small.EVERYONE, shared_grid(site.ask, study))
    surlon.Model.of(wrong.replace(calibration=calibration)).save(tmp_path)
    at, horizons = study.prediction.starts[0], np.array(study.prediction.horizons)
    true, before, after = (
        model.forecast(records, at).survival(horizons) for model in (known_model(study), wrong, read_model(tmp_path))
    )
    assert np.abs(before - true).mean() > 0.1 and np.abs(after - true).mean() < 0.025


def test_it_is_an_option_for_a_cox_model_and_keeps_the_order():
    table = small.table(900)
    # So strong a penalty gives everyone nearly the same risk.
    study = small.study(model={"kind": "cox"}, training={"penalizer": 20}, simulation={"sites": 1})
    plain, mended = (
        simulate(study.with_settings(model={"calibration": how}), data=table) for how in (None, "isotonic")
    )
    assert plain.model.calibration is None
    assert mended.summary.evaluation.mean("brier") < plain.summary.evaluation.mean("brier") - 0.005
    rows = surlon.predict(mended.model, table, 8, 12).dropna().sort_values("risk_score")
    assert rows["survival"].is_monotonic_decreasing


def test_a_trained_mixture_is_recalibrated_to_a_hospital_with_a_higher_hazard(run, tmp_path):
    model = run[0].model
    new, fresh = (small.table(700, seed, lambda a, b: 2 * np.abs(a) - 0.5 + b / 2) for seed in (1, 2))
    assert is_trained(model)
    surlon.evaluate(model, new, tmp_path, recalibrate=True)
    before, after, own = (
        surlon.evaluate(each, table).summary.evaluation
        for each, table in ((model, fresh), (tmp_path / "model", fresh), (tmp_path / "model", new))
    )
    ratios = [row.value for row in own.estimates if row.metric == "observed_over_expected"]
    assert ratios == pytest.approx([1] * 4, abs=0.005)
    assert before.mean("observed_over_expected") > 1.4
    assert after.mean("observed_over_expected") == pytest.approx(1, abs=0.12)
    assert after.mean("brier") < before.mean("brier")
    assert after.mean("auc") == pytest.approx(before.mean("auc"), abs=0.002)


def test_a_horizon_past_the_new_follow_up_borrows_the_correction_of_the_nearest(run):
    model, new = run[0].model.replace(calibration=None), small.table(400, 1, lambda a, b: 2 * np.abs(a) - 0.5)
    new = new.assign(died=new["died"] * (new["end"] <= 15), end=new["end"].clip(upper=15))
    mended = surlon.evaluate(model, new, recalibrate=True).recalibrated
    old, now = (surlon.predict(each, new, 8).pivot_table("survival", "patient", "horizon") for each in (model, mended))
    early, late = (np.log(now[ahead]) / np.log(old[ahead].where(old[ahead].between(0.3, 0.9))) for ahead in (6, 12))
    assert early.median() > 1.3
    assert late.median() == pytest.approx(early.median(), rel=0.01)


def test_a_private_study_refuses_it():
    privacy = {"epsilon": 8, "expected_patients": 500, "bounds": {"a": [-3, 3], "b": [-3, 3]}}
    with pytest.raises(ValueError, match=r"Remove \[model\] calibration"):
        small.study(model={"calibration": "isotonic"}, privacy=privacy)
