"""Stata, SPSS, SAS and compressed files, and what spreadsheets do to dates."""

import bz2
import gzip
import lzma
import random
import zipfile
from datetime import date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from data.made_up import assert_same, refusal, study_of, write
from surlon import UserError, draft_study, read_records
from surlon.data.tables import compressed, statistics
from surlon.data.tables.findings import Findings

CSV = "id,month,end,died,score,sex\n1,0,30.5,1,28,female\n1,6,30.5,1,,female\n2,0,12,0,25,male\n"
STUDY = study_of(numeric=["score"], categorical={"sex": ["female", "male"]})
WRITERS = {
    ".dta": pyreadstat.write_dta,
    ".sav": pyreadstat.write_sav,
    ".zsav": lambda frame, path, **more: pyreadstat.write_sav(frame, path, compress=True, **more),
    ".por": pyreadstat.write_por,
    ".xpt": pyreadstat.write_xport,
}


def saved(path, columns, **more):
    usual = {"id": range(len(next(iter(columns.values())))), "month": 0, "end": 9, "died": 1}
    WRITERS[path.suffix](pd.DataFrame(usual | columns), str(path), **more)
    return path


def workbook(path, rows, epoch=None):
    book = openpyxl.Workbook()
    book.epoch = epoch or book.epoch
    for row in [["id", "month", "end", "died"], *rows]:
        book.active.append(row)
    book.save(path)
    return path


