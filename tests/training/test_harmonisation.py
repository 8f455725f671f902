"""Scanners' effects are removed, case mix is not, and a prediction finds its scanner."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index
from scipy.stats import f_oneway

import surlon
from benchmarks.scanners import Hospitals, scanner_study
from surlon.data.cohort.roles import Selection
from surlon.estimation.checkpoint import Checkpoint, Entry
from surlon.estimation.exact import ExactEstimator
from surlon.features.design import Design
from surlon.features.scanners import scanner_names
from surlon.features.workspace import Workspace
from surlon.questions.scanner_sums import ScannerSums, blocks_of
from surlon_server.run import run_study
from surlon_sim import simulate
from surlon_sim.in_process import federate
from training import small

STUDY, OFF = scanner_study(training={"l1_ratio": 0}), {"harmonise": False}
CARE = Hospitals((150, 120, 100, 4), care=0.8, scanner=1)
SIGNAL = Hospitals((70, 60, 50, 4), signal=1.5, scanner=1)
CAUTION = "not harmonised: site or scanner"


def on_fresh_patients(model, hospitals):
    """Harrell's C, and the gap between the large hospitals' mean risks."""
    fresh = hospitals.patients(1, times=3)
    rows = model.predict(fresh)
    means = rows.survival.groupby(fresh.site).mean()[:3]
    return concordance_index(fresh.time, -rows.risk_score, fresh.event), np.ptp(means)


def estimated(study, records):
    """The scaling, and the features with and without the scanners' effects."""
    scaling, site = ExactEstimator(small.job_of(study, records)).scaling(), Workspace(study, records)
    return scaling, *(Design(study, own).of_rows(site) for own in (scaling.replace(harmonisation=None), scaling))


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "surlonformer", "smoothness": 0},
        # The published encoder is the quicker to recognise a scanner.
        {"kind": "surlonformer", "linear_path": False, "smoothness": 0, "patch_statistics": False},
    ],
    ids=str,
)
def test_a_model_does_not_learn_the_scanner(model):
    study = STUDY.with_settings(model=model | {"members": 2}, training={"max_steps": 25})
    plain, harmonised = (simulate(own, data=CARE.patients()) for own in (study.with_settings(scans=OFF), study))
    concordance, gap = on_fresh_patients(plain.model, CARE)
    assert concordance > 0.6 and gap > 0.15
    concordance, gap = on_fresh_patients(harmonised.model, CARE)
    assert concordance == pytest.approx(0.5, abs=0.04) and gap < 0.04
    assert harmonised.summary.evaluation.mean("auc") < 0.6 < plain.summary.evaluation.mean("auc")
    assert "4 sites" in harmonised.summary.chosen["site and scanner effects"]


def test_sites_that_are_alike_give_the_pooled_fit():
    study, records = STUDY.with_settings(simulation={"sites": 3}), Hospitals((150,), signal=1).patients()
    plain, harmonised = (simulate(own, data=records) for own in (study.with_settings(scans=OFF), study))
    assert harmonised.summary.chosen["site and scanner effects"] == "none beyond chance"
    pd.testing.assert_frame_equal(plain.model.predict(records), harmonised.model.predict(records))


@pytest.mark.parametrize(
    ("hospitals", "stays"),
    [
        (Hospitals((200,) * 4, signal=0.8, case_mix=0.8), 0.6),
        (Hospitals((40,) * 10 + (1, 2, 3) * 3, signal=0.35, case_mix=1, scanner=0.5), 0.99),
    ],
    ids=["few sites", "many sites"],
)
def test_case_mix_stays_in_the_features(hospitals, stays):
    records = hospitals.patients()
    _, raw, corrected = estimated(STUDY, records)
    events = pd.Series(records.event).groupby(records.site).transform("mean") - records.event.mean()
    before, after = events @ raw, events @ corrected
    assert after @ before / (before @ before) > stays


def test_asking_for_it_removes_what_many_sites_would_pass_for_case_mix():
    records = Hospitals((40,) * 10, signal=0.35, case_mix=1, scanner=0.5).patients()
    assert estimated(STUDY, records)[0].harmonisation is None
    assert estimated(STUDY.with_settings(scans={"harmonise": True}), records)[0].harmonisation is not None


