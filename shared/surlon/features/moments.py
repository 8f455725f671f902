"""The sums behind normalisation."""

from math import prod
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.blocks import count_patients, first_rows, patient_blocks, row_blocks
from surlon.core.bundle import Array, form
from surlon.data.cohort.roles import Selection
from surlon.features.design import Design, feature_groups
from surlon.features.history import first_and_latest_scans, slope_factor, view_count
from surlon.features.patches import Patching, in_blocks, read_scans
from surlon.features.question import Question
from surlon.features.scaling import Scaling
from surlon.features.scanners import scan_shares, scanners_of
from surlon.features.site_profile import SiteProfile
from surlon.features.table import column_names, input_of_columns, table_blocks, table_levels, table_values
from surlon.features.workspace import Workspace
from surlon.study.scans import CHANGE
from surlon.study.schema import Study


class Comparing(Question):
    """It can bring the total of the sites' profiles back to them. A site that is plainly unlike the rest refuses it."""

    profiles: Array | None = Field(None, exclude_if=lambda value: value is None)

    def check(self, study: Study) -> None:
        if self.profiles is not None and form(self.profiles) != form(np.zeros(SiteProfile.shape(study))):
            raise ValueError("its profiles do not have the study's shape")


class InputCounts(Comparing):
    """(columns + 1,) patients with a value in each column, and then with a scan. With `profiled`, the profile too."""

    reveals: ClassVar[str] = (
        "how many patients have each input; and, to notice a site that uses another unit or coding, this site's "
        "typical size of each input and of follow-up (rounded to steps of 19%) and its share of events and of each "
        "category (rounded to a tenth)"
    )

    selection: Selection
    profiled: bool = Field(False, exclude_if=lambda value: not value)

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(column_names(study)) + 1 + self.profiled * prod(SiteProfile.shape(study)),)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        records, visits = site.records, site.selected_visits(self.selection)
        counts = np.zeros(len(column_names(site.study)) + 1)
        for rows, firsts in patient_blocks(first_rows(records.owner[visits]), len(visits), len(counts)):
            counts[:-1] += count_patients(~np.isnan(table_values(site.study, records, visits[rows])), firsts)
            counts[-1] += count_patients(records.scan_index[visits[rows]] >= 0, firsts)
        return np.append(counts, SiteProfile.of(site.study, records).terms() if self.profiled else [])


class InputSums(Comparing):
    """(columns + patches · channels, 3) the count, the sum and the sum of absolute values, over the rows."""

    reveals: ClassVar[str] = (
        "the total of each input, which for an image is taken over each of the patches that it is cut into"
    )
    wide: ClassVar[bool] = True

    selection: Selection
    columns: Array
    """(columns,) which to sum: those that enough patients have."""

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(column_names(study)) + study.scan_channels * Patching.of(study).patches, 3

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        study, records, sums = site.study, site.records, np.zeros(self.shape(site.study))
        table, scans = np.split(sums, [len(column_names(study))])
        for views, _ in table_blocks(study, records, *site.landmark_visits(self.selection)):
            count, values = _counted(views[:, 0])
            table += np.column_stack([count, values.sum(0), np.abs(values).sum(0)])
        table[:] = np.where(self.columns[:, None], table, 0)
        if study.scan_channels:
            weight = self._weights(site)
            for block in in_blocks(study, np.flatnonzero(weight)):
                patches = Patching.of(study).cut(read_scans(records, block))
                scans[:, 0] += weight[block].sum()
                for column, pixels in enumerate((patches, patches.abs()), 1):
                    scans[:, column] += weight[block] @ pixels.mean(3, dtype=torch.float64).flatten(1).numpy()
            if study.scans.prepared_as == "morphometry":
                # Beside the total of the rates, it would show a patient whose scans are unusually far apart.
                scans[CHANGE :: study.scan_channels, 1] = 0
        return sums

    def _weights(self, site: Workspace) -> NDArray[np.float64]:
        """(visits,) of each one's scan: as in `FeatureSums`, so that the two totals hold nothing apart."""
        if any(group.centres_itself for group in feature_groups(site.study)):
            return scan_shares(site, self.selection)
        latest, weight = _scans_of_rows(site)[1], np.zeros(len(site.records.visit_time))
        for scanner in scanners_of(site, self.selection):
            rows = np.diff(scanner.firsts, append=len(scanner.training))
            np.add.at(weight, latest[scanner.training], np.repeat(1 / rows, rows))
        return weight


