"""Private studies that give no ranges, or only some."""

import numpy as np
import pytest

import surlon
from privacy.made_up import ordinary_patients, records_of, scan_study, table, table_study
from surlon.core.terminal import unwatched
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.roles import EVERYONE
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.clipped_scaling import fit_clipped_scaling
from surlon.estimation.job import Job
from surlon.estimation.noisy_ranges import find_ranges
from surlon.features.workspace import Workspace
from surlon_sim.simulation import simulate

PATIENTS = 1000
RANDOM = np.random.default_rng(0)
NORMAL, UNIFORM = RANDOM.normal(size=PATIENTS), RANDOM.random(PATIENTS)
COLUMNS = {
    "tiny": 1e-6 * NORMAL,
    "tiny and far from zero": 1e-6 + 1e-9 * NORMAL,
    "huge": 1e9 * np.exp(NORMAL / 4),
    "year": np.rint(2015 + 3 * NORMAL),
    "far from zero": 1e9 + 3 * NORMAL,
    "negative": NORMAL - 40,
    "indicator": 1.0 * (UNIFORM < 0.4),
    "code": 1.0 + (UNIFORM < 0.5),
    "grade": 10 * np.rint(8 + NORMAL).clip(5, 10),
    "mostly missing": np.where(UNIFORM < 0.2, 300 + 50 * NORMAL, np.nan),
}


def job_on(columns, **privacy):
    privacy = {"bounds": {}, "expected_patients": PATIENTS} | privacy
    study = table_study(data={"numeric": list(columns)}, privacy=privacy, evaluation={"test_fraction": 0})
    site = Workspace(study, read_records(study, table(PATIENTS).assign(**columns)))
    return Job(study, site.ask, 1, Checkpoint(), unwatched, EVERYONE)


@pytest.mark.parametrize("bounds", [{}, {"year": (2000, 2030), "indicator": (0, 1)}], ids=["none", "some"])
def test_location_and_scale_are_found_at_any_magnitude_and_offset(bounds):
    scaling = fit_clipped_scaling(job_on(COLUMNS, bounds=bounds), PATIENTS)
    for (name, values), mean, gain in zip(COLUMNS.items(), scaling.table_mean, scaling.table_gain[0], strict=True):
        assert abs(mean - np.nanmean(values)) < 0.5 * np.nanstd(values), name
        assert 0.5 < gain * np.nanstd(values) < 2, name


def test_indicators_cost_the_search_nothing():
    indicators = {f"is {index}": 1.0 * (RANDOM.random(PATIENTS) < 0.5 / (1 + index)) for index in range(40)}
    ranges, steps = find_ranges(job_on({"age": 60 + 10 * NORMAL} | indicators))
    assert 20 < ranges[0, 0] < 50 and 70 < ranges[0, 1] < 100
    assert (ranges[1:] == (0, 1)).all()
    assert steps <= 3


def test_values_too_rare_to_be_seen_cannot_swamp_a_prediction(tmp_path):
    frame = table(600).assign(x=lambda rows: 2015 + 3 * rows.x, dose=np.where(np.arange(600) < 3, 1e7, 0))
    study = table_study(data={"numeric": ["x", "y", "dose"]}, privacy={"bounds": {}}, simulation={"sites": 2})
    simulate(study, data=frame).model.save(tmp_path / "model")
    scores = surlon.load_model(tmp_path / "model").predict(frame, horizons=6).set_index("patient").risk_score[frame.id]
    assert np.abs(scores).max() < 10
    assert np.corrcoef(scores, frame.x / 3 - frame.y / 2)[0, 1] > 0.9


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-6), (1000, 20)])
def test_the_range_of_pixels_is_found(offset, unit):
    patients = [each | {"scans": offset + unit * each["scans"]} for each in ordinary_patients(600)]
    study = scan_study(privacy={"image_bounds": None, "train_network": None}, simulation={"sites": 1})
    scaling = simulate(study, data=records_of(patients)).model.predictor.scaling
    assert np.abs(scaling.scan_mean - offset).max() < 0.3 * unit
    assert 0.4 < scaling.scan_gain[0, 0] * unit < 2
