"""Fine patterns in the scans: the sums against a loop, what is found, and what is not."""

from dataclasses import replace

import numpy as np
import pytest
from lifelines import NelsonAalenFitter
from scipy.fft import dctn

from surlon import load_model
from surlon.estimation.scaling import fit_scaling
from surlon.features import patches
from surlon.features.groups.screening import ScoreTestSums
from surlon.features.workspace import Workspace
from surlon_sim import simulate
from training import small
from training.test_likelihood import pooled

STRIPES = np.tile([1.0, -1, 1, -1], (3, 1))
"""In the patch at rows 3 to 5 and columns 4 to 7."""


def striped(study, strength, patients=300, seed=0):
    records = small.with_scans(study, small.table(patients, seed), seed)
    scans = np.random.default_rng(seed).normal(3, 2, records.scans.shape).astype(np.float32)
    scans[:, 0, 3:6, 4:8] += strength * records.numeric[:, 0, None, None] * STRIPES
    return replace(records, scans=scans)


def pattern_of(study, records):
    ask = Workspace(study, records).ask
    scaling = fit_scaling(ask, study, small.EVERYONE, pooled(ask, study).nulls[0]).scaling
    return scaling.groups["patches"].get("pattern")


def test_the_sums_equal_a_loop_over_patients(monkeypatch):
    monkeypatch.setattr(patches, "_PIXELS_IN_A_BLOCK", 2000)
    study = small.scan_study(privacy={"min_cell": 1}, prediction={"time_step": 1})
    records = striped(study, 1, patients=80)
    ask, scaling, (time, event) = Workspace(study, records).ask, small.scaling_of(study, records), records.outcome
    found = ask(ScoreTestSums(null=pooled(ask, study).nulls[0], scaling=scaling))

    terms, residuals = np.zeros((len(records), 3, 4)), np.zeros(len(records))
    for start in study.prediction.starts:
        cohort = np.flatnonzero(records.at_risk(start))
        curve = NelsonAalenFitter(nelson_aalen_smoothing=False).fit(time[cohort], event[cohort])
        for patient in cohort:
            seen = (records.owner == patient) & (records.visit_time <= start) & (records.scan_index >= 0)
            if seen.any():
                scan = (records.scans[records.scan_index[seen][-1], 0] - scaling.scan_mean[0]) * scaling.scan_gain[0, 0]
                residual = event[patient] - curve.predict(time[patient])
                terms[patient] += residual * dctn(scan[3:6, 4:8], norm="ortho")
                residuals[patient] += residual
    expected = [terms.sum(0), (terms**2).sum(0), np.tensordot(residuals, terms, 1)]
    np.testing.assert_allclose(found[:, :-1].reshape(3, 9, 3, 4)[:, 4], expected, atol=1e-4)
    np.testing.assert_allclose(found[:, -1], [residuals.sum(), *[residuals @ residuals] * 2], atol=1e-4)


def test_stripes_are_found_in_their_patch_alone():
    study = small.scan_study()
    pattern = pattern_of(study, striped(study, 1))[:, 0]
    assert np.flatnonzero(pattern.any(axis=1)).tolist() == [4]
    assert pattern[4] @ STRIPES.ravel() / np.linalg.norm(STRIPES) > 0.9


def test_noise_seldom_gets_a_pattern():
    study = small.scan_study()
    assert sum(pattern_of(study, striped(study, 0, 150, seed)) is not None for seed in range(20)) <= 2


def test_a_pattern_that_few_patients_have_is_never_kept():
    study = small.scan_study()
    records = striped(study, 0)
    first_to_die = np.flatnonzero(records.at_risk(8) & records.outcome.event & (records.outcome.time < 12))[:9]
    scans = np.zeros_like(records.scans)
    scans[np.isin(records.owner, first_to_die), 0, 3:6, 4:8] = 100 * STRIPES
    assert len(first_to_die) == 9 and pattern_of(study, replace(records, scans=scans)) is None


@pytest.mark.parametrize("kind", ["surlonformer", "cox"])
def test_a_saved_model_reads_the_stripes_whatever_the_sites(kind, tmp_path):
    study = small.scan_study(model={"kind": kind}, training={"max_steps": 2})
    records = striped(study, 2)
    fresh = striped(study, 2, seed=1)
    fresh = fresh.take(np.flatnonzero(fresh.at_risk(8)))
    truth = fresh.numeric[fresh.offsets[:-1], 0]
    records, fresh = (replace(each, numeric=each.numeric * [0, 1]) for each in (records, fresh))
    simulate(study, tmp_path / "run", data=records)
    scores = load_model(tmp_path / "run" / "model").forecast(fresh, 8).score
    pooled_model = simulate(study.with_settings(simulation={"sites": 1}), data=records).model
    np.testing.assert_allclose(scores, pooled_model.forecast(fresh, 8).score, atol=1e-4)
    assert np.corrcoef(scores, truth)[0, 1] > 0.6