def test_the_effects_are_near_the_true_ones_and_a_small_site_is_shrunk():
    hospitals = Hospitals((100, 60, 30, 1), scanner=0.7)
    records, unscanned = hospitals.patients(), replace(hospitals, scanner=0).patients()
    scaling, raw, corrected = estimated(STUDY, records)
    true = raw - Design(STUDY, scaling.replace(harmonisation=None)).of_rows(Workspace(STUDY, unscanned))
    removed = raw - corrected
    assert np.corrcoef((true - true.mean(0)).ravel(), removed.ravel())[0, 1] > 0.9
    assert np.linalg.norm(corrected[-1]) > 0.5 * np.linalg.norm(raw[-1])


def test_the_sums_over_sites_are_an_analysis_of_variance():
    records, asked = SIGNAL.patients(), []
    ExactEstimator(small.job_of(STUDY, records, asked)).scaling()
    question = next(each for each in reversed(asked) if isinstance(each, ScannerSums))
    total = sum(Workspace(STUDY, own).ask(question) for own in records.by_site().values())
    (columns, blocks), design = question.split(total), Design(STUDY, question.scaling)
    features = design.of_rows(Workspace(STUDY, records))
    ratio = f_oneway(*(features[records.site == name] for name in set(records.site))).statistic
    explained = 3 * ratio / (3 * ratio + len(records) - 4)
    for block, between in zip(blocks_of(design)[:-3], blocks.between_squares, strict=False):
        assert between == pytest.approx(explained[block] @ columns.squares[block])


def test_later_landmarks_and_missing_scans():
    study = small.scan_study(scans={"harmonise": True}, data={"site": "id"}, model={"kind": "cox"})
    records = small.with_scans(study, small.table(120))
    records = replace(records, site=np.array(["a", "b"] * 60, object))
    records.scans[records.site[records.owner] == "a", :, 5:] += 3
    scaling, raw, corrected = estimated(study, records)
    rows = Workspace(study, records).rows
    at_a, scans = records.site[rows.patient] == "a", Design(study, scaling).scan_columns
    before, after = (np.abs(own[at_a].mean(0) - own[~at_a].mean(0)).max() for own in (raw, corrected))
    assert after < before / 2
    unscanned = ~raw[:, scans].any(axis=1)
    assert unscanned.any() and not corrected[np.ix_(unscanned, scans)].any()
    np.testing.assert_array_equal(raw[:, ~scans], corrected[:, ~scans])


def test_a_change_between_two_scanners_has_a_name_of_its_own():
    study = small.scan_study()
    records = small.with_scans(study, small.table(1).iloc[[0] * 4].assign(month=range(4)))
    records = replace(records, scan_index=np.array([-1, 1, 2, -1]), scanner=np.array(list("xaby"), object))
    assert scanner_names(study, records, np.arange(4), by_site=False).tolist() == [None, "a", "a → b", "a → b"]


class Stopping(Checkpoint):
    """It keeps bytes, as the disk does, and stops at each of harmonisation's steps."""

    def _store(self, key, entry):
        super()._store(key, Entry(type(entry.state).unpack(*entry.state.pack())))
        if "scanners' effects" in key or key.endswith("baseline hazard"):
            raise InterruptedError


def test_a_run_resumes_at_sites_that_have_just_started():
    sites, checkpoint, stops = SIGNAL.patients().by_site(), Stopping(), 0
    whole = federate(STUDY, sites, lambda federation, fresh: run_study(STUDY, federation, fresh, None))
    while True:
        try:
            resumed = federate(STUDY, sites, lambda federation, _: run_study(STUDY, federation, checkpoint, None))
            break
        except InterruptedError:
            stops += 1
    assert stops >= 2 and resumed.model.digest() == whole.model.digest()
    pd.testing.assert_frame_equal(resumed.metrics, whole.metrics)