def _scans_of_rows(site: Workspace) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """(rows,) the visits of each one's first and latest scan, or −1."""
    first, latest = first_and_latest_scans(site.records)
    return first[site.rows.latest_visit], latest[site.rows.latest_visit]


class SpanCounts(Question):
    """(4,) patients with several scans; the total of their spans; those whose span is above `usual`, and below it.

    A patient's span is the time from their first scan to their latest, averaged over the landmarks.
    """

    reveals: ClassVar[str] = "how many patients have several scans, and how far apart those usually are"

    selection: Selection
    totals: bool = False
    """Without it the answer has the first count alone, which says whether the rest may be asked for."""
    usual: float = 0

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return bool(study.scan_channels and study.data.visit_time)

    def shape(self, study: Study) -> tuple[int, ...]:
        return (4,)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        first, latest = (site.records.visit_time[visits, None] for visits in _scans_of_rows(site))
        spans = np.concatenate(
            [[], *(each.patient_means(latest - first)[:, 0] for each in scanners_of(site, self.selection))]
        )
        spans = spans[spans > 0]
        departures = (spans - self.usual).round(6)
        totals = np.array([spans.sum(), (departures > 0).sum(), (departures < 0).sum()])
        return np.append(len(spans), totals * self.totals)


class DepartureCounts(Question):
    """(values + views + 1, columns) patients unlike each of `usual`; above `mean`; below it; with a change.

    With site baselines two more rows come first: those unlike most of their site in the column, and in being at its
    category's first level.
    """

    reveals: ClassVar[str] = (
        "how many patients differ from each input's usual values, so that an input that could single out a few "
        "patients is left out"
    )

    selection: Selection
    usual: Array
    """(values, columns)"""
    mean: Array

    def check(self, study: Study) -> None:
        if len(self.usual) > 3:
            raise ValueError("it compares each input with more than three values")

    def shape(self, study: Study) -> tuple[int, ...]:
        return 2 * (study.model.baseline == "site") + len(self.usual) + view_count(study) + 1, len(column_names(study))

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        study, (visits, firsts) = site.study, site.landmark_visits(self.selection)
        counts = np.zeros(self.shape(study))
        within, others = np.split(counts, [2 * (study.model.baseline == "site")])
        if len(visits) and len(within):
            distances = self._from_the_site(study, table_levels(study, site.records, visits))
            within += [count_patients(np.abs(distance) > 0, firsts) for distance in distances]
        for views, own in table_blocks(study, site.records, visits, firsts, changes=True):
            level, *changes = views.swapaxes(0, 1)
            known = ~np.isnan(level)
            flags = [(level != usual) & known for usual in self.usual] + [level > self.mean, level < self.mean]
            flags += [np.abs(change) > 0 for change in changes]
            others[: len(flags)] += [count_patients(each, own) for each in flags]
        return counts

    def _from_the_site(self, study: Study, level: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        level, inputs = np.where(np.isnan(level), self.mean, level), input_of_columns(study)
        of_input = np.add.reduceat(level, np.flatnonzero(np.diff(inputs, prepend=-1)), axis=1)
        of_input = of_input[:, np.unique(inputs, return_inverse=True)[1]]
        return [each - np.median(each, axis=0) for each in (level, of_input)]


class InputSquares(Question):
    """(views + 1, columns + channels) Σ of each view's square about the mean, in the units given; then the count."""

    reveals: ClassVar[str] = "the spread of each input, and of its change between visits"
    wide: ClassVar[bool] = True

    selection: Selection
    scaling: Scaling

    def shape(self, study: Study) -> tuple[int, ...]:
        return view_count(study) + 1, len(column_names(study)) + study.scan_channels

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        study, records, visits = site.study, site.records, site.selected_visits(self.selection)
        table = np.zeros((view_count(study) + 1, len(column_names(study))))
        for views, _ in table_blocks(study, records, *site.landmark_visits(self.selection), changes=True):
            standardised = self.scaling.standardise_table(views)
            table[: views.shape[1]] += np.einsum("rvc,rvc->vc", standardised, standardised)
            table[-1] += _counted(views[:, 0])[0]
        return np.hstack([table, self._scan_squares(site, visits[records.scan_index[visits] >= 0])])

    def _scan_squares(self, site: Workspace, visits: NDArray[np.int64]) -> NDArray[np.float64]:
        study, records = site.study, site.records
        sums = np.zeros((4, study.scan_channels))
        if study.scan_channels:
            first = first_and_latest_scans(records)[0]
            mean = torch.tensor(self.scaling.scan_mean)
            for block in in_blocks(study, visits):
                scans = read_scans(records, block)
                level, change = (
                    torch.linalg.vector_norm(view.flatten(2), dim=2, dtype=torch.float64).square().numpy()
                    for view in (scans - mean, read_scans(records, first[block]).sub_(scans))
                )
                factor = slope_factor(records.visit_time[block] - records.visit_time[first[block]], study)
                sums[:3] += level.sum(0), change.sum(0), factor**2 @ change
        squares = sums[: view_count(study)] * self.scaling.scan_gain**2 / prod(study.scans.shape)
        return np.vstack([squares, np.full(study.scan_channels, len(visits))])


class FeatureSums(Question):
    """(3, features) the count, the sum and the sum of squares, over the rows that have each.

    For a feature of the scans, a patient's mean stands in for their rows, once for each landmark.
    """

    reveals: ClassVar[str] = "the total and the spread of each feature of the linear score"
    wide: ClassVar[bool] = True

    selection: Selection
    scaling: Scaling
    squared: Array | None = None
    """(features,) whose squares to sum, if not all. Squares about two centres show how a feature goes with time."""

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.model.linear_path

    def shape(self, study: Study) -> tuple[int, ...]:
        return 3, len(self.scaling.feature_mean)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        design, kept = Design(site.study, self.scaling).compact(site.seen)
        features, of_scans = design.of_rows(site, missing=np.nan), design.scan_columns
        selected, sums = site.selected_rows(self.selection), np.zeros((3, len(kept)))
        table = features[:, ~of_scans] if of_scans.any() else features
        for rows in row_blocks(len(selected), table.shape[1]):
            sums[:, ~of_scans] += moments(table.take(selected[rows], axis=0))
        for scanner in scanners_of(site, self.selection) if of_scans.any() else ():
            sums[:, of_scans] += (
                len(site.study.prediction.starts) * moments(scanner.patient_means(features))[:, of_scans]
            )
        sums[1, design.centred_columns] = 0
        every = np.zeros(self.shape(site.study))
        every[0], every[:, kept] = len(selected), sums
        every[2] *= True if self.squared is None else self.squared != 0
        return every


def _counted(values: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """How many values each column has, and the values with 0 for NaN."""
    if not (gaps := np.isnan(values)).any():
        return np.full(values.shape[1], len(values)), values
    return len(values) - gaps.sum(0), np.where(gaps, 0, values)


def moments(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """(3, columns) the count, the sum and the sum of squares of those that are not NaN."""
    count, values = _counted(values)
    return np.stack([count, values.sum(0), np.einsum("rc,rc->c", values, values)])
