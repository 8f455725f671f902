"""Times, outcomes, eligibility and the cohort flow."""

import hashlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.made_up import STATED, assert_same, refusal, study_of, write
from surlon import Study, UserError, read_records
from surlon.data.cohort.records import Reason
from surlon.estimation.cohort_flow import cohort_flow
from surlon.features.workspace import Workspace
from surlon.questions.follow_up import CountCohort
from surlon.study.local import LocalColumns

TABLE = """id,month,end,died,age,site,part
a,0,20,1,70,x,train
a,6,20,1,70.5,x,train
b,-1,0,0,50,y,test
c,8,30,0,80,y,train
d,0,4,1,81,x,train
"""


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("d,0,4", "d,0,-4", "row 6 (patient d, month 0): 'end' is '-4', so follow-up is negative"),
        ("a,6,20", "a,6,21", "row 3 (patient a, month 6): 'end' is '21', but '20' in"),
        ("a,6,20,1", "a,6,20,0", "row 3 (patient a, month 6): 'died' is '0', but '1' in"),
        ("70.5,x", "70.5,y", "two sites"),
        ("70.5,x,train", "70.5,x,test", "both train and test"),
        ("d,0,4,1", "d,0,4,2", "event_values"),
        ("d,0,4,1", "d,0,4,", "row 6 (patient d, month 0): 'died' is blank"),
        ("a,6", "a,", "every visit needs a time"),
    ],
)
def test_contradictions_name_the_row(old, new, words, tmp_path):
    assert words in refusal(study_of(site="site", split="part"), write(tmp_path / "t.csv", TABLE.replace(old, new)))


def test_every_problem_is_reported_in_one_pass(tmp_path):
    path = write(tmp_path / "t.csv", TABLE.replace("d,0,4", "d,0,-4").replace("80", "old"))
    message = refusal(study_of(numeric=["age", "weight"], categorical={"site": ["x"]}), path)
    assert all(words in message for words in ("negative", "'old'", "no column 'weight'", "does not list"))


def test_the_flow_counts_everyone_once_at_any_split(tmp_path):
    study = study_of(site="site", include={"age": {"min": 55}}, landmarks=[3, 9])
    records = read_records(study, write(tmp_path / "t.csv", TABLE))
    assert (records.left_out.patients.tolist(), records.left_out.reason.tolist()) == (["b"], [Reason.INELIGIBLE])
    sites = [Workspace(study, site) for site in records.by_site().values()]
    assert cohort_flow(lambda question: sum(site.ask(question) for site in sites), study).rows() == [
        ["In the data", "4", "4"],
        ["Left out: not eligible", "1", "1"],
        ["Left out: no visit by the landmark", "1", "0"],
        ["Left out: event by the landmark", "0", "1"],
        ["In the cohort", "2", "2"],
        ["With the event later", "2", "1"],
    ]
    alone = Workspace(study, records.take(np.array([0]))).ask(CountCohort())
    assert np.linalg.norm(alone) == pytest.approx(len(study.prediction.landmarks) ** 0.5)


def test_prediction_reads_no_outcome_and_nothing_later(tmp_path):
    path = write(tmp_path / "t.csv", "id,month,age\na,0,70\na,7,garbled\na,7,1\nb,9,60\n")
    records = read_records(study_of(site="site", numeric=["age"]), path, outcomes=False, until=6)
    assert (records.numeric.tolist(), records.time) == ([[70]], None)
    assert (records.left_out.patients.tolist(), records.left_out.reason.tolist()) == (["b"], [Reason.NO_VISIT])
    assert len(read_records(study_of(numeric=["age"]), path, outcomes=False, until=-1)) == 0


def test_keys_depend_on_the_patient_alone(tmp_path):
    records = read_records(study_of(), write(tmp_path / "t.csv", TABLE))
    assert records.keys[0] == int.from_bytes(hashlib.blake2b(b"a").digest()[:8], "little")
    study = study_of(patient=None, visit_time=None, site="site", numeric=["x"])
    rows = read_records(study, write(tmp_path / "t.csv", "end,died,x,site\n5,1,2,p\n5.0,yes,2.00,q\n5,1,3,p\n"))
    assert rows.patients.tolist() == ["1", "2", "3"]
    assert rows.keys[0] == rows.keys[1] != rows.keys[2]


