"""The column of patient ids, where its name does not show it."""

import numpy as np
import pyarrow.compute as pc

from surlon.data.tables.table import as_numpy
from surlon.workflows.drafting.profile import Profile

_ROWS, _COLUMNS = 20_000, 300
_FEWEST_PATIENTS, _HANDFUL, _MOST_ROWS_EACH = 3, 10, 100


def id_by_values(columns: list[Profile]) -> Profile | None:
    """The first column whose repeated values group rows that agree in the outcome, or that lie together and agree in
    several other columns. A handful of patients must show both, and a value of their own, such as the follow-up."""
    columns = columns[:_COLUMNS]
    encoded = [pc.dictionary_encode(each.column.table.cells[each.name][:_ROWS], "encode") for each in columns]
    if not encoded:
        return None
    codes = np.column_stack([as_numpy(each.indices) for each in encoded])
    distinct = codes.max(axis=0) + 1
    by_chance = np.array([np.sum((np.bincount(each) / len(codes)) ** 2) for each in codes.T])
    is_event = np.array([each.rank("event") is not None for each in columns]) & (distinct <= 5)
    for at, each in enumerate(columns):
        repeats = len(codes) - distinct[at]
        if distinct[at] < max(_FEWEST_PATIENTS, len(codes) / _MOST_ROWS_EACH) or repeats < _FEWEST_PATIENTS:
            continue
        is_label = each.kind == "text" or (each.kind == "number" and np.all(each.numbers % 1 == 0))
        if not is_label or not each.known.all() or each.rank("site") is not None or each.rank("time") is not None:
            continue
        order = np.argsort(codes[:, at], kind="stable")
        pairs = np.flatnonzero(np.diff(codes[order, at]) == 0)
        agree = np.mean(codes[order[pairs]] == codes[order[pairs + 1]], axis=0)
        alike = (agree >= 0.98) & (np.arange(len(columns)) != at)
        steady = alike & (by_chance**repeats < 1e-7) & (by_chance < 0.9)
        together = np.mean(np.diff(order)[pairs] == 1) > 0.95
        if min(distinct[at], repeats) >= _HANDFUL and steady.sum() >= 2:
            is_id = together or (steady & is_event).any()
        else:
            is_id = together and (alike & is_event).any() and (alike & ~is_event & (distinct > distinct[at] / 2)).any()
        if is_id and agree.min() < 0.5:
            return each
    return None
