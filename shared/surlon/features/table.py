"""A study's table columns as numbers."""

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.records import Records
from surlon.features.history import view_count, views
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

    Example:
        >>> surlon.table_width(study)
        2
    """
    return len(column_names(study)) * view_count(study)


def measured(records: Records) -> NDArray[np.bool_]:
    """(visits, inputs) whether the visit itself has the value."""
    return np.hstack([~np.isnan(records.numeric), records.categorical >= 0])


def table_values(study: Study, records: Records) -> NDArray[np.float64]:
    """(visits, columns), NaN where missing."""
    blocks = [records.numeric]
    for codes, levels in zip(records.categorical.T, study.data.categorical.values(), strict=True):
        blocks.append(np.where(codes[:, None] < 0, np.nan, codes[:, None] == np.arange(1, len(levels))))
    return np.concatenate(blocks, axis=1)


def table_views(study: Study, records: Records, visits: NDArray[np.int64]) -> NDArray[np.float64]:
    """(len(visits), views, columns), with the last observed value carried forward."""
    values = table_values(study, records)
    return views(study, records, values, ~np.isnan(values), visits)
