"""A table with two-digit years gives what it gives with four, or is refused."""

import re
from datetime import date, timedelta
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import surlon.data
from data.made_up import refusal, study_of, write
from surlon import read_records
from surlon.data.cohort.reading import read
from surlon.data.tables.findings import Findings

STUDY = study_of(origin="start", time_unit="days")
COLUMNS = ("start", "month", "end")


@pytest.fixture(autouse=True, scope="module")
def long_after():
    """Dates in the future are refused, and some of these are."""
    with patch("surlon.data.cohort.day_counts.date") as calendar:
        calendar.today.return_value = date(2200, 1, 1)
        yield


def table(patients, short=COLUMNS):
    """Each patient is the origin, the visit and the end of follow-up: dates, or years."""
    frame = pd.DataFrame({"id": [f"p{number:03}" for number in range(len(patients))], "died": 1})
    for month, (name, days) in enumerate(zip(COLUMNS, zip(*patients, strict=True), strict=True), 2):
        days = [date(day, month, 15) if isinstance(day, int) else day for day in days]
        frame[name] = [day.strftime("%d.%m.%y" if name in short else "%d.%m.%Y") for day in days]
    return frame


def assert_as_with_four_digits(patients, short=COLUMNS, study=STUDY):
    for outcomes in (True, False):
        found, right = (read_records(study, table(patients, form), outcomes=outcomes) for form in (short, ()))
        assert found.visit_time.tolist() == right.visit_time.tolist()
        assert not outcomes or found.time.tolist() == right.time.tolist()


COHORTS = {
    "across 2000": [(1997, 1998, 2003), (2001, 2001, 2004)],
    "across 2028": [(2026, 2027, 2031), (2029, 2030, 2033)],
    "across 1969": [(1967, 1968, 1974), (1970, 1970, 1971)],
    "the 1940s": [(1940, 1941, 1945), (1942, 1942, 1947)],
    "births": [(1912, 2005, 2009), (1925, 2006, 2020), (1931, 2010, 2012), (1955, 2018, 2026)],
    "births around 1900": [(1898, 1965, 1970), (1905, 1967, 1972)],
    "births, seen in the 2030s": [(1950, 2030, 2034), (1990, 2031, 2035)],
    "children": [(2012, 2015, 2020), (2019, 2019, 2021)],
    "all ages": [(year, 2018, 2020) for year in range(1935, 2018, 4)],
    "visits before the origin": [(2015, 2012, 2018), (2011, 2011, 2013)],
}


@pytest.mark.parametrize("short", [COLUMNS, ("start",), ("month", "end"), ("end",)], ids="+".join)
@pytest.mark.parametrize("name", COHORTS)
def test_two_digits_read_as_four_do(name, short):
    assert_as_with_four_digits(COHORTS[name], short)


@given(st.integers(1930, 2030), st.lists(st.tuples(*[st.integers(0, 3000)] * 3), min_size=1, max_size=8))
def test_a_study_reads_alike_in_any_year(year, gaps):
    start = date(year, 1, 1)
    patients = [[start + timedelta(sum(days[:n])) for n in (1, 2, 3)] for days in gaps]
    assert_as_with_four_digits(patients)
    assert_as_with_four_digits(patients, study=study_of(origin="first_visit", time_unit="days"))


def test_a_follow_up_of_over_fifty_years():
    assert_as_with_four_digits([(1960, 1960, 2015)])


@pytest.mark.parametrize(
    ("patients", "cell"),
    [
        ([*COHORTS["births"], (1915, 2016, 2017)], "row 4 (patient p004): 'start' is '15.02.15'"),
        ([(1925, 2018, 2019)], "'start' is '15.02.25'"),
        ([(1970, 1970, 1970), (2020, 2020, 2020)], "'month' is '15.03.70'"),
    ],
)
def test_a_century_in_doubt_is_refused(patients, cell):
    assert f"{cell}, and the other dates do not show its century" in refusal(STUDY, table(patients))


def test_four_digits_in_that_row_settle_it():
    patients = [*COHORTS["births"], (1915, 2016, 2017)]
    mended = table(patients).replace("15.02.15", "15.02.1915")
    assert read_records(STUDY, mended).time.tolist() == read_records(STUDY, table(patients, ())).time.tolist()


def test_an_end_before_the_origin_is_not_a_century_of_follow_up():
    assert "follow-up is negative" in refusal(STUDY, table([*COHORTS["across 2000"], (2005, 2003, 2003)]))


def test_a_cohort_of_all_ages_is_told_about_centenarians():
    notes = read_records(STUDY, table([*COHORTS["all ages"], (1925, 2018, 2020)])).notes
    assert any("over 100 is read as a child" in note for note in notes)


def test_one_patient_is_read_as_among_the_others():
    frame = table(COHORTS["births"])
    alone = read(STUDY, frame, Findings(), outcomes=False, only="p000").checked()
    assert alone.visit_time.tolist() == [(date(2005, 3, 15) - date(1912, 2, 15)).days]


def test_births_in_a_table_of_patients(tmp_path):
    frame = table(COHORTS["births"])
    births = write(tmp_path / "patients.csv", frame[["id", "start"]][::-1].to_csv(index=False))
    found = read_records(study_of(origin="start", time_unit="days", patients=births), frame.drop(columns="start"))
    assert found.time.tolist() == read_records(STUDY, table(COHORTS["births"], ())).time.tolist()


def test_reading_never_looks_at_the_clock():
    clock = re.compile(r"\b(today|now|utcnow|localtime)\(|time\.time\(")
    sources = Path(surlon.data.__file__).parent.rglob("*.py")
    # The scan cache expires unused entries, which changes no result.
    # The others refuse dates in the future, which changes no value that is read.
    allowed = {"cache.py", "day_counts.py", "plausibility.py", "timeline.py"}
    assert {path.name for path in sources if clock.search(path.read_text(encoding="utf-8"))} == allowed
