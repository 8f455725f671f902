"""Drafting a study from each kind of data, and checking it."""

import tomllib

import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from typer.testing import CliRunner

import surlon
from data.made_up import adni_table, bids_and_caps, courses, refusal, study_of, write
from surlon.cli import app
from surlon.reports.check_plots import first_event_curves
from surlon.survival.outcome import Outcome


def drafted(tmp_path, table, **options):
    draft = surlon.draft_study(table, relative_to=tmp_path, **options)
    return surlon.load_study(write(tmp_path / "study.toml", draft.text))


def table_titled(found, words):
    return next(table for table in found.tables if words in table.title)


def expected_conversions(patients, start, ends):
    histories = [[diagnosis for _, diagnosis in visits] for _, visits in courses(patients)]
    eligible = [history for history in histories if history[0] == start]
    return len(eligible), sum(bool(set(history) & set(ends)) for history in eligible)


@pytest.mark.parametrize("export", ["adnimerge", "tadpole"])
def test_adni_exports(export, tmp_path):
    path = adni_table(tmp_path / "adni.csv", tadpole=export == "tadpole")
    assert drafted(tmp_path, path).data.preset == f"{export}-mci-ad"
    for conversion, start, ends in (("cn-mci", "CN", ["MCI", "Dementia"]), ("mci-ad", "MCI", ["Dementia"])):
        records = surlon.read_records(study_of({"preset": f"{export}-{conversion}"}), path)
        assert (len(records), records.event.sum()) == expected_conversions(120, start, ends)
    study = study_of({"preset": f"{export}-mci-ad"})
    first = dict(zip(study.data.numeric, surlon.read_records(study, path, outcomes=False).numeric[0], strict=True))
    assert np.isnan(first["FDG"]) and first["RAVLT_forgetting"] == -4 and first.get("ABETA", 1700) == 1700


def test_bids_and_caps(tmp_path):
    bids, caps = bids_and_caps(tmp_path, 12)
    study = drafted(tmp_path, caps, patients=bids)
    assert (study.data.image, study.data.numeric, study.data.site) == ("T1w", ("age_bl", "MMSE"), "site")
    assert study.scans.method == "brain" and not study.scans.asks_for_slices
    # The made-up volumes are as large as heads, and hold no brain.
    linear = surlon.read_records(study.with_settings(scans={"method": "intensity"}))
    assert (len(linear), linear.event.sum()) == expected_conversions(12, "MCI", ["Dementia"])
    raw = drafted(tmp_path, bids).with_settings(scans={"method": "intensity", "align": False})
    np.testing.assert_array_equal(surlon.read_records(raw).scans, linear.scans)
    assert len(linear.scans) == 2 * len(linear)
    by_label = surlon.read_records(raw.with_settings(data={"visit_time": "session_month"}))
    assert by_label.visit_time[:3].tolist() == [0, 6, 12]
    assert "neither BIDS nor CAPS" in refusal(raw, tmp_path)


def test_real_tables_are_drafted_as_they_are(real_data, tmp_path):
    pbc = drafted(tmp_path, real_data / "pbc" / "pbc2.csv")
    assert (pbc.data.visit_time, pbc.data.time, pbc.data.event) == ("year", "years", "status2")
    assert "status" not in pbc.data.inputs
    assert (pbc.prediction.landmarks, pbc.prediction.horizons) == ((0, 2, 4, 6, 8), (1, 2))
    found = surlon.check(pbc.with_settings(prediction={"landmarks": [2]}))
    assert [row[1] for row in table_titled(found, "just miss").rows] == ["278", "118"]
    paquid = surlon.check(drafted(tmp_path, real_data / "paquid" / "paquid.csv"))
    assert paquid.headline == "No problems: 500 patients, 2,250 visits, 128 events."
    lung = surlon.check(drafted(tmp_path, real_data / "lung" / "lung.csv"))
    assert "event_values" in lung.problems[0]
    assert table_titled(lung, "Codes").rows == [["2.0", "not listed", "165"], ["1.0", "not listed", "63"]]


@pytest.mark.parametrize(
    ("unit", "gap", "landmarks"),
    [("years", 1, (0, 2, 4, 6)), ("months", 6, (0, 12, 24, 36)), ("days", 91, (0, 180, 360, 540))],
)
def test_drafted_landmarks_are_round_and_span_the_last_visits(tmp_path, unit, gap, landmarks):
    rows = [
        f"{n},{1.02 * gap * visit},{gap * (n % 10 + 0.5)},{n // 10 % 2},{n % 7}\n"
        for n in range(200)
        for visit in range(n % 10 + 1)
    ]
    table = write(tmp_path / "t.csv", f"id,visit_{unit},followup_{unit},event,age\n" + "".join(rows))
    assert drafted(tmp_path, table).prediction.landmarks == landmarks


