"""A repeating form without a visit's date takes its event's. Its own date field may show that it came later."""

from collections.abc import Sequence

import numpy as np

from surlon.core.spelling import column_key, quoted
from surlon.data.cohort import redcap
from surlon.data.cohort.merging import comparable
from surlon.data.cohort.timeline import Clock
from surlon.data.cohort.undated import ExportRows
from surlon.data.cohort.visits import Visits, with_more_columns
from surlon.data.tables.reading import TableSource
from surlon.survival.grid import snap


def refuse_later_forms(
    visits: Visits, clock: Clock, source: "TableSource | None", names: Sequence[str], starts: Sequence[float]
) -> None:
    """Refuses a form whose values would reach one of `starts` although every date on it comes after that."""
    rows, name = ExportRows(visits), visits.data.visit_time
    if not (name and clock.dated and rows.is_export):
        return
    assert visits.time is not None
    borrowed = rows.repeats & ~visits.column(name).filled
    borrowed &= np.any([comparable(visits, each) > -np.inf for each in names], axis=0)
    if visits.aside is not None:
        borrowed &= ~visits.aside[visits.rows]
    if not borrowed.any():
        return
    outcomes = {column_key(visits.local.title(each)) for each in visits.data.outcome_columns}
    titles = [
        each for each in visits.unused_titles() if not (redcap.is_bookkeeping(each) or column_key(each) in outcomes)
    ]
    wider = with_more_columns(visits, source, titles)
    dated = [column for column in map(wider.column, titles) if column.holds_dates and column.table is wider.table]
    dated = [column for column in dated if not column.filled[~rows.repeats].any()]
    if not dated:
        return
    times = np.array([clock.elapsed(wider, column, column.dates(clock.date_order)) for column in dated])
    earliest = np.nan_to_num(times, nan=np.inf).argmin(axis=0)
    own = np.take_along_axis(times, earliest[None], axis=0)[0]
    crossed = np.searchsorted(snap(starts), own) > np.searchsorted(snap(starts), visits.time)
    visits.column(name).refuse(
        borrowed & crossed & ~np.isnan(own),
        lambda at: (
            f"so the row would count from its event's date. But '{dated[earliest[at]].name}' is "
            f"{quoted(dated[earliest[at]].cell(at))}, after a landmark that would then see its values. Copy that date "
            "into the blank cell, or take in late forms with [prediction] visit_window."
        ),
    )
