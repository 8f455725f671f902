import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import surlon
from surlon.commands.predict import app
from surlon.core.errors import UserError
from surlon.survival.baseline import Baseline
from surlon_sim import simulate
from training import small


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model in which both the linear score and the network matter, and its table, with scans on disk."""
    folder, frame = tmp_path_factory.mktemp("trained"), small.table(100)
    frame["scan"] = [str(folder / f"{row}.npy") for row in frame.index]
    for row, path in frame.scan.items():
        np.save(path, np.random.default_rng(row).normal(frame.a[row], 1, (9, 12)))
    study = small.scan_study(training={"max_steps": 2, "penalizer": 0.1}, model={"sequence_layers": 2})
    model = simulate(study, data=frame).model
    stirred = model.predictor.network + np.random.default_rng(0).normal(0, 0.2, len(model.predictor.network))
    model = model.replace(predictor=model.predictor.replace(network=stirred.astype(np.float32)))
    model.save(folder / "model")
    return folder / "model", frame, model


def test_a_saved_model_predicts_as_it_did(trained):
    folder, frame, model = trained
    pd.testing.assert_frame_equal(surlon.predict(folder, frame), surlon.predict(model, frame), check_exact=True)


def test_later_visits_outcomes_and_other_patients_change_nothing(trained):
    folder, frame, _ = trained
    before = surlon.predict(folder, frame, [4, 8])
    later = frame.month > 4
    altered = frame.assign(a=frame.a + 5 * later, scan=frame.scan.mask(later, frame.scan[0]), end=1, died=1)
    after = surlon.predict(folder, altered, [4, 8])
    pd.testing.assert_frame_equal(after[after.landmark == 4], before[before.landmark == 4], check_exact=True)
    assert not after[after.landmark == 8].risk_score.equals(before[before.landmark == 8].risk_score)

    alone = surlon.predict(folder, frame[frame.id == "p0007"].drop(columns=["end", "died"]), [4, 8])
    pd.testing.assert_frame_equal(alone, before[before.patient == "p0007"].reset_index(drop=True), check_exact=True)


def test_a_scan_after_the_landmark_is_not_even_opened(trained):
    folder, frame, _ = trained
    rows = surlon.predict(folder, frame.assign(scan=frame.scan.mask(frame.month > 4, "absent.npy")), 4)
    assert rows.patient.nunique() == 100


def test_status_says_what_was_wrong_with_each_patient(trained):
    folder, frame, _ = trained
    good = {"month": 7, "a": 0.0, "b": 0.0, "arm": "x", "scan": frame.scan[0]}
    cases = {
        "ok": {},
        "imputed: b, scan": {"b": np.nan, "scan": None},
        "out of range: a": {"a": 50.0},
        "stale: last visit": {"month": 0},
        "unscored: no visit by the landmark": {"month": 9},
    }
    table = pd.DataFrame([good | change | {"id": status} for status, change in cases.items()])
    rows = surlon.predict(folder, table, 8, 6)
    assert rows.status.tolist() == rows.patient.tolist() and len(rows) == len(cases)
    assert rows.survival.isna().tolist() == rows.status.str.startswith("unscored").tolist()


def test_latest_is_each_patients_last_visit(trained):
    folder, frame, _ = trained
    rows = surlon.predict(folder, frame, "latest", 6).set_index("patient")
    last = frame.groupby("id").month.max()
    np.testing.assert_array_equal(rows.landmark, last)
    assert (rows.survival.notna() == last.between(4, 8)).all()
    patient = last[last.between(4.1, 7.9)].index[0]
    fixed = surlon.predict(folder, frame, last[patient], 6).set_index("patient")
    assert rows.survival[patient] == fixed.survival[patient]


def test_with_a_window_latest_names_the_landmark_that_gives_the_same_row():
    frame, study = small.table(100), small.study(model={"kind": "cox"}, prediction={"visit_window": 2})
    model = simulate(study, data=frame).model
    rows = surlon.predict(model, frame, "latest", 6).dropna().sort_values("last_visit")
    assert rows.last_visit.iloc[0] < 6 and rows.last_visit.iloc[-1] > 8
    for row in rows.iloc[[0, len(rows) // 2, -1]].itertuples():
        assert surlon.predict(model, frame[frame.id == row.patient], row.landmark, 6).survival[0] == row.survival


@pytest.mark.parametrize(
    ("landmark", "horizons", "message"),
    [
        (2, 6, "trained from 4 to 8"),
        (9, 6, "trained from 4 to 8"),
        (4, 500, "past the"),
        (4, 0, "above 0"),
        ("soon", 6, "not a list"),
    ],
)
def test_what_the_model_cannot_know_is_refused(trained, landmark, horizons, message):
    with pytest.raises(UserError, match=message):
        surlon.predict(trained[0], trained[1], landmark, horizons)


def test_between_landmarks_the_baseline_follows_the_drift_of_the_scores():
    edges = np.arange(5, 400) / 10 + 3.6
    hazard = np.stack([0.1 * (edges - 4), 0.4 * np.maximum(edges - 8, 0)])
    baseline = Baseline(edges=edges.round(9), cumulative_hazard=hazard, follow_up=np.array([40.0, 40]))
    found = baseline.between(small.study().prediction, np.array([4.0, 6, 8]), np.array([10.0]))
    np.testing.assert_allclose(found[:, 0], [1, 2, 4])


@pytest.mark.parametrize(("damage", "message"), [("version", "Upgrade"), ("arrays", "damaged"), ("text", "damaged")])
def test_a_damaged_or_newer_model_is_refused(trained, damage, message, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "model")
    description = json.loads((folder / "model.json").read_text())
    if damage == "arrays":
        (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-4] + b"oops")
    else:
        (folder / "model.json").write_text(
            json.dumps(description | {"format_version": 99}) if damage == "version" else "{"
        )
    with pytest.raises(UserError, match=message):
        surlon.load_model(folder)


def test_the_command_writes_predictions_and_will_not_write_over_the_table(trained, tmp_path):
    folder, frame, _ = trained
    frame.to_csv(tmp_path / "visits.csv", index=False)
    command = [sys.executable, "-m", "surlon", "predict", folder, tmp_path / "visits.csv", "--landmark", "4", "--out"]
    subprocess.run([*command, tmp_path / "rows.csv", "--horizons", "6,12"], check=True, capture_output=True)
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "rows.csv"), surlon.predict(folder, frame, 4), check_dtype=False
    )

    refused = subprocess.run([*command, tmp_path / "visits.csv"], capture_output=True, encoding="utf-8")
    assert refused.returncode == 2 and "another name" in refused.stderr and "Traceback" not in refused.stderr
    assert len(pd.read_csv(tmp_path / "visits.csv")) == len(frame)


def test_the_command_says_what_to_do_about_last_visits_outside_the_landmarks(trained, tmp_path):
    folder, frame, _ = trained
    frame.to_csv(tmp_path / "visits.csv", index=False)
    for landmark, said in (("latest", True), ("8", False)):
        arguments = [folder, tmp_path / "visits.csv", "--landmark", landmark, "--out", tmp_path / "risks.csv"]
        output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
        assert ("trained from 4 to 8 months" in output) == said


def graded(counts, levels, **settings):
    random = np.random.default_rng(0)
    grade = np.repeat(list(counts), list(counts.values()))
    table = pd.DataFrame(
        {"grade": grade, "end": random.exponential(30, len(grade)) + 1, "died": random.random(len(grade)) < 0.7}
    )
    data = {"time": "end", "event": "died", "time_unit": "months", "categorical": {"grade": levels}}
    study = {"data": data, "prediction": {"landmarks": [0], "horizons": [12]}, "evaluation": {"test_fraction": 0}}
    return simulate(surlon.load_study(study | {"model": {"kind": "cox"}}).with_settings(**settings), data=table), table


@pytest.mark.parametrize("levels", [["low", "high", "odd", "new"], ["new", "odd", "low", "high"]])
@pytest.mark.parametrize("settings", [{}, {"model": {"kind": "cnn-lstm", "members": 1}, "training": {"max_steps": 2}}])
def test_a_level_that_training_never_saw_is_unscored_and_a_rare_one_is_named(levels, settings, tmp_path):
    run, table = graded({"low": 150, "high": 150, "odd": 3}, levels, **settings)
    validation = surlon.evaluate(run.model, table, recalibrate=True)
    validation.recalibrated.save(tmp_path)
    for model in (run.model, tmp_path):
        rows = surlon.predict(model, pd.DataFrame({"grade": ["low", "high", "odd", "new", None], "ward": 1}))
        assert rows["status"].tolist() == [
            *["ok"] * 2,
            "rare level: grade=odd",
            "unscored: no training patient had grade=new",
            "imputed: grade",
        ]
        assert rows["risk"].isna().tolist() == [False, False, False, True, False]
    assert any("No training patient had 'grade=new'" in note for note in validation.summary.notes)


def test_a_private_model_names_a_level_that_it_cannot_tell_from_noise():
    privacy = {"epsilon": 3, "expected_patients": 2000}
    run, _ = graded({"low": 1000, "high": 1000}, ["low", "high", "new"], privacy=privacy)
    rows = surlon.predict(run.model, pd.DataFrame({"grade": ["low", "high", "new"]}))
    assert rows["status"].tolist() == ["ok", "ok", "rare level: grade=new"]
