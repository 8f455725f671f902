"""A table as people save it gives the clean table's records, or a message that names the cause."""

import io
import random
import subprocess
import sys
import tomllib
import zipfile
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.made_up import assert_same, refusal, study_of, write
from surlon import UserError, draft_study, read_records
from surlon.data.tables import table
from surlon.data.tables.dates import parse_date
from surlon.data.tables.numbers import parse_number

CLEAN = """id,month,end,died,volume,sex,remark
007,0,30.5,1,6543.25,female,
007,6.5,30.5,1,,female,late
70,0,12,0,1234.5,male,
=1+1,0,9,1,-2,,
"""
STUDY = study_of(numeric=["volume"], categorical={"sex": ["female", "male"]})
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture
def clean(tmp_path):
    return read_records(STUDY, write(tmp_path / "clean.csv", CLEAN))


def test_the_clean_table(clean):
    assert clean.patients.tolist() == ["007", "70", "=1+1"]
    assert clean.offsets.tolist() == [0, 2, 3, 4]
    np.testing.assert_array_equal(clean.numeric[:, 0], [6543.25, np.nan, 1234.5, -2])
    assert clean.categorical[:, 0].tolist() == [0, 0, 1, -1]
    assert (clean.time.tolist(), clean.event.tolist()) == ([30.5, 12, 9], [True, False, True])


SAVED_AS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "grouped thousands": CLEAN.replace(",", ";").replace(".", ",").replace("6543", "6.543").replace("1234", "1 234"),
    "quoted thousands": CLEAN.replace("6543.25", '"6,543.25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "letter case and spaces": CLEAN.upper().replace(",", " , "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "a title": "Memory clinic, export 3\nid and sex are checked\n\n" + CLEAN,
    "NA spellings": CLEAN.replace("1,,female", "1,#N/A,female").replace("-2,,", "−2,n/a,"),
    "rows in another order": "\n".join([HEADER, *reversed(ROWS)]),
    "a delimiter after each row": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "a remark over two lines": CLEAN.replace("late", '"late,\nby bus"'),
    "a spreadsheet's error": CLEAN.replace("1,,female", "1,#DIV/0!,female"),
    "wide letters and digits": CLEAN.replace(",male", ",ｍａｌｅ").replace("30.5", "３０．５").replace("sex", "ｓｅｘ"),
    "a full stop after a level": CLEAN.replace(",male", ",male."),
    "R's row names": "\n".join([HEADER, *(f'"{n}",{row}x' for n, row in enumerate(ROWS, 1))]),
    "events in words": CLEAN.replace("5,1,", "5,TRUE,").replace("9,1,", "9,yes,").replace("12,0,", "12,0.0,"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_as_people_save_it(form, clean, tmp_path):
    assert_same(read_records(STUDY, write(tmp_path / "saved.csv", SAVED_AS[form])), clean)


def test_frames_parquet_and_workbooks(clean, tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"id": str, "sex": "category"})
    assert_same(read_records(STUDY, frame.set_index("id")), clean)
    frame.to_parquet(tmp_path / "t.parquet")
    assert_same(read_records(STUDY, tmp_path / "t.parquet"), clean)
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("visits")
    for row in [["A title"], [], list(frame), *frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]:
        sheet.append(row)
    sheet["A7"].data_type = "s"
    book.save(tmp_path / "t.xlsx")
    assert_same(read_records(STUDY, tmp_path / "t.xlsx"), clean)
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    assert "`sheet`" in refusal(STUDY, tmp_path / "t.xlsx")
    assert_same(read_records(STUDY.with_settings(data={"sheet": "visits"}), tmp_path / "t.xlsx"), clean)


def test_visits_and_patients_as_sheets_of_one_workbook(tmp_path):
    frame, path = pd.read_csv(io.StringIO(CLEAN.replace("=1+1", "z")), dtype={"id": str}), tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as book:
        frame[["id", "month", "volume"]].to_excel(book, sheet_name="visits", index=False)
        frame[["id", "end", "died", "sex"]].drop_duplicates().to_excel(book, sheet_name="people", index=False)
    sheets = {"sheet": "visits", "patients_sheet": "people"}
    study = STUDY.with_settings(data={"patients": path} | sheets)
    assert_same(read_records(study, path), read_records(STUDY, frame))
    assert sheets.items() <= tomllib.loads(draft_study(path, patients=path, **sheets).text)["data"].items()
    assert "holds both tables" in refusal(study.with_settings(data={"patients_sheet": None}), path)
    for key in sheets:
        assert f"no sheet 'vists', which the setting `{key}`" in refusal(study.with_settings(data={key: "vists"}), path)
    frame.to_excel(path, index=False)
    assert "only sheet, 'Sheet1'" in read_records(STUDY.with_settings(data={"sheet": "visits"}), path).notes[0]


@pytest.mark.parametrize("cell", ["007", "6543.25", "female"])
def test_a_nul_byte_is_refused_with_its_row(tmp_path, cell):
    message = refusal(STUDY, write(tmp_path / "t.csv", CLEAN.replace(cell, cell + "\0", 1)))
    assert "row 2" in message and f"'{cell}\\x00'" in message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Title\n\n" + CLEAN.replace("1234.5", "high"), "row 6 (patient 70, month 0): 'volume' is 'high'"),
        (CLEAN.replace("1234.5", "inf"), "[data] missing"),
        (CLEAN.replace("1234.5", "<200"), "detection_limits"),
        (
            CLEAN.replace(",male", ",other"),
            "row 4 (patient 70, month 0): 'sex' is 'other', which the study does not list",
        ),
        (CLEAN.replace("sex", "sexe"), "no column 'sex'. Did you mean 'sexe'?"),
        (CLEAN.replace("remark", "sex"), "more than one column 'sex'"),
        (CLEAN[:-6], "row 5 has 4 cells"),
        (CLEAN.replace("late", '"late'), "row 3 has a quote that is not closed"),
        (CLEAN.replace("\n70,", "\n,"), "row 4: 'id' is blank"),
        (CLEAN.replace("\n70,", "\nab,").replace("=1+1", "AB"), "letter case"),
        (CLEAN.replace("\n70,", "\n1.23457E+11,"), "row 4: 'id' is '1.23457E+11', a long number that was rounded"),
        (CLEAN + "Total,0,82,1,7775.75,,\n", "row 6: 'id' is 'Total', so this last row sums up the others"),
        ("\n".join([HEADER, *(f"{row},more" for row in ROWS)]), "row 2 has 8 cells"),
        (HEADER, "no rows"),
        ("", "is empty"),
    ],
)
def test_bad_tables_are_named(text, words, tmp_path):
    assert words in refusal(STUDY, write(tmp_path / "bad.csv", text))


