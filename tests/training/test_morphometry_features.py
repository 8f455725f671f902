from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import surlon
from surlon.data.scans.morphometry.measuring import template_channels
from surlon.explanation.case import Case
from surlon.explanation.masks import scores_by_whole_model
from surlon.explanation.occlusion import maskings
from surlon.explanation.regions import Regions
from surlon.explanation.reuse import scores_by_reuse
from surlon.features.design import Design
from surlon.features.history import time_scale
from surlon.features.patches import Patching
from surlon_sim import simulate
from surlon_sim.in_process import federate

SHAPE, REGION = (8, 8, 8), np.s_[2:4, 2:4, 4:6]
TABLE = {"patient": "id", "visit_time": "month", "time": "end", "event": "died", "time_unit": "months"}


def study_of(**settings):
    tables = {"data": TABLE | {"image": "scan"}, "scans": {"size": SHAPE}, "model": {"patches": 4}}
    study = surlon.load_study(tables | {"prediction": {"landmarks": [24], "horizons": [24]}})
    return study.with_scans_found("morphometry").with_settings(**settings)


def cohort(patients, seed=0):
    """Everyone's region shrinks, at a pace that sets the risk. Visits are irregular, and some lack a scan."""
    random = np.random.default_rng(seed)
    pace, owner = random.standard_normal(patients), np.repeat(np.arange(patients), 3)
    month = np.sort(random.uniform(1, 24, (patients, 3)) * [0, 1, 1]).ravel()
    end = 24 + random.exponential(30, patients) / np.exp(pace)
    visits = pd.DataFrame({"id": np.char.mod("%05d", owner), "month": month, "end": end[owner], "died": 1})
    scans = template_channels(3, SHAPE) + random.normal(0, 0.01, (len(owner), 3, *SHAPE)).astype(np.float32)
    scans[:, 2][(slice(None), *REGION)] -= ((0.06 + 0.02 * pace[owner]) * month / 12)[:, None, None, None]
    scans[month == 0, 2] = 0
    index = np.where((month > 0) & (random.random(len(owner)) < 0.1), -1, np.arange(len(owner)))
    records = surlon.read_records(study_of(data={"image": None}), visits)
    return replace(records, scans=scans, scan_index=index, scan_method="morphometry"), pace


@pytest.fixture(scope="module")
def model():
    return simulate(study_of(training={"max_steps": 5}), data=cohort(200)[0], device="cpu").model


def test_a_rate_is_the_least_squares_slope_of_the_scans_so_far():
    records, study = cohort(40)[0], study_of()
    design, visits = Design.blank(study), np.arange(len(records.visit_time))
    column = [each.name for each in design.columns].index("patch 23 volume change rate")
    found = design.matrix(records, visits, missing=np.nan)[:, column]
    for visit in visits:
        own = [at for at in range(records.offsets[records.owner[visit]], visit + 1) if records.scan_index[at] >= 0]
        if len(own) < 2 or np.ptp(records.visit_time[own]) < 6:
            assert np.isnan(found[visit])
            continue
        time, means = records.visit_time[own], [records.scans[at, 2][REGION].mean() for at in own]
        slope = np.polyfit(time, means, 1)[0] * time_scale(study)
        assert found[visit] == pytest.approx(50 * slope, rel=1e-4)


def test_the_model_finds_the_region_and_does_not_take_a_short_history_for_a_slow_one(model):
    records, pace = cohort(600, seed=1)
    score = model.forecast(records, 24).score
    assert np.corrcoef(score, pace)[0, 1] > 0.85
    span = np.maximum.reduceat(records.visit_time * (records.scan_index >= 0), records.offsets[:-1])
    assert (span < 5).sum() > 10 and abs(score[span < 5].mean() - score.mean()) < 0.5 * score.std()


def test_a_private_study_learns_it_too():
    study = study_of(privacy={"epsilon": 8, "expected_patients": 1200}, simulation={"sites": 1}, model={"kind": "cox"})
    records, pace = cohort(300, seed=1)
    score = simulate(study, data=cohort(1200)[0], device="cpu").model.forecast(records, 24).score
    assert np.corrcoef(score, pace)[0, 1] > 0.6


def test_occlusion_by_reuse_equals_the_whole_models_and_points_at_the_region(model):
    records, pace = cohort(30, seed=2)
    case = Case.of(model, records, int(pace.argmax()), 24)
    fills, regions = np.stack([each.fills for each in maskings(case)]), Regions.of(Patching.of(model.study), 1)
    masked = scores_by_reuse(case, fills, regions)
    np.testing.assert_allclose(masked, scores_by_whole_model(case, fills, regions), atol=1e-6)
    assert (case.score - masked[:2]).argmax(1).tolist() == [22, 22]


def test_sites_whose_files_call_for_unlike_methods_are_named():
    records, undecided = cohort(20)[0], study_of(scans={"found": None})
    sites = {"north": records, "south": replace(records, scan_method="brain")}
    with pytest.raises(surlon.UserError, match="north: morphometry, south: brain"):
        federate(undecided, sites, lambda federation, _: federation.with_scans_found(undecided))