def test_ages_dates_and_elapsed_times_agree():
    elapsed = pd.DataFrame({"id": [1, 1, 2], "month": [0, 4, 0], "end": [8, 8, 4], "died": [1, 1, 0]})
    expected = read_records(study_of(time_unit="years"), elapsed)
    entry = np.array([60.1, 60.1, 70.7])
    ages = elapsed.assign(month=elapsed.month + entry, end=elapsed.end + entry, entry=entry)
    assert_same(read_records(study_of(time_unit="years", origin="entry"), ages), expected)
    dated = elapsed.assign(**{name: pd.to_datetime((2001 + elapsed[name]).astype(str)) for name in ("month", "end")})
    for frame in (dated, dated.assign(end=elapsed.end)):
        assert_same(read_records(study_of(time_unit="years", origin="first_visit"), frame), expected)
    serial = elapsed.assign(month=elapsed.month + 43_000, end=elapsed.end + 43_000)
    assert "Format the column as dates" in refusal(study_of(origin="first_visit"), serial)


def test_a_table_of_patients(tmp_path):
    visits = write(tmp_path / "v.csv", "id,month\n1,0\n1,6\n2,0\n3,0\n")
    patients = write(tmp_path / "p.csv", "ID,end,died,age\n2,9,0,60\n1,20,1,70\n4,5,0,50\n")
    study = study_of(patients=patients, numeric=["age"])
    records = read_records(study, visits)
    assert (records.numeric[:, 0].tolist(), records.time.tolist()) == ([70, 70, 60], [20, 9])
    assert dict(zip(records.left_out.patients, records.left_out.reason, strict=True)) == {
        "3": Reason.NOT_IN_PATIENT_TABLE,
        "4": Reason.NO_VISIT,
    }
    assert "'3'" in records.notes[0] and "'4'" in records.notes[1]
    write(patients, "id,end,died,age\n2,9,0,60\n1,20,1,70\n003,5,0,50\n2,9,0,61\n")
    assert "007 is not 7" in refusal(study, visits) and "also in row 2" in refusal(study, visits)


def test_recoding_missing_codes_and_repeated_rows(tmp_path):
    path = write(tmp_path / "t.csv", "id,month,end,died,x,sex\na,0,9,1,5,1\na,0,9,1,-99.0,1.0\nb,0,9,0,trace,F\n")
    recode = {"sex": {"1": "male", "f": "female"}, "x": {"trace": 0.1}}
    study = study_of(
        numeric=["x"], categorical={"sex": ["female", "male"]}, recode=recode, missing=[-99], same_time="last"
    )
    records = read_records(study, path)
    np.testing.assert_array_equal(records.numeric[:, 0], [5, 0.1])
    assert records.categorical[:, 0].tolist() == [1, 0]
    assert "read as one visit" in records.notes[0]


def test_a_site_maps_its_own_names_and_units(tmp_path):
    study = study_of(numeric=["age"], site="site", patients=tmp_path / "elsewhere.csv", time_unit="years")
    path = write(tmp_path / "t.csv", "nr,month,end,died,age_months\na,6,24,tot,840\n")
    local = LocalColumns(
        columns={"id": "nr", "age": "age_months"},
        time_unit="months",
        scale={"age": 1 / 12},
        recode={"died": {"tot": 1}},
    )
    records = read_records(study, path, local=local)
    assert (records.visit_time, records.time, records.event, records.numeric) == (0.5, 2, True, 70)


