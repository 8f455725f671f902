"""What `min_cell` leaves out: rare values, and landmarks that hardly differ. And how two cohorts are told apart."""

from dataclasses import replace

import numpy as np
import pytest

import surlon
from surlon.data.cohort.roles import Selection
from surlon.estimation.fit import fit_model
from surlon.estimation.scaling import fit_scaling
from surlon.features.table import column_names
from surlon.features.workspace import Workspace
from surlon.questions.differences import fingerprint_of
from training import small


def steady(patients=150):
    """Three visits each, with nothing missing, and everyone followed beyond the landmarks. And each row's patient."""
    first = small.table(patients).groupby("id").first().reset_index().fillna({"b": 0.3})
    frame = first.loc[first.index.repeat(3)].assign(month=[0, 1, 2] * patients, end=lambda rows: rows.end + 8)
    return frame.reset_index(drop=True), np.arange(patients).repeat(3)


def left_out(frame, view=0, min_cell=10):
    study = small.study(model={"changes": True}, privacy={"min_cell": min_cell})
    fitted = fit_scaling(Workspace(study, surlon.read_records(study, frame)).ask, study, small.EVERYONE)
    gains = dict(zip(column_names(study), fitted.scaling.table_gain[view], strict=True))
    assert view or {name for name, gain in gains.items() if not gain} == {note.split("'")[1] for note in fitted.notes}
    return {name for name, gain in gains.items() if not gain}


@pytest.mark.parametrize(("usual", "other"), [(0, 1), (1, 0), (0, 5000), (2, 1), (0.05, 0.051), (120, 125), (137, 0)])
def test_a_value_counts_once_min_cell_patients_have_it(usual, other):
    frame, patient = steady()
    for patients, expected in ((9, {"a"}), (10, set())):
        assert left_out(frame.assign(a=np.where(patient < patients, other, usual))) == expected
    assert not left_out(frame.assign(a=np.where(patient < 1, other, usual)), min_cell=1)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((70, 70, 10), set()),
        ((71, 70, 9), {"arm = z"}),
        ((9, 61, 80), {"arm = z"}),
        ((5, 140, 5), {"arm = z"}),
        ((4, 141, 5), {"arm = y", "arm = z"}),
    ],
)
def test_no_mix_of_indicators_singles_out_a_rare_level(sizes, expected):
    frame, patient = steady()
    assert left_out(frame.assign(arm=np.repeat(list("xyz"), sizes)[patient])) == expected


@pytest.mark.parametrize("view", [1, 2], ids=["change", "slope"])
def test_a_change_counts_once_min_cell_patients_have_one(view):
    frame, patient = steady()
    for patients in (9, 10):
        changing = frame.assign(a=frame.a + frame.month * (patient < patients))
        assert ("a" in left_out(changing, view)) == (patients == 9) and not left_out(changing)


def test_a_landmark_that_a_later_one_stands_for_has_nearly_breslows_baseline():
    frame, patient = steady(400)
    frame.loc[patient < 6, ["end", "died"]] = np.column_stack([5 + patient[patient < 6] % 3, np.ones(18)])
    study = small.study(model={"kind": "cox"}, prediction={"time_step": 1})
    records = surlon.read_records(study, frame)
    fit = fit_model(small.job_of(study, records))
    assert [note for note in fit.notes if "between landmark 4 and the next" in note]

    forecast, horizons = fit.model.forecast(records, 4), np.array([1.0, 3, 6, 12, 24])
    time, event = records.outcome
    risk = np.exp(forecast.score)
    steps = np.array([event[time == at].sum() / risk[time >= at].sum() for at in range(5, 30)])
    expected = np.outer(risk, steps.cumsum()[horizons.astype(int) - 1])
    np.testing.assert_allclose(-np.log(forecast.survival(horizons)), expected, rtol=0.03)


@pytest.mark.parametrize("like", [lambda a: a, lambda a: 1 - a], ids=["same", "opposite"])
def test_a_column_counts_once_it_departs_from_another_in_min_cell_patients(like):
    frame, patient = steady()
    frame["a"] = patient % 2
    for patients, expected in ((0, set()), (9, {"b"}), (10, set())):
        departs = (patient % 15 == 0) & (patient < 15 * patients)
        assert left_out(frame.assign(b=like(frame.a ^ departs))) == expected


def differences(one, two, selection=small.EVERYONE):
    """Between two pairs of a study and its records: who moved, and with the changes to table, scans and outcome."""
    one, two = (fingerprint_of(Workspace(*each)) for each in (one, two))
    assert one.differences(two, selection, selection) == two.differences(one, selection, selection)
    return one.differences(two, selection, selection)


def test_fingerprints_differ_by_the_patients_who_came_went_or_changed():
    study, (frame, patient) = small.study(), steady(40)

    def found(other, settings=study, selection=small.EVERYONE):
        pairs = ((own, surlon.read_records(own, rows)) for own, rows in ((study, frame), (settings, other)))
        return differences(*pairs, selection)

    assert found(frame.sample(frac=1, random_state=0)) == [0] * 4
    assert found(frame[patient > 2]) == [3, 3, 0, 3]
    assert found(frame.drop(index=[0, 1, 5])) == [2, 2, 0, 2]
    assert found(frame.assign(id=frame.id.where(patient > 0, "new"))) == [2, 2, 0, 2]
    for column, value in {"a": 7, "b": np.nan, "end": 99, "died": 1 - frame.died, "month": frame.month / 2}.items():
        expected = [0, 4, 0, 0] if column in "ab" else [0, 0, 0, 4]
        assert found(frame.assign(**{column: frame[column].where(patient > 3, value)})) == expected
    # Only the columns that both studies read are compared.
    fewer = study.with_settings(data={"numeric": ["b"]})
    assert found(frame.assign(a=0, b=frame.b + (patient < 2)), fewer) == [0, 2, 0, 0]
    parts = [found(frame[patient > 19], selection=Selection(role=role))[0] for role in ("train", "test")]
    tested = Selection(role="test").mask(surlon.read_records(study, frame[patient <= 19]), study).sum()
    assert parts == [20 - tested, tested] and 0 < tested < 20


def test_a_fingerprint_notices_another_scan():
    study = small.scan_study()
    records = small.with_scans(study, small.table(20))
    scans = records.scans.copy()
    scans[records.scan_index[Workspace(study, records).selected_visits(small.EVERYONE)].max(), 0, 0, 0] += 1
    assert differences((study, records), (study, replace(records, scans=scans))) == [0, 0, 1, 0]
