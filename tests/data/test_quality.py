"""Failed scans are left out, counted and named, and a check shows each scan's quality."""

import stat
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import median_abs_deviation
from typer.testing import CliRunner

import surlon
from data.made_up import blob, refusal, save_volume, study_of, write
from surlon import UserError, read_records
from surlon.commands.predict import app as predict_app
from surlon.data.cohort.fingerprint import Fingerprint
from surlon.data.cohort.flow import CohortFlow, count_flow
from surlon.data.cohort.roles import EVERYONE
from surlon.data.scans.failures import failure, most_failures
from surlon.data.scans.prepared import Quality
from surlon.estimation.cohort_flow import cohort_flow
from surlon.features.workspace import Workspace
from surlon.protocol.codes import Refusal
from surlon.questions.follow_up import CountCohort
from surlon.reports.check_plots import quality_plot
from surlon.reports.contact_sheet import MOST_VISITS, contact_sheet, sheet_order
from surlon.study.scans import ScanSettings
from surlon.workflows.scan_quality import ScanQuality, robust_z
from surlon_client import approve, site_status
from surlon_client.data import ApprovedData, data_hash
from surlon_client.snapshot import read_snapshot
from surlon_client.store import Store
from surlon_sim.comparison.sources import variant_records
from surlon_sim.loopback import LoopbackFederation
from surlon_sim.simulation import simulate

SMALL = {"size": [4, 4], "method": "intensity"}
PRIVATE = {"epsilon": 3, "expected_patients": 2000}


def cohort(folder, patients=20, lost=()):
    """Scans at months 0 and 6. Even patients have the event. `lost` lists the patients and months without a file."""
    random, rows = np.random.default_rng(0), []
    for patient in range(patients):
        for month in (0, 6):
            path = folder / f"{patient}-{month}.npy"
            if (patient, month) not in lost:
                np.save(path, random.random((4, 4)))
            row = {"id": f"p{patient:03}", "month": month, "end": 9 + patient % 20, "died": 1 - patient % 2}
            rows.append(row | {"scan": str(path), "age": random.normal(70, 5), "site": "ab"[patient >= 4]})
    return pd.DataFrame(rows)


def scan_study(scans=None, **changes):
    return study_of(image="scan", scans=SMALL | (scans or {}), landmarks=(0, 6), horizons=(6,), **changes)


def flow_of(study, records):
    return {label: counts for label, *counts in CohortFlow.of(study, count_flow(records, study)).rows()}


def test_a_failed_scan_is_a_visit_without_one_and_is_named(tmp_path):
    table, study = cohort(tmp_path), scan_study()
    whole = read_records(study, table)
    assert whole.scan_failed is None and not whole.notes
    np.save(tmp_path / "1-6.npy", np.ones((4, 4)))
    (tmp_path / "2-0.npy").unlink()
    records = read_records(study, table)
    assert np.flatnonzero(records.scan_failed).tolist() == np.flatnonzero(records.scan_index < 0).tolist() == [3, 4]
    kept = ~records.scan_failed
    np.testing.assert_array_equal(records.scans[records.scan_index[kept]], whole.scans[kept])
    constant, gone = records.notes
    assert f"row 3 (patient p001, month 6): {tmp_path}/1-6.npy is constant" in constant and "Export it" in constant
    assert f"row 4 (patient p002, month 0): {tmp_path}/2-0.npy does not exist. Correct the path" in gone


@pytest.mark.parametrize(
    ("scans", "share", "most"),
    [(100, 0.1, 10), (109, 0.1, 10), (100, 0.29, 29), (5, 0.1, 1), (1, 0.1, 0), (5, 0, 0), (5, 1, 4), (0, 0.1, 0)],
)
def test_how_many_may_fail(scans, share, most):
    assert most_failures(scans, share) == most


def test_too_many_failures_stop_a_study_until_the_remedy_is_taken(tmp_path):
    table = cohort(tmp_path, lost=[(patient, 6) for patient in range(4)])
    assert read_records(scan_study(), table).scan_failed.sum() == 4
    write(tmp_path / "9-0.npy", "text")
    message = refusal(scan_study(), table)
    assert "5 of 40 scans failed" in message and "set max_failed = 0.13" in message
    assert all(f"{name}.npy" in message for name in ("0-6", "1-6", "2-6", "3-6", "9-0"))
    assert read_records(scan_study({"max_failed": 0.13}), table).scan_failed.sum() == 5
    unmounted = table.assign(scan=table.scan.str.replace(str(tmp_path), str(tmp_path / "disk")))
    assert "all 40 scans have failed" in refusal(scan_study({"max_failed": 1}), unmounted)


