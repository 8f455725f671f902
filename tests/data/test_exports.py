"""Exports with a row for each form, as REDCap writes them."""

from datetime import date, timedelta

import numpy as np
import pytest

from data.made_up import assert_same, refusal, study_of, write, write_rows
from surlon import read_records
from surlon.data.cohort.records import Reason
from surlon.study.local import LocalColumns
from surlon_client.data import ApprovedData, data_hash
from surlon_client.settings import DataSet

RAW = ("redcap_event_name", "redcap_repeat_instrument", "redcap_repeat_instance")
LABELLED = ("Event Name", "Repeat Instrument", "Repeat Instance")
FACTS, MEASURES = ("end", "died", "born", "entered", "centre", "part"), ("mmse", "crp", "smoker")
STUDY = study_of(
    visit_time="seen",
    origin="born",
    entry="entered",
    site="centre",
    split="part",
    numeric=["mmse", "crp"],
    categorical={"smoker": ["no", "yes"], "sex": ["f", "m"]},
    include={"centre": {"values": ["x", "y"]}},
)


def clean_visits(random):
    for patient in range(8):
        start = date(2012, 1, 1) + timedelta(int(random.integers(900)))
        facts = {"id": f"p{patient}", "end": start + timedelta(int(random.integers(700, 1500))), "entered": start}
        facts |= {"born": start - timedelta(int(random.integers(400))), "died": random.integers(2)}
        facts |= {"centre": random.choice(["x", "y", "z"]), "part": random.choice(["train", "test"])}
        for visit in range(random.integers(1, 5)):
            values = {"mmse": random.integers(30), "crp": random.random(), "smoker": random.choice(["no", "yes"])}
            values = {name: value if random.random() < 0.8 else "" for name, value in values.items()}
            sex = "" if visit else random.choice(["f", "m"])
            yield facts | values | {"seen": start + timedelta(180 * visit), "sex": sex, "visit": visit}


def scattered(visits, random, titles):
    """Each value on some of the rows that may hold it, with undated rows of enrolment and of the end of the study."""
    event, instrument, instance = titles
    empty, rows = dict.fromkeys(["id", *titles, "seen", "sex", *FACTS, *MEASURES], ""), []

    def put(name, value, choices):
        for at in random.choice(len(choices), random.integers(1, 3)):
            choices[at][name] = value

    for patient in dict.fromkeys(visit["id"] for visit in visits):
        own = [empty | {"id": patient, event: name} for name in ("enrolment_arm_1", "end_of_study_arm_1")]
        for visit in (visit for visit in visits if visit["id"] == patient):
            forms = [
                empty | {"id": patient, event: f"visit_{visit['visit']}_arm_1", instrument: form, instance: form and 1}
                for form in ("", "labs", "tests")[: random.integers(1, 4)]
            ]
            for name in ("seen", *MEASURES):
                put(name, visit[name], forms)
            if visit["sex"]:
                put("sex", visit["sex"], [own[0], *forms])
            own += forms
        for name in FACTS:
            put(name, visit_of(visits, patient)[name], own)
        rows += own
    return [rows[at] for at in random.permutation(len(rows))]


def visit_of(visits, patient):
    return next(visit for visit in visits if visit["id"] == patient)


@pytest.mark.parametrize("seed", range(30))
def test_any_scattering_over_forms_gives_the_same_records(seed, tmp_path):
    random = np.random.default_rng(seed)
    visits = list(clean_visits(random))
    clean = write_rows(tmp_path / "clean.csv", visits)
    export = write_rows(tmp_path / "export.csv", scattered(visits, random, (RAW, LABELLED)[seed % 2]))
    for options in ({}, {"outcomes": False}, {"outcomes": False, "until": random.uniform(0, 24)}):
        found, expected = (read_records(STUDY, path, **options) for path in (export, clean))
        assert_same(found, expected)
        for name in ("entry", "site", "held_out"):
            np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


def table(tmp_path, rows, header="id,redcap_event_name,month,end,died,x,y"):
    return write(tmp_path / "t.csv", "\n".join([header, *rows.split()]))


