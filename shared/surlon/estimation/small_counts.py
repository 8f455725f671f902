"""Which counts a published table hides: the small ones, and enough others that subtraction gives none back."""

import numpy as np

from surlon.core.arrays import Flags, Floats


def is_few(counts: Floats, min_cell: int) -> Flags:
    return (counts > 0) & (counts < min_cell)


def hidden_cells(counts: Floats, min_cell: int, already: Flags | bool = False) -> Flags:
    """(cells,) for `counts` shaped (sets, cells), where each set's total is known. Those `already` hidden stay so.

    Every set hides the same cells, or their total would give one set's from another's. In each set, the hidden cells
    together hold no patient, or at least `min_cell`, or all.
    """
    hidden: Flags = np.logical_or(is_few(counts, min_cell).any(axis=0), already)
    while hidden.any() and not hidden.all():
        short = is_few(counts[:, hidden].sum(axis=1), min_cell)
        # Alone, a hidden cell is what the others leave, and an empty one beside it changes nothing.
        short |= is_few(counts, min_cell).any(axis=1) & (np.count_nonzero(counts[:, hidden], axis=1) < 2)
        if not short.any():
            break
        own = counts[short.argmax()]
        hidden[min(np.flatnonzero(~hidden), key=lambda cell: (not own[cell], own[cell]))] = True
    return hidden