def as_table(records, folder):
    paths = [str(folder / f"{key}.npy") for key in records.keys]
    for path, scan in zip(paths, records.scans, strict=True):
        np.save(path, scan[0])
    columns = {"id": records.patients, "month": records.time, "died": records.event, "hospital": records.site}
    return pd.DataFrame(columns | {"scan": paths})


FILES = STUDY.with_settings(data={"patient": "id"}, scans={"method": "intensity", "harmonise": True})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmonised")
    table = as_table(SIGNAL.patients(), folder)
    return table, simulate(FILES, folder / "run", data=table), surlon.load_model(folder / "run/model")


def test_a_prediction_reads_the_site_if_the_table_has_it(trained):
    table, _, model = trained
    known, without, new = (
        model.predict(own) for own in (table, table.drop(columns="hospital"), table.assign(hospital="new"))
    )
    shifts = table.hospital.map(model.predictor.scaling.scanner_effects.shifts)
    assert shifts.abs().max() > 0.1 and shifts.isna().sum() == 4
    np.testing.assert_allclose(without.risk_score - known.risk_score, shifts.fillna(0), atol=1e-8)
    assert list(known.status == CAUTION) == list(shifts.isna())
    assert set(without.status) == {CAUTION}
    pd.testing.assert_frame_equal(without, new)
    assert model.predict(table[:1]).risk_score[0] == known.risk_score[0]
    np.testing.assert_allclose(model.to_torch()(model.to_tensors(table)).detach()[:, 0], known.risk_score, atol=1e-5)
    assert surlon.explain(model, table, table.id[0]).predictions.risk_score.iloc[0] == known.risk_score[0]


def test_the_runs_metrics_are_those_of_the_saved_model(trained):
    table, run, model = trained
    tested = table[Selection(role="test").mask(surlon.read_records(FILES, table), FILES)]
    found = surlon.evaluate(model, tested).summary.evaluation
    assert found.mean("brier") == pytest.approx(run.summary.evaluation.mean("brier"), abs=1e-6)
    assert surlon.evaluate(model, tested.drop(columns="hospital")).summary.evaluation.mean("brier") != found.mean(
        "brier"
    )


def test_scanners_within_a_site_and_at_a_new_hospital(tmp_path):
    study = FILES.with_settings(data={"site": None}, scans={"scanner": "hospital"}, simulation={"sites": 1})
    table = as_table(SIGNAL.patients(), tmp_path)
    with pytest.raises(surlon.UserError, match="no column 'hospital'"):
        simulate(study, data=table.drop(columns="hospital"))
    model = simulate(study, data=table).model
    assert set(model.predictor.scaling.scanner_effects.shifts) == {"hospital 01", "hospital 02", "hospital 03"}

    new = table[:120].assign(hospital=["old", "new"] * 60)
    weights = model.predictor.linear
    for path in new.scan[1::2]:
        np.save(path, np.load(path) + 3 * np.sign(weights.reshape(6, 6, -1)[..., 0]).repeat(4, 0).repeat(4, 1))
    recalibrated = surlon.evaluate(model, new, recalibrate=True).recalibrated
    before, after = (own.predict(new) for own in (model, recalibrated))
    assert (
        np.ptp(after.risk_score.groupby(new.hospital).mean())
        < np.ptp(before.risk_score.groupby(new.hospital).mean()) / 3
    )
    assert before.status.str.contains(CAUTION).all() and not after.status.str.contains(CAUTION).any()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"scans": {"harmonise": True}, "privacy": {"epsilon": 3, "expected_patients": 100}}, "cannot be harmonised"),
        ({"scans": {"harmonise": False, "scanner": "model"}}, "harmonise is false"),
        ({"scans": {"scanner": "model"}, "data": {"image": None}}, "are about scans"),
    ],
)
def test_settings_that_cannot_be_harmonised(tables, message):
    with pytest.raises(ValueError, match=message):
        STUDY.with_settings(**tables)


def test_by_default_neither_plain_intensity_nor_a_private_study_is():
    private = STUDY.with_settings(privacy={"epsilon": 3, "expected_patients": 100})
    assert STUDY.harmonises and not private.harmonises
    assert not STUDY.with_settings(scans={"method": "intensity"}).harmonises
