"""Patients who are in only one of the two tables."""

import numpy as np

from surlon.core.spelling import listed, value_key
from surlon.data.cohort.records import LeftOut, Reason
from surlon.data.cohort.sites import site_codes
from surlon.data.cohort.visits import Visits, read_ids
from surlon.data.tables.column import Column


def report_unmatched(visits: Visits) -> None:
    """A few patients may be missing from the table of patients, but not most, and none through a change of spelling."""
    assert visits.patient_table is not None
    unmatched = visits.starts[visits.patient_rows < 0]
    if not len(unmatched):
        return
    others, owner = read_ids(visits.patient_table, visits.data, visits.local, visits.findings)
    spare = others[np.setdiff1d(owner[owner >= 0], owner[visits.patient_rows[visits.patient_rows >= 0]])]
    alike = {value_key(patient).lstrip("0") for patient in spare}
    ids = visits.ids[visits.owner[unmatched]]
    suspect = [2 * len(ids) > len(visits.ids) or value_key(patient).lstrip("0") in alike for patient in ids]
    visits.findings.problem_at_each(
        unmatched[suspect],
        lambda at: (
            f"{visits.table.place(visits.rows[at])}: {visits.who(at)} is not in {visits.data.patients}. "
            "Add the patient there, or spell the id alike in both: 007 is not 7."
        ),
    )
    visits.findings.note(
        f"{visits.table.name}: {len(ids):,} patients, not in {visits.data.patients}, are left out: {listed(ids)}."
    )


def with_visitless(left_out: LeftOut, visits: Visits) -> LeftOut:
    """Adds those who are only in the table of patients."""
    table, data = visits.patient_table, visits.data
    if table is None:
        return left_out
    ids, owner = read_ids(table, data, visits.local, visits.findings)
    rows = np.setdiff1d(np.flatnonzero(owner >= 0), visits.patient_rows)
    if not len(rows):
        return left_out
    rows = rows[np.argsort(owner[rows])]
    visits.findings.note(f"{table.name}: {len(rows):,} patients have no visit: {listed(ids[owner[rows]])}.")
    site = left_out.site
    if site is not None and data.site:
        codes, names = site_codes(Column(table, data.site, rows, visits.findings, data.replacements(data.site)))
        site = np.append(site, names[np.nan_to_num(codes, nan=-1).astype(int)])
    reason = np.append(left_out.reason, np.full(len(rows), Reason.NO_VISIT))
    return LeftOut(np.append(left_out.patients, ids[owner[rows]]), reason, site)
