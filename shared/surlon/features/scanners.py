"""Which scanner a row's features come from, and the mean features of each of a site's scanners.

A scanner is ComBat's batch. Without `[scans] scanner`, each site counts as one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.blocks import first_rows
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.cells import NullModel
from surlon.features.history import first_and_latest_scans
from surlon.features.workspace import Workspace
from surlon.study.schema import Study


def names_sites(study: Study, records: Records) -> bool:
    """Whether the records may hold several sites. A real site's never do."""
    return bool(study.data.site) and records.site is not None


def scanner_names(study: Study, records: Records, visits: NDArray[np.int64], *, by_site: bool) -> NDArray[Any]:
    """The scanner of the latest scan by each of `visits`, or None without a scan or, `by_site`, without a site.

    A change between two scanners' scans holds their difference, so such a pair is a scanner of its own.
    """
    first, latest = (index[visits] for index in first_and_latest_scans(records))
    names = np.full(len(visits), "", object)
    if records.scanner is not None:
        before, names = records.scanner[first].astype(object), records.scanner[latest].astype(object)
        names = np.where((before != names) & study.model.changes, before + " → " + names, names)
    if by_site:
        if records.site is None:
            return np.full(len(visits), None)
        sites = records.site[records.owner[visits]].astype(str).astype(object)
        names = np.where(names == "", sites, sites + ": " + names)
    return np.where(latest >= 0, names, np.array(None))


class Scanner(NamedTuple):
    name: str
    rows: NDArray[np.int64]
    """All of the site's rows that it scanned."""
    training: NDArray[np.int64]
    """Those of training patients. There is at least one."""
    firsts: NDArray[np.int64]
    """Where each patient's rows start in `training`."""

    def patient_means(self, features: Floats) -> Floats:
        """(patients, columns) over each one's known rows, or NaN.

        Every sum of scans weighs patients like this. Two that differed for a few patients would give those away.
        """
        own = features[self.training]
        with np.errstate(invalid="ignore"):
            return np.add.reduceat(np.nan_to_num(own), self.firsts) / np.add.reduceat(
                ~np.isnan(own), self.firsts, dtype=float
            )


def scanners_of(site: Workspace, selection: Selection) -> list[Scanner]:
    """Those that scanned any of the selected patients."""

    def find() -> list[Scanner]:
        study, records = site.study, site.records
        names = scanner_names(study, records, site.rows.latest_visit, by_site=names_sites(study, records))
        training = site.selected_rows(selection)
        found = []
        for name in sorted(set(names[training]) - {None}):
            own = training[names[training] == name]
            firsts = first_rows(site.rows.patient[own])
            found.append(Scanner(name, np.flatnonzero(names == name), own, firsts))
        return found

    return site.keep(("scanners", selection), None, find)


def scan_shares(site: Workspace, selection: Selection) -> Floats:
    """(visits,) each scan's share of those of its patient that a landmark sees; 0 for any other visit."""
    records, visits = site.records, site.selected_visits(selection)
    scanned, shares = visits[records.scan_index[visits] >= 0], np.zeros(len(records.owner))
    shares[scanned] = 1 / np.bincount(records.owner[scanned])[records.owner[scanned]]
    return shares


def patient_values(site: Workspace, null: NullModel, features: Floats) -> Iterator[tuple[Scanner, Floats]]:
    """For each scanner, (training patients, columns + 1) the mean of a patient's rows of `features`, or NaN.

    The last column is their martingale residual. A patient counts once, at however many landmarks they stand.
    """
    expected, observed = null.events(site)
    for scanner in scanners_of(site, null.cells.selection):
        residual = np.add.reduceat((observed - expected)[scanner.training], scanner.firsts)
        yield scanner, np.column_stack([scanner.patient_means(features), residual])


def count_and_mean(values: Floats) -> tuple[Floats, Floats]:
    """Of each column's known values. The mean of none is 0."""
    count = (~np.isnan(values)).sum(0, dtype=np.float64)
    return count, np.nansum(values, 0) / np.maximum(count, 1)
