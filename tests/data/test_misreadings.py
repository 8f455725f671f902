"""Tables that could be read without a word, but wrongly; their honest neighbours; and approvals under 0.1.0."""

from datetime import date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from data.made_up import refusal, study_of, write
from surlon import read_records
from surlon.data.cohort.ids import twins
from surlon.data.tables.bids import read_bids
from surlon.data.tables.findings import Findings
from surlon.study.data import TableFormat
from surlon.study.local import LocalColumns
from surlon_client.data import ApprovedData, data_hash
from surlon_client.settings import DataSet

DATED = {"visit_time": None, "origin": "start", "time_unit": "days"}


def table(tmp_path, rows, name="t.csv"):
    return write(tmp_path / name, "\n".join(rows.split()))


def labelled(tmp_path, labels, **columns):
    frame = pd.DataFrame({"id": list("abcd"), "month": 0.0, "end": 30.0, "died": [1.0, 0, 0, 0]} | columns)
    pyreadstat.write_sav(frame, tmp_path / "t.sav", variable_value_labels=labels)
    return tmp_path / "t.sav"


@pytest.mark.parametrize(
    "rows", ["a,9,1,70, a,9,1,70,5", "a,9,1,70,5 a,9,1,70,", "a,9,1,70, a,,,,5", "a,9,1,, a,,,70,5"]
)
def test_without_times_inputs_from_different_rows_are_refused(rows, tmp_path):
    path, keys = table(tmp_path, f"id,end,died,age,csf {rows}"), {"visit_time": None, "numeric": ["age", "csf"]}
    assert "may be of a later visit. Set [data] visit_time" in refusal(study_of(**keys), path)
    assert read_records(study_of(**keys, same_time="last"), path).numeric.tolist() == [[70, 5]]


def test_without_times_a_row_may_repeat_or_hold_only_the_outcome(tmp_path):
    path = table(tmp_path, "id,end,died,age,csf a,,,70,5 a,9,1,, b,8,0,60,4 b,8,0,60,4")
    assert read_records(study_of(visit_time=None, numeric=["age", "csf"]), path).numeric.tolist() == [[70, 5], [60, 4]]


@pytest.mark.parametrize("labels", [{0: "Dead", 1: "On study"}, {0: "zmarł", 1: "żyje"}, {0: "Dead"}, {1: "No event"}])
def test_labels_that_do_not_plainly_make_1_the_event_are_refused(labels, tmp_path):
    path = labelled(tmp_path, {"died": labels})
    assert "may not be the event" in refusal(study_of(), path)
    assert read_records(study_of(event_values=[0], censored_values=[1]), path).event.tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("labels", [{0: "lebt", 1: "verstorben"}, {0: "Well", 1: "Stroke"}, {0: "Censored"}])
def test_plain_labels_need_no_setting(labels, tmp_path):
    path = labelled(tmp_path, {"stroke": labels}, stroke=[0.0, 1, 0, 0], died=0.0)
    assert read_records(study_of(event="stroke"), path).event.tolist() == [0, 1, 0, 0]


def test_a_labelled_competing_flag_is_not_turned_round(tmp_path):
    path = labelled(tmp_path, {"vital": {0: "décédé", 1: "vivant"}}, vital=[1.0, 0, 1, 1])
    assert "labelled 'vivant'" in refusal(study_of(competing_event="vital"), path)
    study = study_of(competing_event="vital", recode={"vital": {"1": "alive", "0": "dead"}})
    assert read_records(study, path).competing.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("code", "others"), [(-7, {}), (99, {}), (998, {}), (99, {55: "jung", 70: "mittel", 88: "alt"})]
)
def test_a_labelled_code_beyond_the_values_is_refused_in_any_language_and_at_any_size(code, others, tmp_path):
    path = labelled(tmp_path, {"x": {code: "non renseigné"} | others}, x=[55.0, 70, code, 88])
    assert "Recode it" in refusal(study_of(numeric=["x"]), path)
    records = read_records(study_of(numeric=["x"], recode={"x": {str(code): ""}}), path)
    np.testing.assert_array_equal(records.numeric[:, 0], [55, 70, np.nan, 88])


@pytest.mark.parametrize(
    ("labels", "values"), [({-3: "worse", 3: "better"}, [-3, 0, 1, 3]), ({90: "90 or older"}, [60, 70, 80, 90])]
)
def test_the_labelled_ends_of_a_scale_are_values(labels, values, tmp_path):
    path = labelled(tmp_path, {"x": labels}, x=np.array(values, float))
    assert read_records(study_of(numeric=["x"]), path).numeric[:, 0].tolist() == values


def with_undated(tmp_path, event):
    return table(tmp_path, f"id,redcap_event_name,month,end,died,x,y a,v1_arm_2,0,9,1,1, a,{event}_arm_2,,,,,5")


@pytest.mark.parametrize("event", ["screening_w52", "yearly_screening", "consent_renewal", "baseline_2", "registry_y3"])
def test_a_later_event_is_no_enrolment(event, tmp_path):
    assert "needs a time" in refusal(study_of(numeric=["x", "y"]), with_undated(tmp_path, event))


@pytest.mark.parametrize("event", ["informed_consent", "screening_v0", "screening_and_enro", "day_0", "event_1"])
def test_an_enrolment_counts_from_the_first_visit(event, tmp_path):
    assert read_records(study_of(numeric=["x", "y"]), with_undated(tmp_path, event)).numeric.tolist() == [[1, 5]]


def cohort(starts, ends=None):
    ends = [date(2019, 1, 1) + timedelta(9 * n) for n in range(len(starts))] if ends is None else ends
    return pd.DataFrame({"id": range(len(starts)), "start": list(map(str, starts)), "end": ends, "died": 1})


