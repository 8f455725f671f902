"""`surlon explain` and `surlon.explain`, as a user meets them."""

from html import escape

import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from PIL import Image
from typer.testing import CliRunner

import surlon
from explanation.small import ODD_NAME, small_cohort, small_model, small_records, small_study
from surlon import UserError
from surlon.cli import app
from surlon.core.terminal import unwatched
from surlon.data.scans.preparing import VisitFiles, prepare_scans
from surlon.explanation.spaces import spaces_of
from surlon.features.design import Design

ODD_ID = "=../<b>$x$"


def trained(study):
    return small_model(study, small_records(study))


@pytest.fixture(scope="module")
def model():
    return trained(small_study())


@pytest.fixture
def table(tmp_path):
    small_cohort(patients=3).write(tmp_path)
    return tmp_path / "visits.csv"


def edited(table, change):
    change(pd.read_csv(table, dtype=str)).to_csv(table, index=False)


def test_the_command_writes_a_page_on_which_text_stays_text(model, table, tmp_path):
    edited(table, lambda rows: rows.replace({"patient": {"001": ODD_ID}}))
    surlon.Model.of(model).save(tmp_path / "model")
    out, before = tmp_path / "new" / "out", set(tmp_path.rglob("*"))
    arguments = ["explain", tmp_path / "model", table, "--patient", ODD_ID, "--out", out, "--landmark", "6"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    pictures = ["contributions", "effect_all_visits", "effect_change"]
    pictures += [f"sensitivity_{name}" for name in ("all_visits", "visit_1", "visit_2")]
    tables = ["predictions", "survival", "contributions", "occlusion"]
    names = {"explanation.html", *(f"{name}.png" for name in pictures), *(f"{name}.csv" for name in tables)}
    assert set(tmp_path.rglob("*")) - before == {out.parent, out, *(out / name for name in names)}
    assert all(np.asarray(Image.open(out / f"{name}.png")).std() > 10 for name in pictures)
    page, predictions = (out / "explanation.html").read_text(), pd.read_csv(out / "predictions.csv")
    assert f"<h1>Patient {escape(ODD_ID)}</h1>" in page
    assert escape(ODD_NAME) in page
    assert "<b>$" not in page
    assert page.count("<img") == page.count('src="data:') == 1 + len(pictures)
    assert set(predictions["patient"]) == {f"'{ODD_ID}"}
    assert f"'{ODD_NAME}" in set(pd.read_csv(out / "contributions.csv")["input"])
    said = f"is {1 - predictions['survival'][0]:.0%} within 12 months"
    assert said in page
    assert "doubles the hazard" in page
    assert said in " ".join(result.output.split())


@pytest.mark.parametrize(("landmark", "shown"), [(None, [6, 18]), (12, [6, 12]), ("7,9", [6, 7, 9]), (6, [6])])
def test_the_curves_are_the_predictions_at_successive_landmarks(model, table, landmark, shown):
    found = surlon.explain(model, table, "001", landmark=landmark, horizons=[7, 20])
    expected = surlon.predict(model, table, shown, [7, 20]).query("patient == '001'").reset_index(drop=True)
    pd.testing.assert_frame_equal(found.predictions, expected)
    curves = found.curves.set_index(["landmark", "time"])["survival"]
    assert [curves[row.landmark, row.landmark + row.horizon] for row in expected.itertuples()] == [*expected.survival]
    assert [curves[time, time] for time in shown] == [1] * len(shown)
    assert found.case.score == pytest.approx(expected["risk_score"].iloc[-1])


def test_the_latest_visit_of_a_data_frame_without_outcomes(model, table):
    rows = pd.read_csv(table, dtype={"patient": str}).drop(columns=["end", "ill"]).query("month < 20")
    rows = rows.assign(scan=f"{table.parent}/" + rows["scan"])
    found = surlon.explain(model, rows, "002", landmark="latest")
    assert found.predictions["landmark"].unique().tolist() == [6, 17]
    expected = surlon.predict(model, rows, "latest").query("patient == '002'")
    assert found.explained["survival"].tolist() == expected["survival"].tolist()


def test_a_window_moves_the_visits_and_the_curves(table):
    late = trained(small_study(kind="cox", image=None).with_settings(prediction={"visit_window": 7}))
    found = surlon.explain(late, table, "000", landmark=6)
    assert found.case.history.visit_time.tolist() == [0, 5, 12]
    assert found.curves["time"].agg(["min", "max"]).tolist() == [13, 37]


def test_a_model_whose_curves_may_cross_is_explained_without_hazard_ratios(table, tmp_path):
    found = surlon.explain(trained(small_study(kind="promise", image=None)), table, "000", tmp_path / "out")
    for _, curve in found.curves.groupby("landmark")["survival"]:
        assert curve.is_monotonic_decreasing
        assert curve.iloc[0] == pytest.approx(1)
    assert "doubles the hazard" not in (tmp_path / "out" / "explanation.html").read_text()


def test_other_patients_and_later_visits_are_not_read(model, table):
    before = surlon.explain(model, table, "001", landmark=12)
    rows = pd.read_csv(table, dtype=str)
    unread = (rows["patient"] != "001") | (rows["month"].astype(int) > 12)
    for name in rows["scan"][unread]:
        (table.parent / name).unlink()
    edited(table, lambda rows: rows.assign(age=rows["age"].mask(unread, "old")))
    after = surlon.explain(model, table, "001", landmark=12)
    np.testing.assert_array_equal(after.occlusion.by_region, before.occlusion.by_region)
    pd.testing.assert_frame_equal(after.contributions, before.contributions)


def test_a_patient_without_scans_gets_the_rest(model, table, tmp_path):
    edited(table, lambda rows: rows.assign(scan=""))
    assert surlon.explain(model, table, "001", tmp_path / "out").occlusion is None
    assert "average stands in: scan" in (tmp_path / "out" / "explanation.html").read_text()


def test_a_table_without_ids_is_explained_by_row(tmp_path):
    rows = small_cohort().visits.query("month == 0")[["end", "ill", "age"]]
    data = {"time": "end", "event": "ill", "time_unit": "months", "numeric": ["age"]}
    study = surlon.load_study(
        {"data": data, "model": {"kind": "cox"}, "prediction": {"landmarks": [0], "horizons": [9]}}
    )
    found = surlon.explain(small_model(study, surlon.read_records(study, rows)), rows, 11, tmp_path)
    assert found.contributions[["input", "value"]].to_numpy().tolist() == [["age", f"{rows['age'].iloc[10]:g}"]]


@pytest.mark.parametrize(
    ("patient", "options", "message"),
    [
        ("1", {}, "has no patient '1'. Did you mean '001'"),
        ("nobody", {}, "has no patient 'nobody'. Its ids are '000'"),
        ("002", {"landmark": 6}, r"visits.csv: patient '002' has no prediction to explain \(no visit by the landmark"),
        ("001", {"landmark": "latest"}, "last visit after the last landmark.*from 6 to 18 months"),
        ("001", {"landmark": 40}, "outside what the model knows"),
        ("001", {"detail": 0}, "Give 1 or more"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(model, table, tmp_path, patient, options, message):
    edited(table, lambda rows: rows.query("patient != '002' or month == '12'"))
    with pytest.raises(UserError, match=message):
        surlon.explain(model, table, patient, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_an_ineligible_patient_is_refused(model, table):
    strict = model.replace(study=model.study.with_settings(data={"include": {"age": {"min": 200}}}))
    with pytest.raises(UserError, match="not eligible"):
        surlon.explain(strict, table, "001")


def test_nothing_is_overwritten(model, table):
    content = table.read_bytes()
    for out in (table, table.parent):
        with pytest.raises(UserError, match="in use already"):
            surlon.explain(model, table, "001", out)
    assert table.read_bytes() == content
    assert not (table.parent / "explanation.html").exists()


def test_a_volumes_map_lies_on_the_anatomy_that_it_is_about(tmp_path):
    size, scans = (8, 12, 8), {"template": "none", "align": False, "normalise": "none"}
    model = trained(small_study(size, scans=scans, kind="cox", patches=2))
    brightness = np.array(
        [0.1 * ("mean" in block) for block in Design(model.study, model.predictor.scaling).of_columns("block")]
    )
    model = model.replace(predictor=model.predictor.replace(linear=brightness))
    values = model.predictor.scaling.scan_mean[0].copy()
    values[4:, 6:, :4] += 5
    # Stored back to front, right to left and with its axes in another order.
    affine = np.array([[0, -2, 0, 30], [0, 0, 3, -50], [-4, 0, 0, 10], [0, 0, 0, 1.0]])
    stored = values[::-1, :, ::-1].transpose(2, 0, 1)
    nibabel.save(nibabel.Nifti1Image(stored, affine), tmp_path / "scan.nii.gz")
    rows = small_cohort(patients=1).visits[:1].assign(scan=str(tmp_path / "scan.nii.gz"))
    surlon.explain(model, rows, "000", tmp_path / "out")

    def millimetres(chosen, affine):
        return sorted(map(tuple, nibabel.affines.apply_affine(affine, np.argwhere(chosen)).round(3).tolist()))

    file = tmp_path / "out" / "effect_all_visits.nii.gz"
    image = nibabel.load(file)
    assert millimetres(image.get_fdata() == image.get_fdata().max(), image.affine) == millimetres(stored > 3, affine)
    assert sitk.ReadImage(file).GetSpacing() == (2, 3, 4)


def test_each_map_follows_its_own_scans_registration(tmp_path):
    from data.made_up import blob

    settings, values = small_study((12, 12, 12), scans={"template": "none", "normalise": "none"}).scans, blob((24,) * 3)
    visits = []
    for shift in (0, 3):
        nibabel.save(nibabel.Nifti1Image(np.roll(values, shift, 0), np.diag([6, 6, 6, 1])), tmp_path / f"{shift}.nii")
        visits.append(VisitFiles(0, (str(tmp_path / f"{shift}.nii"),)))
    prepared = prepare_scans(visits, 1, settings, unwatched).arrays[:, 0]
    for visit, scan, space in zip(visits, prepared, spaces_of(visits, settings), strict=True):
        own, back = nibabel.load(visit.paths[0]).get_fdata(), space.nifti(scan, smooth=False).get_fdata()
        likeness = [np.corrcoef(np.roll(own, shift, 0).ravel(), back.ravel())[0, 1] for shift in range(-3, 4)]
        assert np.argmax(likeness) == 3