def test_a_keyword_may_have_capitals_but_a_preset_is_never_half_applied():
    assert study_of(time_unit="Days", date_order="DMY") == study_of(time_unit="days", date_order="dmy")
    with pytest.raises(UserError, match="preset"):
        study_of(preset="ADNIMERGE-mci-ad")


def test_other_encodings_are_named_not_guessed(clean, tmp_path):
    (path := tmp_path / "t.csv").write_bytes(CLEAN.replace("late", "spät").encode("utf-16"))
    assert "encoding" in refusal(STUDY, path)
    assert_same(read_records(STUDY.with_settings(data={"encoding": "utf-16"}), path), clean)


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1,234", "2,5"], None, [1.234, 2.5]),
        (["1.234", "2,5"], None, [1234, 2.5]),
        (["1,234", "2.5"], None, [1234, 2.5]),
        (["1,234", "2"], ",", [1.234, 2]),
        (["1,234", "2"], ".", [1234, 2]),
        (["1,234", "2"], None, None),
        (["1.234", "2"], None, None),
    ],
)
def test_a_lone_mark_follows_the_evidence(cells, decimal, expected, tmp_path):
    path = write(tmp_path / "t.csv", "id;month;end;died;x\n" + "".join(f"{n};0;9;1;{x}\n" for n, x in enumerate(cells)))
    study = study_of(numeric=["x"], decimal=decimal)
    if expected is None:
        assert 'decimal = ","' in refusal(study, path)
    else:
        assert read_records(study, path).numeric[:, 0].tolist() == expected


def test_day_and_month_are_never_guessed(tmp_path):
    def table_ending(end):
        return write(tmp_path / "t.csv", f"id,month,end,died\n1,03/04/2020,{end},1\n")

    def study(**order):
        return study_of(origin="first_visit", time_unit="days", **order)

    assert "date_order" in refusal(study(), table_ending("05/04/2020"))
    assert read_records(study(date_order="dmy"), table_ending("05/04/2020")).time == [2]
    assert read_records(study(date_order="mdy"), table_ending("05/04/2020")).time == [61]
    assert read_records(study(), table_ending("13/04/2020")).time == [10]
    assert "not a date in the order mdy" in refusal(study(date_order="mdy"), table_ending("13/04/2020"))
    assert "origin" in refusal(study_of(), table_ending("13/04/2020"))