def test_a_simulated_site_is_told_that_it_would_be_refused(tmp_path):
    table = cohort(tmp_path, lost=[(0, 6), (1, 6)])
    assert "Site 'a': 2 of 8 scans failed" in read_records(scan_study(site="site"), table).notes[-1]
    assert "2 of 8 scans failed" in refusal(scan_study(), table[table.site == "a"])


@pytest.mark.parametrize("method", ["morphometry", "brain", "intensity"])
def test_a_brain_that_is_cut_off_fails(method):
    settings = ScanSettings(method=method)
    assert failure("a.nii", Quality(0.7, 0.95), settings) is None
    assert "a.nii is cut off: it holds 89%" in str(failure("a.nii", Quality(0.7, 0.899), settings))


def test_a_visit_that_fails_in_any_contrast_is_never_the_first(tmp_path):
    lump = blob((24, 28, 24))
    first, later = save_volume(tmp_path / "first.nii", lump), save_volume(tmp_path / "later.nii", np.roll(lump, 2, 0))
    table = pd.DataFrame({"id": "p", "month": [0, 6], "end": 9, "died": 1, "t1": [first, later]})
    table["t2"] = [tmp_path / "gone.nii", later]
    study = study_of(image=["t1", "t2"], scans={"template": "none", "method": "intensity"})
    found = surlon.check(study, table)
    assert found.records.scan_index.tolist() == [-1, 1]
    assert found.scan_quality.file.tolist() == [str(tmp_path / "gone.nii"), str(later)]
    assert found.scans.usable_files == found.scans.files[1:]
    np.testing.assert_array_equal(found.records.scans[1], read_records(study, table[1:]).scans[0])


LOST = [(0, 0), (1, 0), (1, 6), (2, 6)]


def test_the_flow_counts_failures_by_each_landmark(tmp_path):
    table = cohort(tmp_path, lost=LOST)
    study = scan_study(site="site")
    records = read_records(study, table)
    assert [np.flatnonzero(~records.at_risk(start)).tolist() for start in (0, 6)] == [[0, 1], [1]]
    assert flow_of(study, records) == {
        "In the data": ["20", "20"],
        "Left out: no usable scan by the landmark": ["2", "1"],
        "In the cohort": ["18", "19"],
        "With the event later": ["9", "10"],
        "In the cohort despite a failed scan": ["0", "2"],
        "Failed scans, at any visit": ["4", "4"],
    }
    sites = [Workspace(study, site) for site in records.by_site().values()]
    pooled = cohort_flow(lambda question: sum(site.ask(question) for site in sites), study)
    assert CohortFlow.unpack(*pooled.pack()).rows() == surlon.check(study, table).flow.rows()


def test_a_patient_with_another_input_stays_in_the_cohort(tmp_path):
    table, study = cohort(tmp_path, lost=LOST), scan_study(numeric=["age"])
    table.loc[0, "age"] = np.nan
    flow = flow_of(study, read_records(study, table))
    assert flow["Left out: no usable scan by the landmark"] == ["1", "0"]
    assert flow["In the cohort despite a failed scan"] == ["1", "3"]


def test_a_comparisons_variants_keep_the_studys_cohort(tmp_path):
    table, study = cohort(tmp_path, lost=LOST), scan_study(numeric=["age"])
    table.loc[0, "age"] = np.nan
    source = SimpleNamespace(records=lambda study: read_records(study, table))
    for variant in (study, scan_study(), study_of(numeric=["age"])):
        assert np.flatnonzero(~variant_records(source, study, variant).at_risk(0)).tolist() == [0]


def test_a_private_flow_counts_each_patient_once_and_with_noise(tmp_path):
    study = scan_study().with_settings(privacy=PRIVATE)
    records, question = read_records(study, cohort(tmp_path, lost=LOST)), CountCohort()
    whole, release = count_flow(records, study), question.release(study)
    assert whole.shape == question.shape(study)
    for patient in range(len(records)):
        others = records.take(np.delete(np.arange(len(records)), patient))
        assert np.sqrt(2) == np.linalg.norm(whole - count_flow(others, study)) <= release.sensitivity
    assert (Workspace(study, records).ask(question) != whole).all()
    assert not any("scan" in label for label, *_ in CohortFlow.of(study, whole, noise=1).rows())
    many = CohortFlow.of(study, 10 * whole, noise=1)
    assert (many.without_scan, many.with_failure, many.failed_scans) == ((20, 10), (0, 20), 0)
    assert many.patients.tolist() == [180, 190]


