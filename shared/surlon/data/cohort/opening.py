"""A study's source as a table of visits, and perhaps one of patients."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.core.spelling import column_key
from surlon.data.cohort.redcap import ROW_LABELS, without_absent_boxes
from surlon.data.cohort.wide import as_visits, wide_titles
from surlon.data.tables.dates import is_blank_even_if_trusted, was_blank_in_first_release
from surlon.data.tables.findings import Findings
from surlon.data.tables.reading import TableSource, read_patient_table, read_table
from surlon.data.tables.table import Table
from surlon.study.data import DataSettings
from surlon.study.local import LocalColumns


class Tables(NamedTuple):
    data: DataSettings
    """With the keys that a BIDS folder fills in."""
    visits: Table
    patients: Table | None
    own_rows: NDArray[np.int64]
    """Each visit's row in its file. A wide table's row has several visits."""
    lacking: list[str]
    """The wanted columns that `visits` does not have."""


def open_tables(
    data: DataSettings,
    source: "TableSource | None",
    local: LocalColumns,
    findings: Findings,
    outcomes: bool,
    more: Sequence[str],
    legacy: bool = False,
) -> Tables:
    """With the columns that `data` names, and `more`."""
    source = data.path if source is None else source
    if source is None:
        raise UserError("the study names no data. Set [data] path, or give the table.")
    folder = Path(source) if isinstance(source, str | PathLike) and Path(source).is_dir() else None
    if folder and not data.patient:
        data = data.model_copy(update={"patient": "participant_id"})
    wanted = [local.title(name) for name in dict.fromkeys([*data.columns(outcomes=outcomes), *more])]
    patients = data.patients
    if folder:
        from surlon.data.tables.bids import PARTICIPANTS_FILE, read_bids

        clinical = patients if patients and patients.is_dir() else None
        # A join names participants.tsv's own rows in messages, but there is room for only one table of patients.
        joined = bool(clinical or not patients)
        table = read_bids(folder, clinical, wanted, data, findings, with_participants=not joined, legacy=legacy)
        if joined:
            listing = (clinical or folder) / PARTICIPANTS_FILE
            patients = listing if listing.exists() else None
            data = data.model_copy(update={"patients": patients})
    else:
        table = read_table(
            source, list(dict.fromkeys([*wanted, *wide_titles(data, local), *ROW_LABELS])), data, findings
        )
        if not (data.wide or legacy) and table.cells.keys() & set(ROW_LABELS):
            table = without_absent_boxes(table, lambda titles: read_table(source, titles, data, Findings()))
    own_rows = np.arange(len(table))
    if data.wide:
        table, own_rows, absent = as_visits(table, wanted, data, local, outcomes=outcomes)
        wanted += absent
    lacking = [name for name in wanted if name not in table.cells]
    patient_table = None
    # For new patients, the table of the training patients matters only if it is still there and still needed.
    if patients and (outcomes or (lacking and patients.exists())):
        if not data.patient:
            raise UserError("a table of patients needs [data] patient: the id column that both tables have.")
        patient_table = read_patient_table(patients, source, wanted, data, findings)
    tables = [table] if patient_table is None else [table, patient_table]
    trusted = {column_key(local.title(name)) for name in data.trusted}
    for each in tables:
        rule = was_blank_in_first_release if legacy else is_blank_even_if_trusted
        each.blank_dates = {title: rule for title in each.cells if legacy or column_key(title) in trusted}
    return Tables(data, table, patient_table, own_rows, lacking)
