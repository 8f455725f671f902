"""Work on a large array a block at a time: the block stays in the processor's cache, and memory stays flat."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

NUMBERS_IN_A_BLOCK = 2**17
FEWEST_ROWS = 256
"""With fewer, a wide block's matrix products are slow."""


def _rows_in_a_block(width: int) -> int:
    return max(NUMBERS_IN_A_BLOCK // max(width, 1), FEWEST_ROWS)


def slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def row_blocks(rows: int, width: int) -> Iterator[slice]:
    return slices(rows, _rows_in_a_block(width))


def column_blocks(rows: int, width: int) -> Iterator[slice]:
    return slices(width, max(NUMBERS_IN_A_BLOCK // max(rows, 1), 1))


def first_rows(patient: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each patient's rows start. `patient` is each row's, in ascending order."""
    return np.flatnonzero(np.diff(patient, prepend=-1))


def patient_blocks(firsts: NDArray[np.int64], rows: int, width: int) -> Iterator[tuple[slice, NDArray[np.int64]]]:
    """Blocks that are cut between patients, each with its own `first_rows`."""
    starts, at, step = np.append(firsts, rows), 0, _rows_in_a_block(width)
    while at < len(firsts):
        stop = int(np.searchsorted(firsts, starts[at] + step))
        yield slice(starts[at], starts[stop]), firsts[at:stop] - starts[at]
        at = stop


def by_patient(combine: np.ufunc, values: NDArray[Any], firsts: NDArray[np.int64]) -> NDArray[Any]:
    """(patients, …) `values`, shaped (rows, …), combined over each patient's rows."""
    return values if len(firsts) == len(values) else combine.reduceat(values, firsts)


def count_patients(flags: NDArray[np.bool_], firsts: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each column of `flags`, the patients who have it in any row."""
    return by_patient(np.logical_or, flags, firsts).sum(0)


def column_major(values: NDArray[Any]) -> NDArray[Any]:
    """A copy in which each column is contiguous. NumPy's own would read the whole of a tall array for each column."""
    copy = np.empty(values.shape, values.dtype, order="F")
    for rows in row_blocks(*values.shape):
        copy[rows] = values[rows]
    return copy
