"""Predictions between landmarks, against a known risk."""

import numpy as np
import pandas as pd
import pytest

import surlon
from surlon.survival.baseline import Baseline
from surlon_sim import simulate
from training import small

RATE, HORIZON = 0.02, 12
PRIVATE = {"epsilon": 50, "expected_patients": 4000, "bounds": {"a": [-4, 7]}}


def drifting_cohort(months, patients=4000):
    """The marker is the log hazard ratio, plus a rise with time that everyone shares."""
    random = np.random.default_rng(0)
    risk = random.normal(0, 0.7, patients)
    end = random.exponential(1 / (RATE * np.exp(risk)))
    patient, visit = np.nonzero(np.array(months) < end[:, None])
    month = np.array(months)[visit]
    visits = {"id": np.char.mod("%04d", patient), "month": month, "a": risk[patient] + month / 12}
    return pd.DataFrame(visits | {"end": end[patient].clip(0.001, 60), "died": (end < 60)[patient] * 1}), risk


def trained(visits, landmarks, **settings):
    study = small.study(prediction={"landmarks": landmarks, "horizons": [HORIZON]}, evaluation={"test_fraction": 0})
    study = study.model_copy(update={"data": study.data.model_copy(update={"numeric": ("a",), "categorical": {}})})
    study = study.with_settings(training={"max_steps": 1}, simulation={"sites": 1}, **settings)
    return simulate(study, data=visits).model, surlon.read_records(study, visits)


def errors(model, records, risk, times):
    """The mean predicted risk less the true one, among those who are event-free at each time."""
    true = -np.expm1(-RATE * HORIZON * np.exp(risk))
    predicted = (1 - model.forecast(records, at).survival(np.array([HORIZON]))[:, 0] for at in times)
    return np.array([(own - true)[records.at_risk(at)].mean() for own, at in zip(predicted, times, strict=True)])


@pytest.mark.parametrize(
    ("last_landmark", "settings"),
    [
        (17, {"model": {"kind": "cox"}}),
        (17, {"model": {"kind": "promise", "changes": False}}),
        (12, {"model": {"kind": "cox"}, "privacy": PRIVATE}),
    ],
)
def test_the_risk_is_as_right_between_landmarks_as_at_them(last_landmark, settings, monkeypatch):
    generator = np.random.default_rng(0)
    monkeypatch.setattr("surlon.privacy.noise._secure_generator", lambda: generator)
    visits, risk = drifting_cohort([0, 6, 12])
    model, records = trained(visits, [0, last_landmark], **settings)
    times = np.array([3, 5.9, 6, 11.9, last_landmark - 0.1, 12])
    at_landmarks = np.interp(times, [0, last_landmark], errors(model, records, risk, [0, last_landmark]))
    assert errors(model, records, risk, times) == pytest.approx(at_landmarks, abs=0.02)

    by_calendar = model.replace(baseline=model.baseline.replace(advance=None))
    assert np.abs(errors(by_calendar, records, risk, times) - at_landmarks).max() > 0.05


def test_the_advance_is_that_of_the_mean_latest_visit_with_an_input():
    study, table = small.study(model={"kind": "cox"}, privacy={"min_cell": 1}), small.table(200)
    table.loc[::5, ["a", "b", "arm"]] = np.nan
    study = study.with_settings(evaluation={"test_fraction": 0})
    table = table[table["id"].isin(table.dropna().query("month <= 4")["id"])]
    seen = table.dropna(subset="a")
    latest = [seen[(seen["month"] <= at) & (seen["end"] > at)].groupby("id")["month"].max().mean() for at in (4, 8)]
    assert simulate(study, data=table).model.baseline.advance == pytest.approx(np.diff(latest))


@pytest.fixture
def baseline():
    """From month 8 on, the later landmark's hazard is 4 times the earlier one's until month 14, and then the same."""
    edges = np.arange(41, 400) / 10
    later = 0.1 * (edges - 8).clip(0) + 0.3 * (edges - 8).clip(0, 6)
    hazard = np.stack([0.1 * (edges - 4), later])
    return Baseline(edges=edges, cumulative_hazard=hazard, follow_up=np.full(2, 39.9), advance=np.array([3.0]))


@pytest.mark.parametrize(
    ("by_landmark", "by_then", "at", "equivalent"),
    [(2, 2, 7, 4), (3, 4.5, 7, 6), (1, 7, 7, 8), (np.nan, 5.5, 6, 6), (np.nan, np.nan, 6, 4), (7, 30, 31, 8)],
)
def test_a_history_moves_towards_the_next_landmark_with_its_visits(baseline, by_landmark, by_then, at, equivalent):
    def latest_visit(times):
        return np.where(times == at, by_then, by_landmark)

    assert baseline.equivalent_time(small.study().prediction, np.array([at], float), latest_visit) == [equivalent]


def test_each_horizon_meets_the_next_landmarks_own_hazard(baseline):
    at, equivalent = np.array([6, 6, 6, 7.999, 8]), np.array([4.0, 6, 8, 8, 8])
    found = baseline.between(small.study().prediction, at, np.array([4.0, 20]), equivalent)
    np.testing.assert_allclose(found[:3], [[0.4, 2], [0.8, (2 * 4.4) ** 0.5], [1.6, 4.4]])
    np.testing.assert_allclose(found[3], found[4], rtol=0.01)
