"""Bounding a patient's gradient must not move the estimate, and must not change what 0.1.0 began."""

import numpy as np
import pytest
import torch
from lifelines import CoxPHFitter

from privacy.made_up import ordinary_patients, records_of, scan_study, table, table_study
from privacy.test_runs import weights_of
from surlon.privacy import release as releasing
from surlon.questions.gradients import bounded_residuals
from surlon_sim.simulation import simulate


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(releasing, "with_noise", lambda values, deviation: values)


def as_begun_by_0_1_0(monkeypatch):
    monkeypatch.setattr("surlon_server.federation.Federation.first_method", lambda _: True)


@pytest.mark.parametrize("room", [0.2, 0.7, 2])
def test_a_bounded_residual_has_mean_zero_where_a_clipped_one_has_not(room):
    random = np.random.default_rng(0)
    onset, leaving = torch.from_numpy(random.exponential((1, 4), (200_000, 2))).T
    piece_starts, time = torch.arange(60) / 4, onset.minimum(leaving)[:, None]
    expected = (time - piece_starts).clamp(0, 0.25)
    event = (onset < leaving)[:, None] * ((time - piece_starts > 0) & (time - piece_starts <= 0.25)).double()
    bounded = bounded_residuals(expected, event, torch.full_like(time, room)).sum(1)
    assert bounded.abs().max() <= room + 1e-12
    assert abs(bounded.mean()) < 0.008 * room < abs((expected - event).sum(1).clamp(-room, room).mean())


@pytest.mark.parametrize("strategy", ["exact", "fedavg", "fedadam"])
def test_the_weights_are_not_exaggerated(strategy, no_noise, monkeypatch):
    study = table_study(training={"strategy": strategy}, evaluation={"test_fraction": 0}, simulation={"sites": 2})
    frames = [table(600, seed) for seed in range(10, 16)]
    cox = [CoxPHFitter().fit(frame.drop(columns="id"), "time", "event").params_.x for frame in frames]

    def bias():
        return np.mean([weights_of(simulate(study, data=frame).model)[0] for frame in frames]) / np.mean(cox) - 1

    bounded = bias()
    as_begun_by_0_1_0(monkeypatch)
    assert abs(bounded) < 0.025 < bias()


def test_a_study_that_0_1_0_began_ends_in_that_releases_model(no_noise, monkeypatch):
    """The figures come from 0.1.0. Its stored answers fit only the very same questions."""
    as_begun_by_0_1_0(monkeypatch)
    study = scan_study(privacy={"train_network": False, "expected_patients": 2000}, model={"patches": 6})
    model = simulate(study.with_settings(simulation={"sites": 2}), data=records_of(ordinary_patients(300))).model
    found = *model.predictor.linear[:2], np.abs(model.predictor.linear).sum(), model.baseline.cumulative_hazard.max()
    np.testing.assert_allclose(found, [-9.880999e-05, -9.752039e-05, 0.2290493, 1.133111], rtol=1e-5)
