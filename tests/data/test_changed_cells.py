"""Dates and ids that a spreadsheet or a statistics package has changed."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from data.made_up import assert_same, refusal, study_of, write
from surlon import read_records
from surlon.data.cohort.reading import read
from surlon.data.tables.findings import Findings

COUNTS = {
    "SAS and Stata": (date(1960, 1, 1), 1),
    "as R counts": (date(1970, 1, 1), 1),
    "spreadsheet's number": (date(1899, 12, 30), 1),
    "since 1904": (date(1904, 1, 1), 1),
    "SPSS": (date(1582, 10, 14), 86_400),
    "Unix": (date(1970, 1, 1), 86_400),
}
DATED = {"visit_time": "seen", "origin": "start"}


def cohort(patients=30):
    random, rows = np.random.default_rng(0), []
    for patient in range(patients):
        start = date(2014, 1, 1) + timedelta(int(random.integers(1500)))
        end = start + timedelta(int(random.integers(400, 1500)))
        facts = {"id": patient, "start": start, "end": end, "died": patient % 2}
        facts["born"] = start - timedelta(int(random.integers(50 * 365, 85 * 365)))
        rows += [facts | {"seen": start + timedelta(days)} for days in (0, 170, 350)]
    return pd.DataFrame(rows)


def counted(frame, names, kind):
    zero, step = COUNTS[kind]
    return frame.assign(**{name: [(day - zero).days * step for day in frame[name]] for name in names})


@pytest.mark.parametrize("unit", ["days", "months", "years"])
@pytest.mark.parametrize("kind", COUNTS)
def test_counts_of_days_beside_dates_are_named(kind, unit):
    for name in ("end", "seen", "start"):
        message = refusal(study_of(**DATED, time_unit=unit), counted(cohort(), [name], kind))
        assert f"'{name}' is" in message and kind in message


@pytest.mark.parametrize("kind", COUNTS)
def test_counts_of_days_throughout_are_read_in_days_or_refused(kind):
    frame, study = counted(cohort(), ["start", "seen", "end"], kind), study_of(**DATED, time_unit="days")
    assert "seems to hold" in refusal(study_of(**DATED), frame)
    if COUNTS[kind][1] == 1:
        assert_same(read_records(study, frame), read_records(study, cohort()))
    else:
        assert kind in refusal(study, frame)
    assert "seems to hold" in refusal(study_of(time_unit="days"), frame.assign(month=[0, 170, 350] * 30))


def test_counts_of_days_beside_an_entry_or_among_true_times():
    frame = counted(cohort(), ["end"], "SAS and Stata").assign(month=[0, 170, 350] * 30, entered=30)
    assert "SAS" in refusal(study_of(time_unit="days", entry="entered"), frame)
    assert len(read_records(study_of(time_unit="days", entry="entered"), frame.assign(entered=frame.end - 900))) == 30
    frame.loc[3:, "end"] = 900
    assert "counted from the origin is in 20" in refusal(study_of(**DATED, time_unit="days"), frame)


def test_ages_in_days_and_compact_dates_are_read_as_they_are():
    frame, study = cohort(), study_of(visit_time="seen", origin="born", time_unit="days")
    ages = frame.assign(end=[(end - born).days for end, born in zip(frame.end, frame.born, strict=True)])
    assert_same(read_records(study, ages), read_records(study, frame))
    compact = frame.assign(end=[float(f"{day:%Y%m%d}") for day in frame.end])
    assert_same(read_records(study, compact), read_records(study, frame))
    assert "SAS" in refusal(study, counted(frame, ["end"], "SAS and Stata"))


def changed(name, value, rows=slice(0, 2)):
    frame = cohort().astype(str)
    frame.loc[rows, name] = value
    return frame


@pytest.mark.parametrize(
    "text",
    ["1900-01-01", "1899-12-30", "1960-01-01", "1970-01-01", "9999-12-31", "2099-12-31", "1800-01-01", "9999-09-09"],
)
def test_a_stand_in_is_no_date(text):
    for name in ("start", "seen", "end"):
        assert f"'{name}' is '{text}', which stands for none" in refusal(study_of(**DATED), changed(name, text))
    frame = cohort().assign(transplant=text)
    assert not read_records(study_of(**DATED, competing_time="transplant"), frame).competing.any()


def test_one_patient_may_be_born_on_the_first_day_of_1960_but_no_crowd():
    study = study_of(visit_time="seen", origin="born")
    assert not read_records(study, changed("born", "1960-01-01")).notes
    assert len(read_records(study, changed("born", "1960-01-01")[:3], outcomes=False)) == 1
    assert "stands for none" in refusal(study, changed("born", "1960-01-01", slice(0, 17)))
    years = cohort().assign(born=[f"{1958 + patient // 6}-01-01" for patient in cohort().id])
    assert len(read_records(study, years)) == 30


def test_the_future_and_times_beyond_a_life_are_refused_unless_trusted_or_approved():
    late = changed("end", f"{date.today().year + 3}-05-17")
    assert "in the future" in refusal(study_of(**DATED), late)
    assert len(read_records(study_of(**DATED, trusted=["end"]), late)) == 30
    assert len(read(study_of(**DATED), late, Findings(), approved=True).checked()) == 30
    assert "longer than a life" in refusal(study_of(**DATED), changed("start", "1816-05-17"))
    assert "longer than a life" in refusal(study_of(**DATED), cohort().assign(end=[9999] * 3 + [30] * 87))
    aged = cohort().assign(age=[999] + [70] * 89)
    assert "an age that nobody reaches" in refusal(study_of(**DATED, numeric=["age"]), aged)
    assert np.isnan(read_records(study_of(**DATED, numeric=["age"], missing=[999]), aged).numeric[0, 0])


def test_dates_that_were_all_shifted_into_the_future_are_read():
    frame = cohort()
    shifted = frame.assign(**{name: frame[name] + timedelta(50_000) for name in ("start", "seen", "end")})
    assert_same(read_records(study_of(**DATED), shifted), read_records(study_of(**DATED), frame))


def csv(tmp_path, rows, header="id,month,end,died"):
    return write(tmp_path / "t.csv", "\n".join([header, *rows.split()]))


def test_day_and_month_across_columns(tmp_path):
    study = study_of(origin="first_visit", time_unit="days")
    shown = read_records(study, csv(tmp_path, "a,01/02/2020,13/04/2020,1 a,01/03/2020,13/04/2020,1"))
    assert (shown.visit_time.tolist(), shown.time.tolist()) == ([0, 29], [72])
    differing = read_records(study, csv(tmp_path, "a,13/02/2020,03/14/2020,1 b,01/03/2020,04/01/2020,1"))
    assert differing.time.tolist() == [30, 31] and "'end' has the month first" in differing.notes[0]
    rows = "a,01/10/2020,13/12/2020,1 a,04/02/2020,13/12/2020,1 a,07/05/2020,13/12/2020,1"
    assert "row 3 (patient a): 'month' is '04/02/2020', and reading the day" in refusal(study, csv(tmp_path, rows))
    assert "out of order" in refusal(study, csv(tmp_path, "a,20/05/2020,07/03/2020,1"))


@pytest.mark.parametrize(("one", "other"), [("0042", "42"), ("'042", "42"), ("AB_12", "ab_12"), ("1'042", "1042")])
def test_two_spellings_of_an_id_or_a_site_are_both_named(one, other, tmp_path):
    for study, rows in (
        (study_of(), f"{one},0,9,1,x {other},6,9,1,x"),
        (study_of(site="site"), f"a,0,9,1,{one} b,0,9,1,{other}"),
    ):
        path = csv(tmp_path, rows, "id,month,end,died,site")
        if study.data.site and one.lower() == other:
            assert len(set(read_records(study, path).site)) == 1
        else:
            assert all(repr(name) in refusal(study, path) for name in (one, other))


def test_ids_are_joined_where_there_is_no_doubt(tmp_path):
    records = read_records(study_of(), csv(tmp_path, "7,0,9,1 7.0,6,9,1 7.1,0,9,1 7.10,0,9,1"))
    assert records.patients.tolist() == ["7", "7.1", "7.10"]
    assert read_records(study_of(), csv(tmp_path, "7.0,0,9,1")).patients.tolist() == ["7.0"]
    frame = pd.DataFrame({"id": [123456789012.0, 123456789013.0], "month": 0, "end": 9, "died": 1})
    assert read_records(study_of(), frame).patients.tolist() == ["123456789012", "123456789013"]
    study = study_of(patients=write(tmp_path / "p.csv", "id,end,died,age\n7.0,9,1,70\n08,9,1,80\n"), numeric=["age"])
    assert read_records(study, csv(tmp_path, "7,0", "id,month")).numeric.tolist() == [[70]]
    for outcomes in (True, False):
        assert "has '08'. If that is '8'" in refusal(study, csv(tmp_path, "7,0 8,0", "id,month"), outcomes=outcomes)


def test_ids_that_only_look_alike_can_be_trusted_and_ids_cut_to_15_digits_cannot(tmp_path):
    assert len(read_records(study_of(trusted=["id"]), csv(tmp_path, "01,0,9,1 1,0,9,1"))) == 2
    assert "rounded" in refusal(study_of(), csv(tmp_path, " ".join(f"44010119500101{n}000,0,9,1" for n in range(9))))


def test_a_site_that_became_a_date_is_refused(tmp_path):
    path = csv(tmp_path, "a,0,9,1,1-40 b,0,9,1,02-Jan c,0,9,1,1-41", "id,month,end,died,site")
    assert "'site' is '02-Jan'" in refusal(study_of(site="site"), path)


def test_a_scan_is_not_left_out_because_its_id_lost_its_zeros(tmp_path):
    for name in ("007", *range(100, 130)):
        np.save(tmp_path / f"sub-{name}.npy", np.random.default_rng(0).random((8, 8)))
    path = csv(tmp_path, " ".join(f"{name},0,9,1" for name in (7, *range(100, 130))))
    message = refusal(study_of(image="sub-{id}.npy", scans={"size": [8, 8], "max_failed": 0.5}), path)
    assert "'id' is '7'" in message and "sub-007.npy has '007'" in message


def test_a_made_up_tail_of_times_beyond_a_life_gets_only_a_note():
    table = pd.DataFrame(
        {"id": range(400), "month": 0, "end": np.random.default_rng(0).exponential(600, 400), "died": 1}
    )
    assert any("longer than a life" in note for note in read_records(study_of(), table).notes)


def test_dates_that_run_on_into_the_future_get_only_a_note():
    start = pd.Timestamp.today().normalize() - pd.Timedelta(days=2000)
    ends = start + pd.to_timedelta(np.arange(1, 60) * 120, "D")
    table = pd.DataFrame({"id": range(59), "month": start, "end": ends, "died": 1})
    assert any("in the future" in note for note in read_records(study_of(origin="first_visit"), table).notes)
