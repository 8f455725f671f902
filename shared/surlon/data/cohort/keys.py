"""The hash behind each patient's place in the test set, the folds and the batches."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.blocks import row_blocks
from surlon.data.cohort.ids import id_keys
from surlon.data.cohort.records import Records
from surlon.data.cohort.scan_files import VisitScans


def patient_keys(records: Records, has_ids: bool, scans: VisitScans | None) -> NDArray[np.uint64]:
    """Of the id or, without ids, of the first visit and the outcome."""
    if has_ids:
        return id_keys(map(str.encode, records.patients.tolist()))
    outcome = [] if records.time is None else [part for part in vars(records.outcome).values() if part is not None]
    keys = np.empty(len(records), np.uint64)
    for patients in row_blocks(len(records), records.numeric.shape[1]):
        first = records.offsets[:-1][patients]
        visit = records.visit_time[first], records.numeric[first], records.categorical[first]
        parsed = np.column_stack([*visit, *(part[patients] for part in outcome)])
        # One bit pattern for NaN and one for zero, however they were written.
        parsed = np.where(np.isnan(parsed), np.inf, parsed + 0.0).astype("<f8")
        names = [scans.names[at] for at in first] if scans else [""] * len(parsed)
        keys[patients] = id_keys(row.tobytes() + name.encode() for row, name in zip(parsed, names, strict=True))
    return keys