@given(
    st.lists(st.lists(st.sampled_from(["CN", "MCI", "MCI", "AD", ""]), min_size=1, max_size=6), min_size=1, max_size=6),
    st.integers(1, 3),
    st.sampled_from(["visit", "midpoint"]),
)
def test_derived_outcomes_match_a_loop(histories, confirm, onset):
    expected = {}
    for patient, history in enumerate(histories):
        known = [(6 * at, diagnosis) for at, diagnosis in enumerate(history) if diagnosis]
        if known and known[0][0] <= 6 and known[0][1] == "MCI":
            expected[str(patient)] = known[-1][0], False
            for at in reversed(range(len(known))):
                if [diagnosis for _, diagnosis in known[at : at + confirm]] == ["AD"] * confirm:
                    expected[str(patient)] = (
                        known[at][0] if onset == "visit" else (known[at - 1][0] + known[at][0]) / 2,
                        True,
                    )
    rows = [(patient, 6 * at, dx) for patient, history in enumerate(histories) for at, dx in enumerate(history)]
    outcome = {"column": "dx", "from": ["MCI"], "to": ["AD"], "onset": onset, "confirm_visits": confirm}
    records = read_records(
        study_of(time=None, event=None, outcome=outcome), pd.DataFrame(rows, columns=["id", "month", "dx"])
    )
    assert dict(zip(records.patients, zip(records.time, records.event, strict=True), strict=True)) == expected
    assert len(records) + len(records.left_out) == len(histories)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"numeric": ["End"]}, "gives the outcome away"),
        ({"event_values": [1]}, "both event_values and censored_values"),
        ({"event_values": [1], "censored_values": ["1.0"]}, "more than once"),
        ({"time": None}, "name the time and event"),
        ({"categorical": {"sex": ["f", "F"]}}, "letter case"),
        ({"recode": {"sx": {"1": "f"}}}, "does not use"),
        ({"scans": {"slices": [90]}}, "from 0 to 1"),
        ({"scans": {"size": [4000, 4000, 4000]}}, "limit"),
    ],
)
def test_unsound_studies_are_refused(changes, words):
    with pytest.raises(UserError, match=words):
        study_of(**changes)


def test_a_study_survives_being_stored():
    for study in (study_of({"preset": "tadpole-cn-mci"}), study_of(STATED, image=["a", "b"], scans={"volume": True})):
        assert Study.model_validate_json(study.model_dump_json()) == study
    assert (study.scan_channels, study.scans.size) == (2, (48, 56, 48))


DERIVED = {"time": None, "event": None, "outcome": {"column": "dx", "from": ["MCI"], "to": ["AD"]}}


def test_a_row_without_a_diagnosis_hides_none(tmp_path):
    rows = "a,0,MCI\na,9,AD\na,9,\nb,0,MCI\nb,9,AD\nb,9,MCI\nc,0,MCI\nc,9,MCI\nc,20,-99\n"
    study = study_of(**DERIVED, same_time="last", missing=[-99])
    records = read_records(study, write(tmp_path / "t.csv", "id,month,dx\n" + rows))
    assert (records.time.tolist(), records.event.tolist()) == ([9, 9, 9], [True, False, False])


def test_a_listed_level_is_never_a_missing_code(tmp_path):
    path = write(tmp_path / "t.csv", "id,month,end,died,x,ward\na,0,20,1,9,9\nb,0,20,1,−99,-99\n")
    records = read_records(study_of(numeric=["x"], categorical={"ward": [8, 9]}, missing=[9, -99]), path)
    assert np.isnan(records.numeric).all() and records.categorical[:, 0].tolist() == [1, -1]


@pytest.mark.parametrize(
    ("old", "new", "changes", "words"),
    [
        ("a,6,20", "a,26,20", {}, "row 3 (patient a, month 26) is after the end of follow-up, 20"),
        ("a,6,20", "a,-99,20", {"missing": [-99]}, "row 3 (patient a): 'month' is '-99'"),
        ("d,0,4", "d,0,999", {"missing": [999]}, "row 6 (patient d, month 0): 'end' is '999'"),
        ("", "", {"patient": None}, "each row is read as another patient"),
        ("died", "alive", {"event": "alive"}, "is read as the event"),
        ("80,y", "80,None", {"categorical": {"site": ["x", "y"]}}, "'None' in 'site' is read as missing"),
    ],
)
def test_doubtful_readings_are_noted(old, new, changes, words, tmp_path):
    assert not read_records(study_of(), write(tmp_path / "t.csv", TABLE)).notes
    (note,) = read_records(study_of(**changes), write(tmp_path / "t.csv", TABLE.replace(old, new))).notes
    assert words in note


def test_a_sites_settings_are_never_dropped_in_silence(tmp_path):
    study, path = study_of(numeric=["age"]), write(tmp_path / "t.csv", "id,month,end,died,Alter\na,0,9,1,840\n")
    alike = read_records(study, path, local=LocalColumns(columns={"Age": "Alter"}, scale={"AGE": 1 / 12}))
    assert (alike.numeric, alike.notes) == (70, ())
    own_name = read_records(study, path, local=LocalColumns(columns={"age": "Alter"}, scale={"Alter": 1 / 12}))
    assert "scale names 'Alter'" in own_name.notes[0]
