"""Steady change in the scans: the sums against a loop, the solver against a dense one, and what the patterns gain."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import eigh

import surlon
from surlon.features.design import Design
from surlon.features.group import FeatureGroup
from surlon.features.groups import slope_components
from surlon.features.groups.patches import PatchSummaries
from surlon.features.groups.slope_components import SlopeCounts, SlopeCovariances, leading_ratios
from surlon.features.patches import scan_summaries
from surlon.features.workspace import Workspace
from surlon.models.prior import Prior
from surlon_sim import simulate
from training import small

SHAPE = np.kron(np.diag([0, 2, -2, 2, -2, 2]), np.ones((2, 2)))


def study_of(**settings):
    sized = small.scan_study(scans={"size": [12, 12]}, model={"patches": 6, "smoothness": 0}, training={"max_steps": 1})
    return sized.with_settings(**settings)


def progressing(study, patients=200, seed=0, months=(0, 2, 4, 6, 8)):
    """Noisy scans that gain `SHAPE` at the speed that sets the risk, and that speed. The first two rows are empty."""
    random = np.random.default_rng(seed)
    speed = random.normal(size=patients)
    ids = [f"p{number:04}" for number in range(patients)]
    outcomes = {"id": ids, "end": 9 + random.exponential(20 / np.exp(speed / 3))}
    table = pd.DataFrame(outcomes).assign(died=1, a=0, b=0, arm="x").merge(pd.DataFrame({"month": months}), "cross")
    records = surlon.read_records(small.study(), table)
    scans = (speed[records.owner] * records.visit_time / 20)[:, None, None] * SHAPE
    anatomy = random.normal(0, 3, (patients, *SHAPE.shape))[records.owner]
    scans = (scans + anatomy + random.normal(size=scans.shape)).astype(np.float32)
    scans[:, :2] = 0
    return replace(records, scans=scans[:, None], scan_index=np.arange(len(scans))), speed


def patterns_of(study, records, ask=None):
    ask = ask or Workspace(study, records).ask
    return PatchSummaries(study, small.scaling_of(study, records)).slope_components(ask, small.EVERYONE)


def changes(columns):
    return np.array([column.patch >= 0 and column.name.endswith("change") for column in columns])


def test_the_sums_equal_a_loop_over_patients(monkeypatch):
    monkeypatch.setattr(slope_components, "_PATIENTS_IN_A_BLOCK", 7)
    study = small.scan_study()
    records = small.with_scans(study, small.table(120))
    ask, scaling = Workspace(study, records).ask, small.scaling_of(study, records)
    unit = scaling.scan_gain[0, 0] * scaling.feature_gain[changes(Design(study, scaling).columns)]
    drift = scaling.groups["patches"]["drift"]
    values = (scan_summaries(study, records) - np.outer(records.visit_time, drift)) * unit
    slopes, departures, counts = [], [], np.zeros(3)
    for patient in range(len(records)):
        last = max((at for at in study.prediction.starts if records.at_risk(at)[patient]), default=-np.inf)
        own = (records.owner == patient) & (records.visit_time <= last) & (records.scan_index >= 0)
        if own.sum() > 1:
            time = records.visit_time[own]
            slope, level = np.polyfit(time, values[own], 1)
            slopes.append(slope * time.std() * len(time) ** 0.5)
            departures.extend(values[own] - level - np.outer(time, slope))
            counts += 1, len(time) > 2, len(time) - 2
    vectors = np.random.default_rng(0).normal(size=(3, len(unit)))
    expected = [np.vstack([np.diag(y.T @ y), vectors @ y.T @ y]) for y in map(np.array, (slopes, departures))]
    asked = {"selection": small.EVERYONE, "unit": unit, "drift": drift}
    np.testing.assert_allclose(ask(SlopeCovariances(vectors=vectors, **asked)), expected, atol=1e-8)
    assert ask(SlopeCounts(selection=small.EVERYONE)).tolist() == counts.tolist() and counts[1] > 10

    alone = Workspace(study, records.take(np.arange(5), np.ones(5, int))).ask
    assert not alone(SlopeCovariances(vectors=vectors, **asked)).any()


@pytest.mark.parametrize("size", [2, 5, 30, 200])
def test_the_solver_agrees_with_a_dense_one(size):
    random = np.random.default_rng(size)
    signal, noise = random.normal(size=(size, 4)) * [4, 3, 2, 1], random.normal(size=(size, 4 * size))
    below = noise @ noise.T / (4 * size) + np.eye(size) / 2
    above = signal @ signal.T + below / 3
    ratio, vectors = leading_ratios(lambda v: np.stack([v @ above, v @ below]), random.normal(size=(4, size)))
    expected, directions = (found.T[::-1][:4] for found in eigh(above, below))
    np.testing.assert_allclose(ratio, expected, rtol=1e-4)
    np.testing.assert_allclose(np.abs(np.diag(vectors @ below @ directions.T)), 1, atol=1e-3)


def test_the_first_pattern_is_the_planted_one_and_ignores_the_background():
    study = study_of()
    records, _ = progressing(study)
    columns = changes(PatchSummaries(study, small.scaling_of(study, records)).columns())
    by_patch = patterns_of(study, records)[0, 0, columns].reshape(6, 6, -1)
    assert abs(np.corrcoef(by_patch[1:, :, 0].ravel(), SHAPE[2::2, ::2].ravel())[0, 1]) > 0.9
    assert np.abs(by_patch[0]).max() < 1e-2 * np.abs(by_patch).max()


@pytest.mark.parametrize(("patients", "months"), [(39, (0, 4, 8)), (200, (0, 8))])
def test_nothing_is_summed_over_too_few_patients_with_three_scans(patients, months):
    study, asked = study_of(), []
    records, _ = progressing(study, patients, months=months)

    def ask(question):
        asked.append(type(question))
        return Workspace(study, records).ask(question)

    assert not len(patterns_of(study, records, ask)) and asked == [SlopeCounts]


def test_scans_that_never_change_have_no_pattern():
    study = study_of()
    records, _ = progressing(study)
    assert not len(patterns_of(study, replace(records, scan_index=records.offsets[records.owner])))


def test_a_prior_carries_gradients_back_by_its_transpose():
    random = np.random.default_rng(0)
    prior = Prior(mixes=random.normal(size=(3, 7)), scale=random.random((2, 1, 10)))
    coefficients, gradient = random.normal(size=(2, 4, 10)), random.normal(size=(2, 4, 7))
    forward, back = prior.weights(coefficients) * gradient, coefficients * prior.by_coefficient(gradient)
    np.testing.assert_allclose(forward.sum(-1), back.sum(-1))


@pytest.mark.parametrize("strategy", ["exact", "fedavg"])
def test_patterns_sharpen_the_score_of_fresh_patients(strategy, monkeypatch):
    study = study_of(training={"strategy": strategy, "local_epochs": 1}, simulation={"sites": 2})
    (records, _), (fresh, speed) = progressing(study), progressing(study, 1000, seed=1)

    def agreement():
        return np.corrcoef(simulate(study, data=records).model.forecast(fresh, 8).score, speed)[0, 1]

    with_patterns = agreement()
    monkeypatch.setattr(PatchSummaries, "slope_components", FeatureGroup.slope_components)
    assert with_patterns > agreement() + 0.02


def test_the_score_does_not_depend_on_the_sites():
    records, _ = progressing(study_of())
    one, four = (simulate(study_of(simulation={"sites": sites}), data=records).model for sites in (1, 4))
    np.testing.assert_allclose(one.forecast(records, 8).score, four.forecast(records, 8).score, atol=1e-3)