def test_rows_that_disagree_are_refused_by_row_and_column_and_the_advice_loses_nothing_else(tmp_path):
    path = table(tmp_path, "a,v1,0,9,1,70,1 a,v1,0,,,,2 a,v1,0,,,70.0,")
    message = refusal(study_of(numeric=["x", "y"]), path)
    assert "row 2 (patient a, month 0): 'y' is '1', but '2' in" in message and "row 3" in message
    assert "same_time" in message and "'x'" not in message
    records = read_records(study_of(numeric=["x", "y"], same_time="last"), path)
    assert records.numeric.tolist() == [[70, 2]] and "are replaced by those of a row further down" in records.notes[-1]


def test_a_garbled_cell_is_not_passed_over_and_diagnoses_must_agree(tmp_path):
    assert "'7o'" in refusal(study_of(numeric=["x"]), table(tmp_path, "a,v1,0,9,1,7o, a,v1,0,,,,"))
    study = study_of(time=None, event=None, outcome={"column": "x", "from": ["MCI"], "to": ["AD"]})
    assert "'x' is 'AD', but 'MCI'" in refusal(study, table(tmp_path, "a,v1,0,,,AD, a,v1,0,,,MCI,"))
    assert "needs a time" in refusal(study, table(tmp_path, "a,v1,0,,,MCI, a,end_of_study,,,,AD,"))


def test_an_approval_from_when_whole_rows_gave_way_still_holds(tmp_path):
    study = study_of(numeric=["x", "y"], same_time="last")
    then = read_records(study, table(tmp_path, "a,v1,0,9,1,,2"), local=LocalColumns())
    data_set = DataSet(path=table(tmp_path, "a,v1,0,9,1,70,1 a,v1,0,9,1,,2"))
    assert_same(ApprovedData(study, data_set, data_hash(then)).records, then)
    now = read_records(study, data_set.path, local=data_set)
    assert ApprovedData(study, data_set, data_hash(now)).records.numeric.tolist() == [[70, 2]]


@pytest.mark.parametrize(
    "rows",
    [
        "a,v1,0,9,1,1, a,v2,,,,,5",
        "a,v1,0,9,1,1, a,month_12_screening,,,,,5",
        "a,baseline,,9,1,,5 a,v2,6,,,1, b,baseline,0,9,1,1,",
        "a,enrolment,,9,1,28, a,v1,6,,,25,",
        "a,screening,0,9,1,1, a,baseline,,,,,5",
        "a,unscheduled,0,9,1,1, a,unscheduled,6,,,2, a,unscheduled,,,,,5",
    ],
)
def test_a_value_of_unknown_time_is_refused(rows, tmp_path):
    for outcomes in (True, False):
        assert "needs a time" in refusal(study_of(numeric=["x", "y"]), table(tmp_path, rows), outcomes=outcomes)


def test_no_later_value_reaches_the_first_visit(tmp_path):
    path = table(tmp_path, "a,end_of_study,,9,1,,5 a,baseline,0,,,1, b,enrolment,,,,,3")
    for outcomes in (True, False):
        records = read_records(study_of(numeric=["x", "y"]), path, outcomes=outcomes)
        np.testing.assert_array_equal(records.numeric, [[1, np.nan]])
        assert records.left_out.reason.tolist() == [Reason.NO_VISIT] and "none of their inputs" in records.notes[0]
    assert "Set [data] visit_time" in refusal(study_of(visit_time=None, numeric=["x", "y"]), path)


def test_instances_date_one_another_only_where_they_pair_off(tmp_path):
    header = "id,redcap_repeat_instrument,redcap_repeat_instance,month,end,died,age,crp"
    rows = "a,,,,20,1,70, a,visit,1,0,,,, a,visit,2,6,,,, a,labs,1,,,,,3"
    study = study_of(numeric=["age", "crp"])
    records = read_records(study, table(tmp_path, f"{rows} a,labs,2,,,,,4", header))
    np.testing.assert_array_equal(records.numeric, [[70, 3], [np.nan, 4]])
    assert "row 5 (patient a): 'month' is blank" in refusal(study, table(tmp_path, rows, header))