@pytest.fixture
def clean(tmp_path):
    return read_records(STUDY, write(tmp_path / "clean.csv", CSV))


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_packages_file_gives_the_records_of_the_csv(suffix, clean, tmp_path):
    path = saved(tmp_path / f"t{suffix}", pd.read_csv(tmp_path / "clean.csv").to_dict("list"))
    assert_same(read_records(STUDY, path), clean)
    (packed := tmp_path / f"t{suffix}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert_same(read_records(STUDY, packed), clean)
    assert "cannot be read as a file of" in refusal(STUDY, write(path, CSV))


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_a_level_or_an_event_is_named_by_its_label_or_its_code(suffix, tmp_path):
    labels = {"died": {1: "Alive", 2: "Dead"}, "arm": {1: "Usual care", 2: "None", 9: "Unknown"}}
    path = saved(tmp_path / f"t{suffix}", {"died": [2, 1, 1], "arm": [2, 1, 9]}, variable_value_labels=labels)
    for event, censored, levels in (
        ("dead", "alive", ["Usual care", "None"]),
        (2, 1, [1, 2]),
        ("Dead", 1, [1, "none"]),
    ):
        study = study_of(event_values=[event], censored_values=[censored], categorical={"arm": levels})
        records = read_records(study, path)
        assert (records.event.tolist(), records.categorical[:, 0].tolist()) == ([True, False, False], [1, 0, -1])
        assert not records.notes
    coded = {"event_values": [2], "censored_values": [1]}
    study = study_of(**coded, categorical={"arm": ["a", "b"]}, recode={"arm": {"1": "b", "None": "a"}})
    assert read_records(study, path).categorical[:, 0].tolist() == [0, 1, -1]
    np.testing.assert_array_equal(read_records(study_of(**coded, numeric=["arm"]), path).numeric[:, 0], [2, 1, np.nan])
    assert 'event_values = ["Dead"]' in draft_study(path).text


def test_a_label_that_contradicts_the_usual_coding_is_not_overruled(tmp_path):
    def labelled(codes, *names):
        labels = {"died": dict(zip(codes, names, strict=True))}
        return saved(tmp_path / "t.dta", {"died": codes}, variable_value_labels=labels)

    for path in ([0, 1], "no relapse", "relapse"), ([2, 1], "No", "Yes"), ([1, 2], "No", "Yes"), ([1, 2], "0", "1"):
        assert read_records(study_of(), labelled(*path)).event.tolist() == [False, True]
    assert "labelled 'alive'" in refusal(study_of(), labelled([0, 1], "Dead", "Alive"))


def test_labelled_measurements_stay_numbers_and_missing_codes_do_not(tmp_path):
    def scores(label, **settings):
        labels = {"x": {0: "none", 99: label}}
        path = saved(tmp_path / "t.sav", {"x": [0, 1, 2, 3, 4, 5, 99]}, variable_value_labels=labels)
        assert 'numeric = ["x"]' in draft_study(path).text
        return read_records(study_of(numeric=["x"], **settings), path).numeric[:, 0]

    np.testing.assert_array_equal(scores("Refused"), [0, 1, 2, 3, 4, 5, np.nan])
    with pytest.raises(UserError, match="labelled 'verweigert'"):
        scores("verweigert")
    assert np.isnan(scores("verweigert", missing=[99])[-1])
    assert scores("ceiling", recode={"x": {"99": 99}})[-1] == 99
    for path in (
        saved(tmp_path / "t.sav", {"x": [1, -8, 97]}, missing_ranges={"x": [{"lo": 90, "hi": 99}, -8]}),
        saved(tmp_path / "t.dta", {"x": [1, "a", "b"]}, missing_user_values={"x": ["a", "b"]}),
    ):
        np.testing.assert_array_equal(read_records(study_of(numeric=["x"]), path).numeric[:, 0], [1, np.nan, np.nan])


def test_statas_precision_changes_no_time_and_merges_no_patients(tmp_path):
    frame = pd.DataFrame({"id": [123456789012.0, 123456789013.0], "month": 0, "fu": np.float32(1.1), "died": 1})
    frame.to_stata(path := tmp_path / "t.dta", write_index=False)
    records = read_records(study := study_of(time="fu"), path)
    assert (records.patients.tolist(), records.time.tolist()) == (["123456789012", "123456789013"], [1.1, 1.1])
    frame.assign(id=np.float32([123456789, 223456789])).to_stata(path, write_index=False)
    assert "single precision" in refusal(study, path)


def test_a_transport_file_with_two_data_sets_is_not_read_as_one(tmp_path):
    content = (path := saved(tmp_path / "t.xpt", {"x": [1, 2]})).read_bytes()
    path.write_bytes(content + content[240:])
    assert "holds 2 data sets" in refusal(study_of(), path)


def test_labels_in_a_wide_table(tmp_path):
    columns = {"pain1": [1, 2], "pain2": [2, 1]}
    labels = {name: {1: "mild", 2: "severe"} for name in columns}
    path = saved(tmp_path / "t.sav", columns, variable_value_labels=labels)
    wide = {"visit": [0, 6], "pain": list(columns)}
    assert read_records(study_of(visit_time="visit", wide=wide, numeric=["pain"]), path).numeric[:, 0].tolist() == [
        1,
        2,
        2,
        1,
    ]


DAYS = (date(2015, 7, 1) - date(1960, 1, 1)).days
SPSS_SECONDS = (date(2015, 7, 1) - date(1582, 10, 14)).days * 86400


@pytest.mark.parametrize(
    ("suffix", "display", "count", "days"),
    [
        *((".dta", display, DAYS, 181) for display in ("%td", "%tdDD/NN/CCYY", "%-td", "%dD_m_Y")),
        *((".dta", display, (DAYS + 0.9) * 86_400_000, 181) for display in ("%tc", "%tCDDmonCCYY_HH:MM")),
        (".dta", "%tm", 55 * 12 + 6, 181),
        (".dta", "%tq", 55 * 4 + 2, 181),
        (".dta", "%th", 55 * 2 + 1, 181),
        (".dta", "%tw", 55 * 52 + 2, 14),
        *((".sav", display, SPSS_SECONDS, 181) for display in ("EDATE10", "ADATE8", "MOYR8", "QYR6", "DATETIME20")),
        *((".xpt", display, DAYS, 181) for display in ("DATE9.", "YYMMDD10.", "MONYY7.", "E8601DA.", "WORDDATE18.")),
        *((".xpt", display, DAYS * 86400 + 60, 181) for display in ("DATETIME20.", "DTDATE9.", "E8601DT19.")),
    ],
)
def test_dates_in_every_display_format(suffix, display, count, days, tmp_path):
    columns = {"month": ["2015-01-01"] * 2, "end": [float(count), np.nan]}
    path = saved(tmp_path / f"t{suffix}", columns, variable_format={"end": display})
    study = study_of(origin="first_visit", time_unit="days")
    assert "row 2 (patient 1, day 0): 'end' is blank" in refusal(study, path)
    saved(path, {name: values[:1] for name, values in columns.items()}, variable_format={"end": display})
    assert read_records(study, path).time.tolist() == [days]


PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_text(suffix, clean, tmp_path, monkeypatch):
    (path := tmp_path / f"t.csv{suffix}").write_bytes(packed := PACKERS[suffix](CSV.replace(",", ";").encode()))
    assert_same(read_records(STUDY, path), clean)
    path.write_bytes(packed[:-12])
    assert "cannot be unpacked" in refusal(STUDY, path)
    monkeypatch.setattr(compressed, "ALWAYS_UNPACKED_BYTES", 2**20)
    path.write_bytes(PACKERS[suffix](b"\n" * 2**21))
    assert "unpacks to more than 1 MB" in refusal(STUDY, path)


def test_a_zip_holds_one_table(clean, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "t.zip", "w") as archive:
        for name in ("export/v.csv", "__MACOSX/export/._v.csv", "export/readme.txt"):
            archive.writestr(name, CSV)
    assert_same(read_records(STUDY, path), clean)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", CSV)
    assert "'export/v.csv', 'more.csv', not one table" in refusal(STUDY, path)


@pytest.mark.parametrize(("name", "words"), [("t.rds", "readRDS"), ("t.RData", "an R file"), ("t.bin", "as CSV")])
def test_another_format_is_named(name, words, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(b"X\n"))
    assert words in refusal(STUDY, tmp_path / name)


DATED = study_of(origin="first_visit", time_unit="days")


def some_dates(count, seed=0):
    dice = random.Random(seed)
    return [date(2010, 1, 1) + timedelta(dice.randrange(2000)) for _ in range(count)]


def dated_csv(folder, cells):
    return write(
        folder / "t.csv", "id,month,end,died\n" + "".join(f"{n},{x},2020-01-01,1\n" for n, x in enumerate(cells))
    )


@pytest.mark.parametrize(
    ("text", "converted"),
    [("%d/%m/%Y", "%Y-%m-%d"), ("%m/%d/%Y", "%d.%m.%Y"), ("%d-%m-%y", "%d-%b-%y"), ("%d.%m.%Y", "%Y-%m-%d 00:00:00")],
)
def test_half_swapped_dates_are_refused_and_two_honest_spellings_are_not(text, converted, tmp_path):
    days = some_dates(60)
    swapped = [datetime(day.year, day.day, day.month) if day.day <= 12 else day.strftime(text) for day in days]
    path = workbook(tmp_path / "t.xlsx", [[n, cell, "2020-01-01", 1] for n, cell in enumerate(swapped)])
    assert "may be swapped" in refusal(DATED, path)
    assert "may be swapped" in refusal(DATED, pd.read_excel(path))
    cells = [cell if isinstance(cell, str) else cell.strftime(converted) for cell in swapped]
    assert "may be swapped" in refusal(DATED, dated_csv(tmp_path, cells))
    assert "may be swapped" in refusal(DATED, dated_csv(tmp_path, cells + some_dates(200, seed=1)))
    honest = [day.strftime((text, converted)[n % 2]) for n, day in enumerate(days)]
    times = read_records(DATED, dated_csv(tmp_path, honest)).time
    assert sorted(times) == sorted((date(2020, 1, 1) - day).days for day in days)


def test_half_swapped_dates_that_the_same_spreadsheet_saved_again_are_in_their_first_order(tmp_path):
    records = read_records(DATED, dated_csv(tmp_path, ["31/12/2019", "1/12/2019"]))
    assert records.time.tolist() == [1, 31]


def test_a_workbook_that_counts_from_1904(tmp_path):
    path = workbook(tmp_path / "t.xlsx", [[1, datetime(2020, 1, 1), "2020-01-31", 1]], CALENDAR_MAC_1904)
    assert read_records(DATED, path).time.tolist() == [30]


def test_day_counts_and_dates_in_one_column_are_refused_with_the_cause(tmp_path):
    assert "a number among dates" in refusal(DATED, dated_csv(tmp_path, ["2015-01-20", "2015-01-21", 42030]))
    assert "a date among numbers" in refusal(DATED, dated_csv(tmp_path, ["2015-01-20", 42031, 42030]))


def test_ids_and_codes_that_became_dates(tmp_path):
    def table(*ids):
        return write(tmp_path / "t.csv", "id,month,end,died,nodes\n" + "".join(f"{n},0,9,1,3-Jan\n" for n in ids))

    path = workbook(tmp_path / "t.xlsx", [["14-15", 0, 9, 1], [datetime(2024, 1, 2), 0, 9, 1]])
    assert "row 3: 'id' is '2024-01-02" in refusal(study_of(), path)
    assert "made of an id" in refusal(study_of(), table("14-15", "2-Jan"))
    assert len(read_records(study_of(), table("Ber-01", "Mar-01", "2015-01-02"))) == 3
    assert "made a date of a code" in refusal(study_of(categorical={"nodes": ["0", "1-3"]}), table(1))


@pytest.mark.parametrize("name", ["a.1.sas7bdat", "a.1.sas7bdat.gz", "a.1.SAS7BDAT.xz", "a.1.zip"])
def test_a_sas_catalogue_is_found_beside_its_table_even_if_that_is_compressed(name, tmp_path):
    (tmp_path / "a.1.sas7bcat").write_bytes(b"damaged")
    statistics._sas_catalogue(tmp_path / name, findings := Findings())
    assert "a.1.sas7bcat cannot be read" in findings.notes[0]
