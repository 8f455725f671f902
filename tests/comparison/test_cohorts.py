import numpy as np
import pandas as pd
import pytest
from lifelines import WeibullAFTFitter
from scipy.ndimage import binary_dilation, gaussian_filter
from typer.testing import CliRunner

from benchmarks.known_risk import summed
from surlon.cli import app
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.roles import Selection
from surlon.data.study_file import load_study
from surlon.estimation.prior_scale import patch_scale
from surlon.estimation.scaling import fit_scaling
from surlon.features.design import Design
from surlon_sim.cohorts.atrophy import atrophy_cohort, atrophy_study
from surlon_sim.cohorts.brains import SLICE_SIZE, VOLUME_SIZE
from surlon_sim.cohorts.lesion import lesion_cohort
from surlon_sim.cohorts.texture import texture_cohort


@pytest.fixture(scope="module")
def atrophy():
    return atrophy_cohort(250, seed=100, size=(32, 32))


def correlations(values, risk):
    standard = (values - values.mean(0)) / values.std(0)
    return np.tensordot(risk - risk.mean(), standard, 1) / (len(risk) * risk.std())


@pytest.mark.parametrize(
    ("name", "make", "size"),
    [
        ("atrophy", atrophy_cohort, SLICE_SIZE),
        ("texture", texture_cohort, VOLUME_SIZE),
        ("lesion", lesion_cohort, VOLUME_SIZE),
    ],
)
def test_the_bids_folder_reads_back_as_the_cohort(name, make, size, tmp_path):
    options = ["--out", str(tmp_path), "--patients", "3", *["--volume"] * (len(size) == 3)]
    CliRunner().invoke(app, ["synthesise", name, *options], catch_exceptions=False)
    study = load_study(tmp_path / "study.toml")
    read, made = read_records(study), make(3, size=size).records(study)
    for field in ("patients", "keys", "visit_time", "time", "event", "site"):
        assert np.array_equal(getattr(read, field), getattr(made, field))
    np.testing.assert_allclose(read.scans[read.scan_index], made.scans, atol=1e-4)


def test_outcomes_follow_the_stated_hazard(atrophy):
    patients = atrophy.visits.drop_duplicates("participant_id")[["followup", "event"]].assign(risk=atrophy.risk)
    fitted = WeibullAFTFitter().fit(patients, "followup", "event")
    truth = pd.Series([-1 / atrophy.baseline.shape, np.log(atrophy.baseline.scale), np.log(atrophy.baseline.shape)])
    assert (np.abs(fitted.params_.to_numpy() - truth) < 3 * fitted.standard_errors_.to_numpy()).all()


def test_atrophy_shows_in_the_change_at_the_regions_and_not_in_the_first_scan(atrophy):
    records = atrophy.records(atrophy_study((32, 32)))
    first, last = records.offsets[:-1], records.offsets[1:] - 1
    long = records.visit_time[last] > 15
    of_change = np.abs(correlations((atrophy.scans[last] - atrophy.scans[first])[long], atrophy.risk[long]))
    assert (of_change > 0.35).sum() >= 5 and binary_dilation(atrophy.regions)[of_change > 0.35].all()
    assert np.abs(correlations(atrophy.scans[first], atrophy.risk)).max() < 0.25
    assert 0.1 < 1 - (np.diff(records.offsets)[records.time > 20] - 1).mean() / 3 < 0.2, "some visits are missed"


def test_grain_shows_in_single_voxels_and_not_in_their_means():
    cohort = texture_cohort(120, seed=100, grain=1)
    first = cohort.scans[cohort.visits["month"] == 0]
    of_voxels = np.abs(correlations(first, cohort.risk))
    assert (of_voxels > 0.4).sum() >= 5 and cohort.regions[of_voxels > 0.4].all()
    assert np.abs(correlations(first.reshape(-1, 16, 4, 16, 4).mean((2, 4)), cohort.risk)).max() < 0.35


def test_a_lesions_growth_shows_the_risk_and_neither_its_size_nor_any_one_place_does():
    cohort = lesion_cohort(150, seed=100)
    months, rows = cohort.visits["month"].to_numpy(), cohort.visits.groupby("participant_id").indices.values()
    first, last = np.array([(own[0], own[-1]) for own in rows]).T
    long = months[last] > 10
    first, last, risk = first[long], last[long], cohort.risk[long]
    scans = cohort.scans / cohort.scans[:, cohort.regions].mean(1)[:, None, None]
    log_area = np.log((scans - 1.3).clip(0, 0.2).sum((1, 2)))
    assert correlations((log_area[last] - log_area[first]) / months[last], risk) > 0.8
    assert correlations(log_area[last], risk) < 0.55
    assert np.abs(correlations(scans[last] - scans[first], risk)).max() < 0.45
    places = np.array([gaussian_filter(scan, 1).argmax() for scan in scans[last]])
    assert len(set(zip(places // 64 // 8, places % 64 // 8, strict=True))) > 25, "of the 64 patches"


def test_a_patient_with_one_scan_has_the_average_slope(atrophy):
    study = atrophy_study((32, 32))
    records = atrophy.records(study)
    scaling = fit_scaling(summed(study, [records]), study, Selection(role="all")).scaling
    design = Design(study, scaling)
    first, blocks = design.matrix(records, records.offsets[:1])[0], design.of_columns("block")
    assert np.abs(first[np.char.endswith(blocks, "change")]).max() < 1e-6
    assert np.abs(first[np.char.endswith(blocks, "slope")]).max() < 0.2


def test_the_features_of_a_patch_with_signal_are_trusted_more():
    patches = Design.blank(atrophy_study(data={"numeric": ["age"]}, model={"summaries": False})).of_columns("patch")
    scores = np.random.default_rng(0).normal(size=(6, len(patches))) + 10 * (patches == 9)
    factor = patch_scale(scores**2, np.ones_like(scores), np.ones_like(scores), patches)
    trusted = np.isin(patches, [-1, 9])
    assert trusted.sum() == 3 + 12 and (factor[:, trusted] == 1).all() and (factor[:, ~trusted] < 0.4).all()
