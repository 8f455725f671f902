"""Several scans in a session, and sessions that the folders and the tables do not agree on."""

import re

import pytest

from data.made_up import refusal, study_of, write
from surlon import read_records
from surlon.data.tables.bids import read_bids
from surlon.data.tables.findings import Findings
from surlon.study.data import TableFormat

SESSIONS = [
    [""],
    ["run-1_", "run-02_", "run-10_"],
    ["acq-fast_", "acq-fine_run-1_", "acq-fine_run-2_"],
    ["", "rec-norm_", "ce-gad_"],
    ["ce-gad_", "echo-1_part-phase_", "echo-2_part-mag_", "echo-10_part-mag_"],
]


def chosen(folder, name):
    for number, prefixes in enumerate(SESSIONS):
        for prefix in prefixes:
            write(folder / f"sub-a/ses-{number}/anat/sub-a_ses-{number}_{prefix}T1w.nii.gz", "")
    table = read_bids(folder, None, [name], TableFormat(), findings := Findings())
    assert not findings.problems
    paths = table.cells[name].to_pylist()
    return [path and re.sub(r".*ses-\d_|T1w.*", "", path) for path in paths], " ".join(findings.notes)


def test_every_session_keeps_a_scan_also_after_the_advice(tmp_path):
    scans, notes = chosen(tmp_path, "T1w")
    assert scans == ["", "run-10_", "acq-fast_", "", "echo-2_part-mag_"]
    assert "'sub-a_ses-1_run-10_T1w.nii.gz' is read" in notes
    assert chosen(tmp_path, re.search('image = "(.*?)"', notes)[1])[0] == ["", "run-02_", "acq-fine_run-2_", *scans[3:]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("run-01_T1w", ["", "run-1_", "acq-fine_run-1_", "", "echo-2_part-mag_"]),
        ("acq-fine_T1w|rec-norm_T1w|T1w", ["", "run-10_", "acq-fine_run-2_", "rec-norm_", "echo-2_part-mag_"]),
        ("ce-gad_T1w", [None, None, None, "ce-gad_", "ce-gad_"]),
    ],
)
def test_the_study_chooses_among_scans(name, expected, tmp_path):
    scans, notes = chosen(tmp_path, name)
    assert scans == expected
    assert (f'(3) are visits without a scan. To read theirs too, write [data] image = "{name}|T1w"' in notes) == (
        None in expected
    )


def test_a_folder_without_a_row_and_a_row_without_a_folder_are_named(tmp_path):
    def sessions(*labels):
        rows = "".join(f"{label}\t{day}\t{day}\n" for day, label in enumerate(labels))
        write(tmp_path / "sub-a/sub-a_sessions.tsv", "session_id\tmonth\tx\n" + rows)
        return tmp_path

    for label in ("ses-M000", "ses-M006"):
        (tmp_path / "sub-a" / label).mkdir(parents=True)
    study, by_label = (study_of(patient=None, visit_time=time, numeric=["x"]) for time in ("month", "session_month"))
    said = refusal(study, sessions("ses-M000", "ses-m6"), outcomes=False)
    assert re.fullmatch(r".*ses-M006 has no row in .*sessions.tsv. Its row 3 has 'ses-m6', .* Spell them alike.", said)
    said = refusal(study, sessions("ses-M000", "ses-M024"), outcomes=False)
    assert "ses-M006 has no row in" in said and "'ses-M024'" in said and "blank" not in said
    records = read_records(by_label, tmp_path, outcomes=False)
    assert records.visit_time.tolist() == [0, 6, 24]
    assert "ses-M006 has no row" in records.notes[0] and "'ses-M024' in" in records.notes[1]
