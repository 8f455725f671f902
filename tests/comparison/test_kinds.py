"""FPCA-Cox, LoFPCA-Cox and CNN-LSTM, against slow and obvious versions."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA

from benchmarks.known_risk import split, summed
from surlon import Model
from surlon.core.errors import UserError
from surlon.data.cohort.roles import Selection
from surlon.estimation.scaling import fit_scaling
from surlon.features.design import Design
from surlon.features.groups.components import Components
from surlon.features.history import time_scale
from surlon.features.patches import Patching
from surlon.models.files import read_model
from surlon.models.networks.cnn_lstm import PooledConvolution, Recurrence
from surlon_sim.cohorts.paper import paper_study
from surlon_sim.cohorts.synthetic import SyntheticCohort
from surlon_sim.subsets import train_on

EVERYONE = Selection(role="all")
SIZE = (6, 5)


def study_of(kind, size=SIZE, **settings):
    model = {"kind": kind, "components": 3, "patches": 2}
    return paper_study(model=model, scans={"size": size}, prediction={"landmarks": [12]}, **settings)


def cohort_of(patients=120, size=SIZE, most_visits=4):
    """Patients differ in two patterns and in the slope of a third, which sets the risk. Visits add a fourth."""
    random = np.random.default_rng(0)
    patterns, traits = random.normal(size=(5, *size)), random.normal(size=(patients, 3))
    owner = np.repeat(np.arange(patients), random.integers(2, most_visits + 1, patients))
    month = pd.Series(random.uniform(2, 4, len(owner)).round(2)).groupby(owner).cumsum().to_numpy()
    month = month - month[np.searchsorted(owner, owner)]
    loads = np.column_stack([traits[owner, :2] * [3, 2], traits[owner, 2] * month / 4, month / 6, month * 0])
    loads[:, 4] = random.normal(size=len(owner))
    scans = np.tensordot(loads, patterns, 1) + random.normal(5, 0.1, (len(owner), *size))
    time = 12.5 + random.exponential(30 * np.exp(-1.5 * traits[:, 2])).round(2)
    visits = {"patient": np.char.mod("P%03d", owner), "hospital": owner % 3, "month": month.round(2), "event": 1}
    return SyntheticCohort(pd.DataFrame(visits | {"followup": time[owner]}), scans.astype(np.float32), traits[:, 2])


def scaled(study, records):
    """The scaling, from three sites of which one has no patients at all, and the scans in its units."""
    sites = [*split(records, np.arange(len(records)) % 2).values(), records.take(np.arange(0))]
    scaling = fit_scaling(summed(study, sites), study, EVERYONE).scaling
    scans = (records.scans - scaling.scan_mean).reshape(len(records.scans), -1) * scaling.scan_gain[0]
    return scaling, scans / np.sqrt(scans.shape[1])


def components_of(scaling):
    return Components(**scaling.groups["components"])


def component_scores(study, scaling, records, visits):
    return Design(study, scaling).groups[-1].values(records, None, visits)


@pytest.fixture
def converged(monkeypatch):
    monkeypatch.setattr("surlon.features.groups.component_sums._TOLERANCE", 1e-8)


def test_fpca_is_the_pooled_analysis_of_mean_scans(converged):
    study = study_of("fpca-cox").with_settings(model={"smoothness": 0})
    records = cohort_of().records(study)
    scaling, scans = scaled(study, records)
    expected = PCA(3).fit_transform(pd.DataFrame(scans).groupby(records.owner).mean())
    scores = component_scores(study, scaling, records, records.offsets[1:] - 1)
    assert components_of(scaling).patient_variance == pytest.approx(expected.var(0), rel=1e-3)
    assert scores * np.sign(scores[0] * expected[0]) == pytest.approx(expected, abs=0.01)


def test_smoothed_components_are_those_of_the_smoothed_covariance(converged):
    study = study_of("fpca-cox").with_settings(model={"smoothness": 2})
    records = cohort_of().records(study)
    scaling, scans = scaled(study, records)

    def roughness(side):
        """The integral of the squared gradient of a cosine series, in half cycles for a patch of 3 pixels."""
        cosines = np.cos(np.pi * np.outer(np.arange(side) + 0.5, np.arange(side)) / side)
        return cosines @ np.diag((3 * np.arange(side) / side) ** 2) @ np.linalg.inv(cosines)

    smoother = np.linalg.inv(np.eye(30) + 2 * (np.kron(roughness(6), np.eye(5)) + np.kron(np.eye(6), roughness(5))))
    expected = PCA(3).fit(pd.DataFrame(scans @ smoother).groupby(records.owner).mean()).components_
    assert np.abs(components_of(scaling).patient[:, 0] @ expected.T) == pytest.approx(np.eye(3), abs=0.01)


@pytest.mark.parametrize("kind", ["fpca-cox", "lofpca-cox"])
def test_only_smoothed_components_find_a_broad_pattern_in_white_noise(kind):
    def cohort(seed):
        cohort, random = cohort_of(200, (32, 32)), np.random.default_rng(seed)
        owner, first = cohort.visits["patient"].factorize()[0], random.normal(size=(200, 32, 32))
        risk = first[:, :16].sum((1, 2)) / 16
        visits = cohort.visits.assign(followup=12.5 + random.exponential(30 * np.exp(-risk)).round(2)[owner])
        return SyntheticCohort(visits, (first[owner] + random.normal(0, 0.1, cohort.scans.shape)).astype("f4"), risk)

    def agreement(**model):
        study, fresh = study_of(kind, (32, 32)).with_settings(model={"patches": 4, "components": 8} | model), cohort(1)
        fitted = train_on(study, {"all": cohort(0).records(study)}, EVERYONE).model
        return np.corrcoef(fitted.forecast(fresh.records(study), 12).score, fresh.risk)[0, 1]

    assert agreement() > 0.7 and agreement(smoothness=0) < 0.3


def test_lofpca_is_the_moment_estimate_and_the_mixed_models_prediction(converged):
    study = study_of("lofpca-cox").with_settings(model={"smoothness": 0})
    records = cohort_of().records(study)
    scaling, scans = scaled(study, records)
    found, time = components_of(scaling), records.visit_time / time_scale(study)
    line = np.polynomial.polynomial.polyfit(time, scans, 1, w=np.diff(records.offsets)[records.owner] ** -0.5)
    scans = scans - np.polynomial.polynomial.polyval(time, line).T

    j, k = np.nonzero(records.owner[:, None] == records.owner)
    design = np.column_stack([np.ones(len(j)), time[k], time[j], time[j] * time[k], j == k])
    products = (scans[j, :, None] * scans[k, None]).reshape(len(j), -1)
    k00, k01, k10, k11, within = np.linalg.lstsq(design, products)[0].reshape(5, 30, 30)
    values, vectors = np.linalg.eigh(np.block([[k00, k01], [k10, k11]]))
    assert found.patient_variance == pytest.approx(values[:-4:-1], rel=1e-3)
    assert np.abs(found.patient.reshape(3, -1) @ vectors[:, :-4:-1]) == pytest.approx(np.eye(3), abs=0.01)
    assert found.visit_variance[0] == pytest.approx(np.linalg.eigvalsh(within)[-1], rel=1e-3)

    for visit in range(8):
        own = np.arange(records.offsets[records.owner[visit]], visit + 1)
        shared = np.vstack([(found.patient[:, 0] + t * found.patient[:, 1]).T for t in time[own]])
        loadings = np.hstack([shared, np.kron(np.eye(len(own)), found.visit.T)])
        prior = np.diag(np.append(found.patient_variance, np.tile(found.visit_variance, len(own))))
        covariance = loadings @ prior @ loadings.T + found.noise * np.eye(len(loadings))
        expected = prior @ loadings.T @ np.linalg.solve(covariance, scans[own].ravel())
        scores, kept = component_scores(study, scaling, records, np.array([visit]))[0], len(found.visit)
        assert scores[: 3 + kept] == pytest.approx(np.append(expected[:3], expected[-kept:]), abs=1e-4)


def test_lofpca_needs_three_scans():
    study = study_of("lofpca-cox")
    records = cohort_of().records(study)
    with pytest.raises(UserError, match="three scans"):
        scaled(study, records.take(np.arange(len(records)), np.ones(len(records), int)))


def test_few_patients_get_few_components():
    study = study_of("fpca-cox")
    scaling, _ = scaled(study, cohort_of(25).records(study))
    assert len(components_of(scaling).patient) == 2


@pytest.mark.parametrize(("kind", "size"), [("lofpca-cox", SIZE), ("cnn-lstm", SIZE), ("cnn-lstm", (3, 4, 5))])
def test_it_learns_across_sites_and_scores_a_patient_from_their_past_alone(kind, size, tmp_path):
    study, cohort = study_of(kind, size, training={"penalizer": 0.01, "max_steps": 25}), cohort_of(size=size)
    records = cohort.records(study)
    Model.of(train_on(study, split(records, np.arange(len(records)) % 2), EVERYONE).model).save(tmp_path)
    model = read_model(tmp_path)
    assert np.corrcoef(model.forecast(records, 12).score, cohort.risk)[0, 1] > 0.5
    alone = records.take(np.array([7]), records.visits_by(4)[7:8])
    assert model.forecast(alone, 4).score[0] == pytest.approx(model.forecast(records, 4).score[7], abs=1e-9)


def test_the_recurrence_is_torchs_lstm():
    ours, theirs, visits = Recurrence(3, 4), torch.nn.LSTM(3, 4, batch_first=True), torch.randn(5, 6, 3)
    for name, value in zip(theirs.state_dict(), (ours.from_visit.weight, ours.from_state.weight), strict=False):
        getattr(theirs, name).data = value.data
    theirs.bias_ih_l0.data, theirs.bias_hh_l0.data = ours.from_visit.bias.data, torch.zeros(16)
    torch.testing.assert_close(ours(visits), theirs(visits)[0])


@pytest.mark.parametrize("size", [(7, 5), (3, 4, 5)])
def test_joining_patches_undoes_cutting(size):
    patching = Patching.of(study_of("cnn-lstm", size, data={"image": ["a", "b"]}))
    scans = torch.randn(3, 2, *size)
    assert torch.equal(patching.join(patching.cut(scans).flatten(2)), scans)


@pytest.mark.parametrize("size", [(8, 6), (4, 6, 2)])
def test_a_pooled_kernel_equals_convolution_then_pooling(size):
    torch.manual_seed(0)
    layer, scans = PooledConvolution(len(size), 2, 3), torch.randn(5, 2, *size)
    convolve, pool = (torch.conv2d, torch.nn.AvgPool2d(2)) if len(size) == 2 else (torch.conv3d, torch.nn.AvgPool3d(2))
    torch.testing.assert_close(layer(scans), pool(convolve(scans, layer.kernel.weight, layer.kernel.bias, 1, 1)))