@pytest.mark.parametrize("count", [1, 25])
@pytest.mark.parametrize("lone", ["1922-02-22", "1985-01-01"])
def test_a_date_decades_from_all_others_is_refused(lone, count):
    frame = cohort([lone] * count + [date(2014, 1, 1) + timedelta(20 * n) for n in range(15)])
    assert f"'start' is '{lone}', which lies decades from all other dates" in refusal(study_of(**DATED), frame)
    days = (date(2019, 1, 1) - date.fromisoformat(lone)).days
    assert read_records(study_of(**DATED, trusted=["start"]), frame).time[0] == days


def test_births_and_a_long_tail_of_origins_may_lie_far_apart():
    for years in ([1921, *range(1960, 1985)], [1988, 2001, *[2015] * 24]):
        starts = [date(year, 3, 1 + n) for n, year in enumerate(years)]
        assert read_records(study_of(**DATED), cohort(starts)).time[0] == (date(2019, 1, 1) - starts[0]).days


def test_a_trusted_column_keeps_dates_that_can_be_true():
    frame = cohort(["1900-01-01", "1902-05-06"], ["1981-01-01", "1983-05-06"])
    assert "stands for none" in refusal(study_of(**DATED), frame)
    assert read_records(study_of(**DATED, trusted=["start"]), frame).time.tolist() == [29585, 29585]
    frame = cohort(["2098-12-31", "2098-01-01"], ["2099-12-31", "9999-12-31"])
    message = refusal(study_of(**DATED, trusted=["start", "end"]), frame)
    assert "'9999-12-31', which stands for none" in message and "2099" not in message


@pytest.mark.parametrize(("days", "is_swapped"), [((4, 7, 11), True), ((4, 27, 11), False), ((1, 1, 1), False)])
def test_a_wholly_converted_column_is_found_by_the_text_beside_it(days, is_swapped, tmp_path):
    book, starts = openpyxl.Workbook(), [datetime(2016, 2 + n, day) for n, day in enumerate(days)]
    book.active.append(["id", "start", "end", "died"])
    for n, start in enumerate(starts):
        book.active.append([n, start, f"{20 + n}/08/2018", 1])
    book.save(path := tmp_path / "t.xlsx")
    if is_swapped:
        assert "row 2: 'start' is '2016-02-04', but its day and month may" in refusal(study_of(**DATED), path)
    records = read_records(study_of(**DATED, trusted=["start"] * is_swapped), path)
    assert records.time[0] == (datetime(2018, 8, 20) - starts[0]).days


@pytest.mark.parametrize(
    ("starts", "ends"),
    [
        (["1970-01-01"] * 6, [f"198{n}-06-07" for n in range(6)]),
        (["21/05/2016", "03.02.2016"], ["2018-01-01", "2018-02-01"]),
        (["2016-05-21", "2016-02-03"], ["2018-01-01", "2099-12-31"]),
        (["1922-02-22", "2016-02-03", "2016-03-04"], ["2018-01-01", "2018-02-01", "2018-03-01"]),
    ],
)
def test_dates_that_the_first_release_read_keep_their_approval(starts, ends, tmp_path):
    frame = cohort(starts, ends)
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    assert refusal(study_of(**DATED), path)
    first = [pd.to_datetime(start, dayfirst=start[2] in "/.") for start in starts]
    days = [(pd.Timestamp(end) - start).days for start, end in zip(first, ends, strict=True)]
    plain = study_of(visit_time=None, time_unit="days", trusted=["end"])
    then = read_records(plain, frame.assign(end=days), local=LocalColumns())
    assert ApprovedData(study_of(**DATED), DataSet(path=path), data_hash(then)).records.time.tolist() == days


def test_an_unchecked_box_keeps_its_approval(tmp_path):
    study, header = study_of(numeric=["hx___2"]), "id,redcap_event_name,month,end,died,hx___2,hx_complete"
    then = read_records(study, table(tmp_path, f"{header} a,v1,0,9,1,0,2"), local=LocalColumns())
    data_set = DataSet(path=table(tmp_path, f"{header} a,v1,0,9,1,0,"))
    assert np.isnan(read_records(study, data_set.path).numeric).all()
    assert ApprovedData(study, data_set, data_hash(then)).records.numeric.tolist() == [[0]]


def test_in_the_first_release_a_session_without_the_run_had_no_scan(tmp_path):
    for name in ("ses-1/anat/sub-a_ses-1_run-1_T1w.nii", "ses-2/anat/sub-a_ses-2_T1w.nii"):
        write(tmp_path / "sub-a" / name, "")
    for legacy in (False, True):
        cells = read_bids(tmp_path, None, ["run-1_T1w"], TableFormat(), Findings(), legacy=legacy).cells
        assert cells["run-1_T1w"].is_valid().to_pylist() == [True, not legacy]


def test_a_subjects_missing_table_of_sessions_is_named(tmp_path):
    write(tmp_path / "participants.tsv", "participant_id\tend\tdied\nsub-a\t9\t1\nsub-b\t9\t0\n")
    write(tmp_path / "sub-a/sub-a_sessions.tsv", "session_id\tmonth\nses-1\t0\n")
    for subject in "ab":
        (tmp_path / f"sub-{subject}/ses-1").mkdir(parents=True)
    message = refusal(study_of(patient=None), tmp_path)
    assert "sub-b_sessions.tsv is missing" in message and "blank" not in message


def test_zeros_before_any_run_of_digits_do_not_tell_patients_apart():
    assert twins(["K0042", "k42", "03-011", "3-11", "S01P07", "S1P7"]) == {
        "k42": "K0042",
        "3-11": "03-011",
        "S1P7": "S01P07",
    }
    assert not twins(["2.1", "2.10", "2.01", "2-01", "20-1", "K100", "K10", "c03f7", "c3f07"])
