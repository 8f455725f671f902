import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import surlon
from benchmarks.known_risk import (
    HAZARD,
    crossing_model,
    evaluate_everyone,
    known_cohort,
    known_model,
    known_study,
)
from surlon.commands.evaluate import app
from surlon.core.errors import UserError
from surlon.features.workspace import Workspace
from surlon.models.files import read_model
from surlon.reports.site import write_site_report
from surlon_sim.simulation import simulate

STUDY = known_study(landmarks=[0, 6], horizons=[12, 24])


def table(patients, seed=0):
    records = known_cohort(patients, seed)
    return pd.DataFrame({"x": records.numeric[:, 0], "time": records.time, "event": records.event})


def test_the_command_finds_a_low_baseline_and_recalibration_mends_it(tmp_path):
    trained_with_sites = STUDY.with_settings(data={"site": "hospital", "split": "fold"})
    surlon.Model.of(known_model(trained_with_sites, hazard=HAZARD / 2)).save(tmp_path / "model")
    table(3000).to_csv(tmp_path / "new.csv", index=False)
    arguments = [tmp_path / "model", tmp_path / "new.csv", "--out", tmp_path / "out", "--recalibrate"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    assert "too low" in " ".join(result.output.split())
    metrics = pd.read_csv(tmp_path / "out" / "metrics.csv").set_index(["metric", "landmark", "horizon"])["value"]
    assert metrics["observed_over_expected", 0, 12] > 1.5
    assert metrics["calibration_slope", 0, 24] == pytest.approx(1, abs=0.1)
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "After recalibration" in page and "before it leaves the site" in page
    old, new = (surlon.evaluate(tmp_path / name, table(3000, 1)).summary.evaluation for name in ("model", "out/model"))
    assert new.mean("observed_over_expected") == pytest.approx(1, abs=0.08)
    assert new.mean("auc") == old.mean("auc")
    assert read_model(tmp_path / "out" / "model").study == trained_with_sites


def test_a_table_of_ones_own_is_evaluated_without_small_cells():
    found = surlon.evaluate(known_model(STUDY), table(80)).summary.evaluation
    exact = evaluate_everyone(known_model(STUDY.with_settings(privacy={"min_cell": 1})), known_cohort(80, 0))
    assert found.mean("auc") == pytest.approx(exact.mean("auc"))


def test_an_overconfident_model_has_a_slope_below_one():
    found = surlon.evaluate(known_model(STUDY, effect=2), table(3000))
    assert found.summary.evaluation.mean("calibration_slope") == pytest.approx(0.5, abs=0.05)


def test_another_hospitals_names_and_units(tmp_path):
    frame = table(80)
    (tmp_path / "local.toml").write_text('columns = { x = "marker" }\nscale = { x = 0.5 }\n')
    theirs = frame.assign(marker=2 * frame["x"]).drop(columns="x")
    found = surlon.evaluate(known_model(STUDY), theirs, local=tmp_path / "local.toml")
    pd.testing.assert_frame_equal(found.metrics, surlon.evaluate(known_model(STUDY), frame).metrics)


def test_a_federation_gives_the_pooled_validation(tmp_path):
    model, frame = known_model(STUDY, hazard=HAZARD / 2), table(400)
    pooled = simulate(STUDY.with_settings(simulation={"sites": 1}), data=frame, evaluate=model, recalibrate=True)
    apart = simulate(STUDY, tmp_path, data=frame, evaluate=model, recalibrate=True)
    metrics = apart.metrics
    pd.testing.assert_frame_equal(metrics[metrics["scope"] == "global"], pooled.metrics, atol=1e-7)
    assert (metrics["scope"].nunique(), metrics["patients"].max()) == (5, 400)
    saved = read_model(tmp_path / "model").baseline.cumulative_hazard
    np.testing.assert_allclose(saved, pooled.model.baseline.cumulative_hazard, atol=1e-7)


def test_no_saved_file_names_a_patient(tmp_path):
    frame, study = (
        table(300).assign(id=[f"SECRET-{n}" for n in range(300)]),
        STUDY.with_settings(data={"patient": "id"}),
    )
    frame[["id", "x"]][2:].to_csv(tmp_path / "patients.csv", index=False)
    study, visits = study.with_settings(data={"patients": tmp_path / "patients.csv"}), frame.drop(columns="x")
    model = simulate(study.with_settings(simulation={"sites": 1}), tmp_path / "out" / "run", data=visits).model
    found = surlon.evaluate(model, visits, tmp_path / "out" / "new", patients=study.data.patients, recalibrate=True)
    write_site_report(Workspace(study, surlon.read_records(study, visits)), model, tmp_path / "out" / "site")
    assert "SECRET-1" in found.reading_notes[0]
    saved = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert len(saved) >= 11
    assert not [path for path in saved if b"SECRET" in path.read_bytes()]


def test_a_study_with_other_inputs_is_refused(tmp_path):
    other = known_study().with_settings(data={"numeric": ["y"]})
    with pytest.raises(UserError, match=r"\[data\] numeric, \[prediction\] landmarks"):
        simulate(other, tmp_path / "out", data=table(50), evaluate=known_model(STUDY))
    with pytest.raises(UserError, match="needs a trained model"):
        simulate(STUDY, tmp_path / "out", data=table(50), recalibrate=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model", "frame", "message"),
    [
        (known_model, table(12), "recalibration needs 10"),
        (known_model, table(50).drop(columns="event"), "event"),
        (known_model, table(50).assign(time=0), "nobody has a visit by a landmark"),
        (crossing_model, table(12), "recalibration needs 10"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, model, frame, message):
    with pytest.raises(UserError, match=message):
        surlon.evaluate(model(STUDY), frame, tmp_path / "out", recalibrate=True)
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(UserError, match="new folder"):
        surlon.evaluate(known_model(STUDY), table(50), tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == "mine"