def test_awkward_names_survive_the_draft(tmp_path):
    header = 'id,time,event,"a ""b""\n# c",ärm = [x]\n'
    study = drafted(tmp_path, write(tmp_path / "t.csv", header + '1,5,1,2,<b>\n2,9,0,3,"""x"\n'))
    assert surlon.read_records(study).categorical.tolist() == [[1], [0]]
    assert tomllib.loads(surlon.draft_study(write(tmp_path / "u.csv", "p,q\nr,s\n")).text)["data"]


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.eye(8))
    rows = "".join(f"{n},{10 + n},{n % 2},{n % 3},a.npy,[red]x\n" for n in range(12))
    write(tmp_path / "t.csv", f"id,months,event,age,scan,site\n{rows}")
    run = CliRunner().invoke
    assert run(app, ["init", "t.csv"]).exit_code == 0
    assert "exists already" in str(run(app, ["init", "t.csv"]).exception)
    passed = run(app, ["check", "study.toml"])
    assert passed.exit_code == 0 and "[red]x" in passed.output and "12 patients" in passed.output
    assert (tmp_path / "study-check" / "contact-sheet.png").exists()
    write(tmp_path / "bad.csv", f"id,months,event,age,scan,site\n{rows}<b>,5,1,<i>,gone.npy,<u>\n")
    failed = run(app, ["check", "study.toml", "--data", "bad.csv"])
    assert "1 problem." in str(failed.exception) and "gone.npy" in failed.output and "Cohort flow" in failed.output
    page = (tmp_path / "study-check" / "check.html").read_text()
    assert "&lt;b&gt;" in page and not any(tag in page for tag in ("<b>", "<i>", "<u>"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"landmarks": [600]}, "Nobody is in the cohort"), ({"include": {"end": {"min": 99}}}, "left out")],
)
def test_an_empty_cohort_is_a_problem(changes, words, tmp_path):
    found = surlon.check(study_of(**changes), write(tmp_path / "t.csv", "id,month,end,died\n1,0,9,1\n"))
    assert words in found.problems[0]
    found.write(tmp_path / "out")


def test_the_curve_matches_lifelines():
    random = np.random.default_rng(0)
    time, event = random.integers(0, 20, 200).astype(float), random.random(200) < 0.6
    times, survival, _ = first_event_curves(Outcome(time, event))
    np.testing.assert_allclose(survival, KaplanMeierFitter().fit(time, event).predict(times), atol=1e-12)


def test_none_and_minus_are_drafted_as_levels(tmp_path):
    rows = "".join(f"{n},{10 + n},{n % 2},{('None', 'Mild', 'NA')[n % 3]},{'+-'[n > 5]}\n" for n in range(12))
    study = drafted(tmp_path, write(tmp_path / "t.csv", f"id,months,event,edema,amyloid\n{rows}"))
    assert study.data.categorical == {"edema": ("Mild", "None"), "amyloid": ("+", "-")}


def test_a_problem_in_bids_names_the_file_that_has_it(tmp_path):
    bids, _ = bids_and_caps(tmp_path, 3)
    write(bids / "participants.tsv", (bids / "participants.tsv").read_text().replace("\t61", "\told"))
    sessions = bids / "sub-002" / "sub-002_sessions.tsv"
    write(sessions, sessions.read_text().replace("n/a", "high"))
    study = study_of(patient=None, visit_time="session_month", numeric=["age_bl", "MMSE"])
    _, age, score = refusal(study, bids, outcomes=False).splitlines()
    assert age.startswith(f"{bids / 'participants.tsv'}, row 3 ") and score.startswith(f"{sessions}, row 3 ")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('path =\xa0"t.csv"', r"""The line is 'path =\xa0"t.csv"'"""),
        (r'path = "C:\data\t.csv"', "Write a path with /"),
        ('numeric = "age"', "data.numeric: must be a list"),
    ],
)
def test_a_mistyped_study_shows_the_cause(line, words, tmp_path):
    assert words in refusal(write(tmp_path / "study.toml", f"\ufeff[data]\r\n{line}\r\n"), None)


def test_a_subject_twice_in_participants_is_refused_beside_another_table_of_patients(tmp_path):
    bids, _ = bids_and_caps(tmp_path, 3)
    write(tmp_path / "more.csv", "participant_id,weight\nsub-000,60\nsub-001,70\nsub-002,80\n")
    study = study_of(patient=None, visit_time="session_month", numeric=["age_bl"], patients=tmp_path / "more.csv")
    assert len(surlon.read_records(study, bids, outcomes=False)) == 3
    listing = (bids / "participants.tsv").read_text()
    write(bids / "participants.tsv", listing + listing.splitlines()[2].replace("61", "75") + "\n")
    assert "row 5: patient 'sub-001' is also in row 3" in refusal(study, bids, outcomes=False)


def test_a_subject_missing_from_participants_is_not_scored_without_its_inputs(tmp_path):
    bids, _ = bids_and_caps(tmp_path, 3)
    write(bids / "participants.tsv", (bids / "participants.tsv").read_text().replace("sub-001", "sub-1"))
    study = study_of(patient=None, visit_time="session_month", numeric=["age_bl"])
    assert "which has 'sub-1'" in refusal(study, bids, outcomes=False)
    write(bids / "participants.tsv", (bids / "participants.tsv").read_text().replace("sub-1", "sub-009"))
    for inputs, left_out in ((["age_bl"], ["sub-001"]), (["MMSE"], [])):
        study = study_of(patient=None, visit_time="session_month", numeric=inputs)
        assert surlon.read_records(study, bids, outcomes=False).left_out.patients.tolist() == left_out
