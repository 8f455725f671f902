"""A study's table columns as numbers."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from surlon.core.blocks import patient_blocks
from surlon.data.cohort.records import Records
from surlon.features.history import latest_values, view_count, views
from surlon.study.schema import Study


def column_names(study: Study) -> list[str]:
    """The numeric columns, then one indicator for each level of a category but its first."""
    levels = [f"{name} = {level}" for name, all_levels in study.data.categorical.items() for level in all_levels[1:]]
    return [*study.data.numeric, *levels]


def column_terms(study: Study) -> list[tuple[str, str]]:
    """Each column's term, as equation.csv and coefficients.csv spell it, and its input."""
    levels = [(f"{name}={level}", name) for name, own in study.data.categorical.items() for level in own[1:]]
    return [*((name, name) for name in study.data.numeric), *levels]


def input_of_columns(study: Study) -> NDArray[np.int64]:
    """(columns,) each one's place among the study's inputs."""
    columns = [1] * len(study.data.numeric) + [len(levels) - 1 for levels in study.data.categorical.values()]
    return np.repeat(np.arange(len(columns)), columns)


def table_width(study: Study) -> int:
    """The length of a visit's row in `Batch.table`, from which a network sizes its first layer.

    Args:
        study: The study that the network is built for.

    Returns:
        One for each numeric column and each category level but the first; three times that with `[model] changes`.

    Examples:
        >>> surlon.table_width(study)
        2
    """
    return len(column_names(study)) * view_count(study)


def measured(records: Records) -> NDArray[np.bool_]:
    """(visits, inputs) whether the visit itself has the value."""
    return np.hstack([~np.isnan(records.numeric), records.categorical >= 0])


def table_values(study: Study, records: Records, visits: NDArray[np.int64] | None = None) -> NDArray[np.float64]:
    """(visits, columns) a copy of what these visits measured, or all do. NaN where missing."""
    visits = np.arange(len(records.numeric)) if visits is None else visits
    numeric, categorical = records.numeric.take(visits, axis=0), records.categorical.take(visits, axis=0)
    if not study.data.categorical:
        return numeric
    levels = [level for own in study.data.categorical.values() for level in range(1, len(own))]
    codes = categorical.repeat([len(own) - 1 for own in study.data.categorical.values()], axis=1)
    return np.hstack([numeric, np.where(codes < 0, np.nan, codes == np.array(levels, np.int32))])


def table_levels(study: Study, records: Records, visits: NDArray[np.int64]) -> NDArray[np.float64]:
    """(len(visits), columns), with the last observed value carried forward."""
    values = table_values(study, records, visits)
    if records.has_repeat_visits and len(gaps := np.flatnonzero(np.isnan(values).any(axis=1))):
        own, places = records.around(visits[gaps])
        values[gaps] = latest_values(own, table_values(study, own), places)
    return values


def table_views(study: Study, records: Records, visits: NDArray[np.int64]) -> NDArray[np.float64]:
    """(len(visits), views, columns) `table_levels` and, with `[model] changes`, their changes and slopes."""
    own, places = records.around(visits)
    values = table_values(study, own)
    return views(study, own, values, ~np.isnan(values), places)


def table_blocks(
    study: Study, records: Records, visits: NDArray[np.int64], firsts: NDArray[np.int64], *, changes: bool = False
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.int64]]]:
    """`table_views` in `patient_blocks`. They have the levels alone, unless `changes` are wanted and can be any."""
    count = view_count(study) if changes and records.has_repeat_visits else 1
    for rows, own in patient_blocks(firsts, len(visits), count * len(column_names(study))):
        if count > 1:
            yield table_views(study, records, visits[rows]), own
        else:
            yield table_levels(study, records, visits[rows])[:, None], own