def test_a_later_instance_does_not_take_the_date_of_the_first(tmp_path):
    header, study = f"id,{','.join(RAW)},month,end,died,x", study_of(numeric=["x"], same_time="last")
    for rows in ("a,extra,,1,0,9,1, a,extra,,2,,,,5", "a,v1,,,0,9,1, a,v1,labs,1,,,,4 a,v1,labs,2,,,,5"):
        assert "needs a time" in refusal(study, table(tmp_path, rows, header))


def test_a_baseline_with_a_date_field_of_its_own_is_at_the_origin(tmp_path):
    rows = "a,baseline,2020-01-01,,,,28 a,v1,,2020-01-31,,,25 a,exit,,,90,1, b,baseline,2020-01-01,,20,0,30"
    path = table(tmp_path, rows, "id,redcap_event_name,enrol_date,month,end,died,x")
    records = read_records(study_of(origin="enrol_date", time_unit="days", numeric=["x"]), path)
    assert (records.visit_time.tolist(), records.numeric[:, 0].tolist()) == ([0, 30, 0], [28, 25, 30])


def test_a_scan_is_found_by_values_from_several_rows(tmp_path):
    np.save(tmp_path / "a-6-k.npy", np.random.default_rng(0).random((8, 8)))
    study = study_of(image="{id}-{month}-{x}.npy", scans={"size": [8, 8]})
    assert read_records(study, table(tmp_path, "a,v1,6,9,1,, a,v1,,,,k, a,v1,,,,,")).scan_index.tolist() == [0]


def test_an_unchecked_box_contradicts_nothing(tmp_path):
    rows = "a,v1,0,,0,1 a,v1,,,0,0 a,v2,6,,0,0 a,close_out,,9,1,0"
    path = table(tmp_path, rows, "id,redcap_event_name,month,end,outcome___1,history___2")
    records = read_records(study_of(event="outcome___1", numeric=["history___2"]), path)
    assert (records.numeric.tolist(), records.event.tolist()) == ([[1], [0]], [True])


def test_a_box_is_missing_at_a_visit_without_its_form(tmp_path):
    header = "id,redcap_event_name,month,end,died,visit_complete,history___2,history_complete"
    path = table(tmp_path, "a,v1,0,9,1,2,1,2 a,v2,3,,,2,0, a,v3,6,,,,0,2", header)
    np.testing.assert_array_equal(read_records(study_of(numeric=["history___2"]), path).numeric[:, 0], [1, np.nan, 0])


def test_a_refusal_names_the_row_that_holds_the_time(tmp_path):
    path = table(tmp_path, "a,v1,,9,1,1, a,v1,43000,,,,")
    assert "row 3 (patient a): 'month' is '43000'" in refusal(study_of(numeric=["x"]), path)


def test_a_patient_without_any_outcome_is_named_once(tmp_path):
    message = refusal(study_of(split="x"), table(tmp_path, "a,v1,0,,,, a,v2,6,,,, b,v1,0,soon,1,test, b,v2,6,,,,"))
    assert message.count("patient a") == 3 and message.count("patient b") == 1


def test_another_tables_event_name_dates_no_row(tmp_path):
    path = table(tmp_path, "a,death,0,9,1,1, a,death,,9,1,,5", "id,event_name,month,end,died,x,y")
    assert "needs a time" in refusal(study_of(numeric=["x", "y"]), path)


def test_a_repeating_form_that_is_dated_after_a_landmark_does_not_reach_it(tmp_path):
    def export(drawn, seen=""):
        return write(
            tmp_path / "export.csv",
            f"id,{','.join(RAW)},seen,end,died,drawn,crp\n"
            "a,baseline_arm_1,,,2015-01-15,2019-01-15,1,,\n"
            f"a,baseline_arm_1,labs,1,{seen},,,{drawn},4\n",
        )

    study = study_of(visit_time="seen", origin="first_visit", numeric=["crp"])
    assert read_records(study, export("2015-02-20")).numeric.tolist() == [[4]]
    assert "row 3" in (said := refusal(study, export("2016-02-20"))) and "'drawn' is '2016-02-20'" in said
    assert "'drawn'" in refusal(study, export("2016-02-20"), outcomes=False)
    assert read_records(study, export("2016-02-20", "2016-02-20")).visit_time[-1] > 6