@given(st.dates(date(1901, 1, 1), date(2099, 1, 1)))
def test_dates_in_every_spelling(day):
    number = (day - date(1970, 1, 1)).days
    for spelling in ("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d %B %Y", "%b %d, %Y", "%d%b%Y"):
        assert parse_date(day.strftime(spelling)) == (number, number)
    assert parse_date(day.strftime("%d/%m/%Y"))[0] == parse_date(day.strftime("%m/%d/%Y"))[1] == number


@given(st.floats(-1e12, 1e12))
def test_numbers_in_every_spelling(number):
    grouped = f"{number:,.2f}"
    assert parse_number(repr(number)) == parse_number(repr(number).replace(".", ",")) == number
    for text in (grouped, grouped.translate(str.maketrans(",.", ".,")), grouped.replace(",", "\u00a0")):
        assert parse_number(text) == float(f"{number:.2f}")


def test_damaged_text_never_ends_in_a_traceback(tmp_path):
    dice, refused = random.Random(0), 0
    for _ in range(300):
        text = CLEAN
        for _ in range(dice.randint(1, 4)):
            at = dice.randrange(len(text) + 1)
            insert = dice.choice(['"', ",", ";", "\n", "\r", "\0", "", "1e999", "é", " ", "2020-01-01"])
            text = text[:at] + insert + text[at + dice.choice([0, 1, 5, 40]) :]
        try:
            read_records(STUDY, write(tmp_path / "t.csv", text), outcomes=dice.random() < 0.7)
        except UserError:
            refused += 1
    assert 0 < refused < 300


def test_a_patient_with_no_inputs_is_not_an_empty_row(tmp_path):
    study = study_of(patient=None, visit_time=None, numeric=["x"])
    path = write(tmp_path / "t.csv", "x,remark\n1,a\n,b\n,\n3,c\n")
    for source in (path, pd.read_csv(path)):
        np.testing.assert_array_equal(read_records(study, source, outcomes=False).numeric[:, 0], [1, np.nan, 3])


def test_limits_are_refused_from_the_header(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as book:
        book.writestr("xl/worksheets/sheet1.xml", '<worksheet><dimension ref="A1:XFD1048576"/>')
    assert "limit" in refusal(STUDY, tmp_path / "t.xlsx")
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table.MAX_FILE_BYTES + 1)
    assert "limit" in refusal(STUDY, tmp_path / "huge.csv")
    monkeypatch.setattr(table, "MAX_ROWS", 3)
    pd.read_csv(io.StringIO(CLEAN)).to_parquet(tmp_path / "t.parquet")
    assert "limit" in refusal(STUDY, tmp_path / "t.parquet")


def test_a_csv_is_read_without_the_slow_imports(tmp_path):
    study = STUDY.model_dump(mode="json")
    code = (
        f"import surlon, sys; surlon.read_records({study!r}, {str(write(tmp_path / 't.csv', CLEAN))!r});"
        "assert not {'torch', 'pandas', 'scipy', 'SimpleITK', 'nibabel', 'PIL', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        ([1.234, "2,5"], None, [1.234, 2.5]),
        ([1.234, 2], ",", [1.234, 2]),
        ([2.5, "1,234"], ",", [2.5, 1.234]),
        ([2.5, "1,234"], None, None),
    ],
)
def test_a_workbooks_own_numbers_have_no_decimal_mark(cells, decimal, expected, tmp_path):
    book, study = openpyxl.Workbook(), study_of(numeric=["x"], decimal=decimal)
    for row in [["id", "month", "end", "died", "x"], [], *([n, 0, 9, 1, x] for n, x in enumerate(cells))]:
        book.active.append(row)
    book.save(path := tmp_path / "t.xlsx")
    for source in (path, pd.read_excel(path)):
        if expected is None:
            assert 'decimal = ","' in refusal(study, source)
        else:
            assert read_records(study, source).numeric[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("visit", "end", "words"),
    [
        ("0000-00-00", "1.3.2020", "every visit needs a time"),
        ("01.01.1900", "1.3.2020", "every visit needs a time"),
        ("2020-03-01", "9999-12-31", "needs a time of event"),
    ],
)
def test_a_databases_stand_in_for_no_date_is_missing(visit, end, words, tmp_path):
    study, text = (
        study_of(origin="first_visit", time_unit="days"),
        "id,month,end,died\n1,01MAR2020:09:30:00,11.3.20,1\n",
    )
    assert read_records(study, write(tmp_path / "t.csv", text)).time == [10]
    assert words in refusal(study, write(tmp_path / "t.csv", f"{text}2,{visit},{end},1\n"))
