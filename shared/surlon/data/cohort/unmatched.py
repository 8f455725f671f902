"""Patients who are in only one of the two tables."""

import numpy as np

from surlon.core.spelling import listed, quoted
from surlon.data.cohort.ids import bare
from surlon.data.cohort.records import LeftOut, Reason
from surlon.data.cohort.sites import site_codes
from surlon.data.cohort.visits import Visits, read_ids
from surlon.data.tables.column import Column


def report_unmatched(visits: Visits, *, outcomes: bool) -> None:
    """A few patients may be missing from the table of patients, but not most, and none through a change of spelling."""
    assert visits.patient_table is not None
    unmatched = visits.starts[visits.patient_rows[visits.owner[visits.starts]] < 0]
    if not len(unmatched):
        return
    others, owner = read_ids(visits.patient_table, visits.data, visits.local, visits.findings, approved=True)
    spare = others[np.setdiff1d(owner[owner >= 0], owner[visits.patient_rows[visits.patient_rows >= 0]])]
    alike = {bare(patient): patient for patient in spare}
    ids = visits.ids[visits.owner[unmatched]]
    are_most = outcomes and 2 * len(ids) > len(visits.ids)

    def describe(at: int) -> str:
        absent = f"{visits.table.place(visits.rows[at])}: {visits.who(at)} is not in {visits.data.patients}"
        if twin := alike.get(bare(patient := visits.ids[visits.owner[at]])):
            return f"{absent}, which has {quoted(twin)}. If that is {quoted(patient)}, spell them alike: 007 is not 7."
        return f"{absent}. Add the patient there, or spell the id alike in both."

    visits.findings.problem_at_each(unmatched[[are_most or bare(patient) in alike for patient in ids]], describe)
    visits.findings.note(
        f"{visits.table.name}: {len(ids):,} patients, not in {visits.data.patients}, are left out: {listed(ids)}."
    )


def with_visitless(left_out: LeftOut, visits: Visits) -> LeftOut:
    """Adds those who are only in the table of patients."""
    table, data = visits.patient_table, visits.data
    if table is None:
        return left_out
    ids, owner = read_ids(table, data, visits.local, visits.findings, approved=True)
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
