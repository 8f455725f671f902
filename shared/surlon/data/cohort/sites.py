"""Each patient's site and each visit's scanner, from the study's columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import MISSING, plain_number, value_key
from surlon.data.cohort.ids import refuse_rounded, refuse_twins
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import Column

NO_SITE = "(no site)"


def site_codes(column: Column) -> tuple[NDArray[np.float64], NDArray[Any]]:
    """Each row's position among the sites' names, or NaN. The last name is `NO_SITE`."""
    codes, values = column.spellings
    # "NA" is as likely to be North America as a missing site, and either way its patients belong together.
    names = {value_key(value): plain_number(value) for value in sorted(values, reverse=True)}
    names = {key: name for key, name in names.items() if key not in MISSING or name == "NA"}
    number = {key: position for position, key in enumerate(names)}
    positions = np.array([number.get(value_key(value), np.nan) for value in values], float)
    return positions[codes], np.array([*names.values(), NO_SITE], object)


def patient_sites(visits: Visits) -> NDArray[Any]:
    column = visits.column(visits.data.site or "")
    codes, names = site_codes(column)
    if visits.doubts(column):
        refuse_rounded(column, "sites")
        if not column.absent:
            column.refuse_changed_ids()
        spellings, values = column.spellings
        used = {value_key(values[code]): values[code] for code in np.flatnonzero(np.bincount(spellings))}
        refuse_twins(column, sorted(used.values()), "site")
    home = visits.per_patient(column, codes, "A patient at two sites would be counted twice: give them one site.")
    if (homeless := np.isnan(home)).any() and not column.absent:
        visits.findings.note(
            f"{column.place(visits.starts[homeless][0])}: '{column.name}' is blank. Patients without a site "
            f"({homeless.sum():,}) form a site of their own, {NO_SITE}."
        )
    return names[np.where(homeless, -1, home).astype(int)]


def visit_scanners(column: Column) -> NDArray[Any]:
    """Each visit's scanner. A blank stays blank: it is the site's scanner without a name."""
    codes, names = site_codes(column)
    return np.append(names[:-1], "")[np.nan_to_num(codes, nan=-1).astype(int)]
