"""The visits' input columns as arrays."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from surlon.core.blocks import slices
from surlon.core.threads import side_by_side
from surlon.data.cohort.plausibility import refuse_impossible_ages
from surlon.data.cohort.visits import Visits
from surlon.data.tables.findings import Findings

_COLUMNS_TOGETHER = 8


def numbers_of(visits: Visits, name: str) -> NDArray[np.float64]:
    """(visits,) in the study's unit."""
    values = visits.column(name).numbers(visits.data.decimal, limits=visits.data.detection_limits)
    return values if (factor := visits.local.factor(name)) == 1 else values * factor


def read_inputs(visits: Visits) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """`Records.numeric` and `Records.categorical`."""
    data = visits.data
    numeric = np.empty((len(visits.rows), len(data.numeric)))
    groups = list(slices(len(data.numeric), _COLUMNS_TOGETHER))
    for found in side_by_side(partial(_read_numbers, visits, numeric), groups, len(numeric)):
        visits.findings.add(found)
    categorical = np.empty((len(visits.rows), len(data.categorical)), np.int32)
    for position, (name, levels) in enumerate(data.categorical.items()):
        categorical[:, position] = visits.column(name).categories(levels)
    return numeric, categorical


def _read_numbers(visits: Visits, numeric: NDArray[np.float64], together: slice) -> Findings:
    """Into `numeric`. Written one by one, each column would pass over the whole of it."""
    visits, names = replace(visits, findings=Findings()), visits.data.numeric[together]
    columns = np.empty((len(names), len(numeric)))
    for name, values in zip(names, columns, strict=True):
        values[:] = numbers_of(visits, name)
        if visits.doubts(column := visits.column(name)):
            refuse_impossible_ages(column, values)
    numeric[:, together] = columns.T
    return visits.findings