def test_a_site_is_told_at_approval_and_notices_a_scan_that_recovers_or_fails(tmp_path):
    cohort(tmp_path, lost=[(3, 6)]).to_csv(tmp_path / "t.csv", index=False)
    site = LoopbackFederation(tmp_path, dict.fromkeys("abc", tmp_path / "t.csv")).sites["a"]
    study, shown = scan_study(), []
    approve(site.path, study, lambda text: shown.append(text) or True, trust_coordinator=True)
    for text in (shown[0], site_status(site.path)):
        assert f"(patient p003, month 6): {tmp_path}/3-6.npy does not exist" in text
    assert '"failed_scans": 1' in site.audit.path.read_text() and "p003" not in site.audit.path.read_text()
    with closing(Store(site.database)) as store:
        data = ApprovedData(study, site.settings().data["main"], store.approvals()[0].data)
    data.require_unchanged("run")
    np.save(tmp_path / "3-6.npy", np.eye(4))
    with pytest.raises(Refusal, match="no longer holds"):
        data.require_unchanged("run")
    (tmp_path / "3-6.npy").unlink()
    data.require_unchanged("run")
    write(tmp_path / "4-6.npy", "text")
    with pytest.raises(Refusal, match="no longer holds"):
        data.require_unchanged("run")


def test_a_private_site_keeps_its_failures_as_they_were_approved(tmp_path):
    cohort(tmp_path, lost=LOST).to_csv(tmp_path / "t.csv", index=False)
    site = LoopbackFederation(tmp_path, dict.fromkeys("abc", tmp_path / "t.csv")).sites["a"]
    study = scan_study().with_settings(privacy=PRIVATE)
    records = read_records(study, tmp_path / "t.csv")
    copy = read_snapshot(site.snapshot(approve(site.path, study, lambda _: True)), data_hash(records))
    np.testing.assert_array_equal(count_flow(copy, study), count_flow(records, study))


def test_a_failed_scan_and_a_blank_cell_are_other_data(tmp_path):
    table, study = cohort(tmp_path, lost=[(0, 0)]), scan_study()
    failed, blank = (read_records(study, each) for each in (table, table.assign(scan=["", *table.scan[1:]])))
    assert data_hash(failed) != data_hash(blank)
    one, other = (Fingerprint.of(study, records, {}) for records in (failed, blank))
    assert max(one.differences(other, EVERYONE, EVERYONE)) == 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table = cohort(folder, 80, LOST)
    study = scan_study().with_settings(model={"kind": "cox"}, privacy={"min_cell": 1}, simulation={"sites": 2})
    simulate(study, folder / "run", data=table, device="cpu")
    return folder / "run", table


def test_a_run_counts_failures_and_names_none(trained):
    run, _ = trained
    report = (run / "report.html").read_text()
    assert "no usable scan by the landmark" in report and "Failed scans, at any visit" in report
    assert not any(b"p001" in path.read_bytes() or b"1-6.npy" in path.read_bytes() for path in run.rglob("*.*"))


def test_prediction_scores_the_others_and_says_who_failed(trained, tmp_path):
    run, table = trained
    model, new = surlon.load_model(run / "model"), table[:8]
    rows = model.predict(new)
    none = "unscored: no usable scan by the landmark"
    assert rows.status.tolist() == [
        none,
        "left out: failed scan",
        none,
        none,
        "ok",
        "left out: failed scan",
        "ok",
        "ok",
    ]
    assert (rows.survival.isna() == (rows.status == none)).all()
    blanked = model.predict(new.assign(scan=new.scan.where(new.scan.map(lambda path: Path(path).exists()))))
    np.testing.assert_array_equal(rows.survival.dropna(), blanked.survival[rows.status != none])
    assert len(rows.attrs["notes"]) == 4
    assert model.to_tensors(new, 6).patients.tolist() == ["p000", "p002", "p003"]
    new.to_csv(tmp_path / "new.csv", index=False)
    arguments = [run / "model", tmp_path / "new.csv", "--out", tmp_path / "out.csv", "--device", "cpu"]
    assert "2-6.npy does not exist" in CliRunner().invoke(predict_app, list(map(str, arguments))).output
    with pytest.raises(UserError, match=r"1-0\.npy does not exist\. Correct the path"):
        model.predict(table[2:3])


def test_an_explanation_passes_over_a_failed_scan(trained):
    run, table = trained
    found = surlon.explain(run / "model", table, "p000", landmark=6)
    assert len(found.spaces) == len(found.case.scanned) == 1 and "0-0.npy does not exist" in found.notes[0]


def test_robust_z_matches_scipy():
    values, usable = np.random.default_rng(0).standard_t(2, 50), np.arange(50) >= 5
    expected = (values - np.median(values[5:])) / median_abs_deviation(values[5:], scale="normal")
    np.testing.assert_allclose(robust_z(values, usable), expected)
    assert np.isnan(robust_z(values[:14], usable[:14])).all() and np.isnan(robust_z(0 * values, usable)).all()


