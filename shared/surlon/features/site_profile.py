"""A few rough figures of a whole site. Summed over the sites, they let each one see whether it is unlike the rest.

Every site counts once, whatever its size, so one that is wrong cannot outweigh those that are right. The figures are
rounded, and no extreme value enters them: two runs that differ by a few patients seldom differ in them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.blocks import by_patient, column_blocks, patient_blocks
from surlon.data.cohort.records import Records
from surlon.features.table import column_names, table_values
from surlon.study.schema import Study
from surlon.survival.grid import snap

_STEPS_IN_A_DOUBLING, _STEPS_IN_A_SHARE = 4, 10
_FEWEST_TO_COUNT = 10
_TAIL = 0.1
_LONG_FOLLOW_UP = 0.8
"""A quantile. Early events and late entries move it less than they move the median."""


@dataclass(frozen=True, eq=False)
class SiteProfile:
    """Each array has the table's columns, and last the outcome. A figure that a column does not have is NaN."""

    values: Floats
    """(patients, columns) each patient's first, by the last landmark."""
    size: Floats
    """log₂ of the usual size of the values other than 0, or of a long follow-up."""
    size_sd: Floats
    sized: NDArray[np.int64]
    """How many patients each size rests on."""
    share: Floats
    """The mean of a column of 0 and 1, or of 1 and 2; the share of patients with the event."""
    known: NDArray[np.int64]
    """How many patients each share rests on."""
    events_come_late: bool
    """Whether follow-up is usually no shorter with the event than without. It stays at the site."""
    fewest: int
    """A figure of fewer patients stays at the site."""

    @classmethod
    def of(cls, study: Study, records: Records) -> Self:
        values, outcome = first_values(study, records), records.outcome
        figures = np.empty((5, values.shape[1]))
        for columns in column_blocks(*values.shape):
            figures[:, columns] = _figures(values[:, columns])
        size, size_sd, sized, share, known = figures
        times = outcome.time[outcome.time > 0]
        ended, censored = outcome.time[outcome.event], outcome.time[~outcome.event]
        return cls(
            values=values,
            size=np.append(size, np.log2(np.quantile(times, _LONG_FOLLOW_UP)) if len(times) else np.nan),
            size_sd=np.append(size_sd, np.nan),
            sized=np.append(sized, len(times)).astype(np.int64),
            share=np.append(share, _mean(outcome.event[:, None].astype(np.float64))),
            known=np.append(known, len(records)).astype(np.int64),
            events_come_late=bool(len(ended) and len(censored) and np.median(ended) >= np.median(censored)),
            fewest=max(study.privacy.min_cell, _FEWEST_TO_COUNT),
        )

    @staticmethod
    def shape(study: Study) -> tuple[int, int, int]:
        return 3, 2, len(column_names(study)) + 1

    def terms(self) -> Floats:
        """(3, 2, columns + 1) the site's part of the count, the sum and the squares of the rounded sizes and shares.

        They are whole numbers of steps, so a site can take its own from the total exactly.
        """
        steps = np.rint([self.size * _STEPS_IN_A_DOUBLING, self.share * _STEPS_IN_A_SHARE])
        counted = ~np.isnan(steps) & (np.stack([self.sized, self.known]) >= self.fewest)
        steps = np.where(counted, steps, 0)
        return np.stack([counted, steps, steps**2])

    def others(self, pooled: Floats) -> tuple[Floats, Floats, Floats]:
        """(2, columns + 1) each: how many other sites have a size and a share, and their mean and their SD."""
        sites, total, squares = pooled.reshape(3, 2, -1) - self.terms()
        mean, square = np.stack([total, squares]) / np.where(sites >= 1, sites, np.nan)
        steps = np.array([[_STEPS_IN_A_DOUBLING], [_STEPS_IN_A_SHARE]])
        return sites, mean / steps, np.sqrt(np.maximum(square - mean**2, 0)) / steps


def is_seen(study: Study, records: Records) -> NDArray[np.bool_]:
    """(visits,) those by the last landmark."""
    return records.visit_time <= snap(study.prediction.starts[-1])


def first_values(study: Study, records: Records) -> Floats:
    """(patients, columns) each patient's first value by the last landmark, or NaN."""
    found, seen = np.empty((len(records), len(column_names(study))), order="F"), is_seen(study, records)
    for rows, firsts in patient_blocks(records.offsets[:-1], len(seen), found.shape[1]):
        visits = np.arange(rows.start, rows.stop)
        values = table_values(study, records, visits)
        values[~seen[rows]] = np.nan
        if len(firsts) < len(values):
            first = by_patient(
                np.minimum, np.where(np.isnan(values), len(values), visits[:, None] - rows.start), firsts
            )
            values = np.take_along_axis(np.vstack([values, np.full(values.shape[1], np.nan)]), first, axis=0)
        found[(start := records.owner[rows.start]) : start + len(firsts)] = values
    return found


def _figures(values: Floats) -> list[Floats]:
    """Each column's `size`, `size_sd`, `sized`, `share` and `known`."""
    known, ones = _known(values), _count(values == 1)
    two_codes = (ones + _count(values == 0) == known) | (ones + _count(values == 2) == known)
    size, size_sd, sized, share = np.full((4, len(known)), np.nan)
    share[two_codes], sizes = _mean(values[:, two_codes]), np.abs(values[:, ~two_codes])
    sizes[sizes == 0] = np.nan
    logs = _winsorised(np.log2(sizes))
    size[~two_codes], sized[~two_codes] = _mean(logs), _known(logs)
    size_sd[~two_codes] = np.sqrt(_mean((logs - size[~two_codes]) ** 2))
    return [size, size_sd, np.nan_to_num(sized), share, known.astype(np.float64)]


def _count(flags: NDArray[np.bool_]) -> NDArray[np.int64]:
    """A long column comes alone, and counting without an axis is many times faster."""
    return np.array([np.count_nonzero(flags)]) if flags.shape[1] == 1 else flags.sum(0)


def _known(values: Floats) -> NDArray[np.int64]:
    return len(values) - _count(np.isnan(values))


def _mean(values: Floats) -> Floats:
    known = _known(values)
    total = values.sum(0) if (known == len(values)).all() else np.nansum(values, axis=0)
    return total / np.where(known, known, np.nan)


def _winsorised(values: Floats) -> Floats:
    """Each column's tails, moved to where they begin."""
    if not len(values):
        return values
    tail = (_TAIL * (known := _known(values))).astype(np.int64)
    return values.clip(*np.take_along_axis(np.sort(values, axis=0), np.stack([tail, known - 1 - tail]), axis=0))
