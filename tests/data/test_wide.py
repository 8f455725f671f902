"""Tables with columns for each visit."""

import numpy as np
import pandas as pd
import pytest

from data.made_up import assert_same, refusal, study_of, write
from surlon import UserError, read_records
from surlon.study.local import LocalColumns

WIDE = """id,end,died,sex,cdr_bl,cdr_6,cdr_18,gait_bl,gait_18
a,30,1,f,1,2,3,none,slow
b,10,0,m,4,5,,slow,NA
c,20,1,m,,-9,6,,
"""
LONG = """id,end,died,sex,month,cdr,gait
a,30,1,f,0,1,none
a,30,1,f,6,2,
a,30,1,f,18,3,slow
b,10,0,m,0,4,slow
b,10,0,m,6,5,
c,20,1,m,0,,
c,20,1,m,18,6,
"""
INPUTS = {"numeric": ["cdr"], "categorical": {"sex": ["f", "m"], "gait": ["none", "slow"]}, "missing": [-9]}
FAMILIES = {"month": [0, 6, 18], "cdr": ["cdr_bl", "cdr_6", "cdr_18"], "gait": ["gait_bl", "", "gait_18"]}
STUDY = study_of(wide=FAMILIES, **INPUTS)


def test_a_wide_table_reads_as_its_long_form(tmp_path):
    wide, long = write(tmp_path / "w.csv", WIDE), write(tmp_path / "l.csv", LONG)
    expected = read_records(study_of(**INPUTS), long)
    for source in (wide, pd.read_csv(wide), long):
        assert_same(read_records(STUDY, source), expected)
    nameless = read_records(study_of(wide=FAMILIES, patient=None, **INPUTS), wide)
    assert nameless.patients.tolist() == ["1", "2", "3"] and len(set(nameless.keys)) == 3
    np.testing.assert_array_equal(nameless.numeric, expected.numeric)


def test_a_site_has_its_own_names_and_unit(tmp_path):
    table = write(tmp_path / "w.csv", WIDE.replace("cdr_6", "CDR2"))
    records = read_records(STUDY, table, local=LocalColumns(columns={"cdr_6": "CDR2"}, time_unit="years"))
    assert records.visit_time[:3].tolist() == [0, 6, 18] and records.time[0] == 360 and records.numeric[1, 0] == 2


def test_visits_are_timed_by_their_own_dates(tmp_path):
    text = "id,end,died,d1,x1,d2,x2,d3,x3\na,900,1,2020-01-01,1,2020-01-31,2,2020-03-01,\n"
    text += "b,900,0,2021-01-01,3,,,2021-01-11,4\n"
    families = {"month": ["d1", "d2", "d3"], "x": ["x1", "x2", "x3"]}
    study = study_of(wide=families, numeric=["x"], origin="first_visit", time_unit="days")
    records = read_records(study, write(tmp_path / "w.csv", text))
    assert records.visit_time.tolist() == [0, 30, 0, 10] and records.numeric.ravel().tolist() == [1, 2, 3, 4]
    assert "row 3 (patient b): 'd3' is blank" in refusal(
        study, write(tmp_path / "w.csv", text.replace("2021-01-11", ""))
    )


def test_messages_name_the_cell_in_the_file(tmp_path):
    _, score, sex = refusal(STUDY, write(tmp_path / "w.csv", WIDE.replace("m,4,5", "x,4,?5"))).splitlines()
    assert "row 3 (patient b, month 6): 'cdr_6' is '?5'" in score and "row 3 " in sex
    assert "no column 'cdr_6'" in refusal(
        STUDY, write(tmp_path / "w.csv", WIDE.replace("cdr_6", "cdr6")), outcomes=False
    )


def test_prediction_reads_nothing_past_the_landmark(tmp_path):
    full = pd.read_csv(write(tmp_path / "w.csv", WIDE)).drop(columns=["end", "died"])
    expected = read_records(STUDY, full, outcomes=False, until=6)
    assert expected.visit_time.tolist() == [0, 6, 0, 6, 0]
    for table in (full.assign(cdr_18="junk"), full.drop(columns=["cdr_18", "gait_18"])):
        assert_same(read_records(STUDY, table, outcomes=False, until=6), expected)


@pytest.mark.parametrize(
    ("families", "words"),
    [
        ({"cdr": ["a", "b"]}, "visits' times"),
        ({"month": [0, 6], "cdr": ["a"]}, "one for each visit"),
        ({"month": [0, 6], "cdr": ["a", 2]}, "lists a number"),
        ({"month": [0, 6], "cdr": ["a", "A"]}, "more than one visit"),
        ({"month": [0, 6], "cdr": ["a", "end"]}, "column of the outcome"),
    ],
)
def test_unclear_families_are_refused(families, words):
    with pytest.raises(UserError, match=words):
        study_of(wide=families, numeric=["cdr"])