@pytest.fixture
def measured(tmp_path):
    """A check whose scans have been given measures. Later scans fit better than first ones, as real ones do."""
    table = cohort(tmp_path, 70, [(5, 0)]).replace({"site": {"a": "=$x^$ 北", "b": "<b>"}})
    found = surlon.check(scan_study(site="site"), table)
    quality = np.array([Quality(0.95 if row % 2 else 0.7, 1, noise=0.05) for row in range(140)])
    quality[:, [0, 5]] += np.random.default_rng(0).uniform(-0.01, 0.01, (140, 2))
    changes = {10: (), 11: (0.7, 1), 20: (0.9, 0.99), 31: (0.7, 1), 40: (0.7, 0.93)}
    for row, measures in changes.items():
        quality[row] = Quality(*measures)
    scans = replace(found.scans, quality=quality, fit=quality[:, 0])
    return replace(found, quality=ScanQuality.of(found.records, scans))


def test_outliers_are_judged_among_their_like_and_follow_the_failures(measured):
    frame = measured.scan_quality
    assert frame.verdict[frame.verdict != "ok"].to_dict() == {10: "failed", 31: "outlier", 40: "outlier"}
    assert frame.outlier[[31, 40]].tolist() == ["low fit", "low coverage"] and "brain_ml" not in frame
    assert frame.loc[31, ["patient", "visit", "site"]].tolist() == ["p015", 6, "<b>"]
    order = sheet_order(measured.quality).tolist()
    assert order[:3] == [10, 31, 40] and len(set(order)) == MOST_VISITS
    assert next(measured.quality.summaries()).rows[::2] == [["<b>", "132", "1", "2"], ["All", "140", "1", "2"]]


def test_a_check_writes_its_table_and_pictures_for_the_owner_alone(measured, tmp_path):
    written = {path.name: path for path in measured.write(tmp_path / "out")}
    assert {stat.S_IMODE(path.stat().st_mode) for path in written.values()} == {0o600}
    table = pd.read_csv(written["scan-quality.csv"])
    assert len(table) == 140 and table.site[0] == "'=$x^$ 北" and "does not exist" in table.cause[10]
    assert "<b>" not in written["check.html"].read_text()
    assert has_colour(quality_plot(measured.quality), (230, 159, 0)) and "scan-quality.png" in written
    surlon.check(study_of(), cohort(tmp_path)).write(tmp_path / "out")
    assert not written["scan-quality.csv"].exists()


def has_colour(picture, colour):
    return (np.abs(np.asarray(picture, int) - colour).max(axis=-1) <= 3).any()


def test_the_sheet_shows_a_failed_file_as_it_lies(tmp_path):
    bright_on_top = np.broadcast_to(np.arange(12.0, dtype=np.float32), (12, 12, 12))
    path = save_volume(tmp_path / "a.nii", bright_on_top, np.eye(4))
    table = pd.DataFrame({"id": ["p"], "month": 0, "end": 9, "died": 1, "scan": path})
    found = surlon.check(study_of(image="scan", scans={"align": False, "method": "intensity"}), table)
    assert "is not in the template's space" in found.problems[0]
    coronal = np.asarray(contact_sheet(found.quality))[10:155, 240, 0].astype(int)
    assert coronal[0] > 240 and coronal[-1] < 15 and (np.diff(coronal) <= 0).all()


def test_the_sheet_shows_tissue_and_only_a_later_scans_change(tmp_path):
    found = surlon.check(scan_study(), cohort(tmp_path, 1))
    arrays = np.zeros((2, 3, 8, 10, 8), np.float32)
    arrays[:, 0, :4], arrays[:, 1, 4:], arrays[1, 2, :4], arrays[1, 2, 4:] = 1, 1, -0.1, 0.1
    scans = replace(found.scans, arrays=arrays, settings=ScanSettings(method="morphometry"))
    sheet = contact_sheet(ScanQuality.of(found.records, scans))
    cell = sheet.width // 3
    assert [sheet.getpixel((x, 80)) for x in (40, 130)] == [(255, 255, 255), (25, 89, 204)]
    shrunk, grown = (sheet.getpixel((2 * cell + x, 80)) for x in (40, 130))
    assert shrunk[2] > 3 * shrunk[0] and grown[0] > 3 * grown[2]


def test_the_sheet_shows_pictures_in_colour(tmp_path):
    colours = np.zeros((32, 32, 3), np.uint8)
    colours[:16], colours[16:] = (200, 40, 90), (30, 120, 60)
    Image.fromarray(colours).save(tmp_path / "a.png")
    table = pd.DataFrame({"id": ["p"], "month": 0, "end": 9, "died": 1, "scan": tmp_path / "a.png"})
    sheet = contact_sheet(surlon.check(study_of(image="scan", scans={"method": "pictures"}), table).quality)
    assert has_colour(sheet, (200, 40, 90)) and has_colour(sheet, (30, 120, 60))


def test_one_failure_of_two_scans_stops_the_study_since_either_may_be_the_wrong_one():
    assert [most_failures(scans, 0.1) for scans in (2, 3)] == [0, 1]
