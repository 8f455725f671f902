"""Masked copies of a patient, and the effect of each mask by running the whole model on them."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from surlon.cohort.records import Records
from surlon.explanation.case import Case
from surlon.explanation.regions import Regions

_PIXELS_AT_ONCE = 2**23


class Fill(IntEnum):
    """What a scan shows under a mask."""

    ITSELF = 0
    MEAN_SCAN = 1
    FIRST_SCAN = 2


def masked_copies(case: Case, fills: NDArray[np.int64], masks: NDArray[np.bool_]) -> Records:
    """One copy of the patient for each row of `fills` (n, scans) and of `masks` (n, *size)."""
    copy, scan = np.nonzero(fills)
    sources = np.stack([case.model.predictor.scaling.scan_mean, case.scans[0]], dtype=np.float32)
    scans = case.scans[np.append(np.arange(len(case.scans)), scan)]
    np.copyto(scans[len(case.scans) :], sources[fills[copy, scan] - Fill.MEAN_SCAN], where=masks[copy, None])
    index = np.full((len(fills), len(case.history.visit_time)), -1)
    index[:, case.scanned] = np.arange(len(case.scans))
    index[copy, case.scanned[scan]] = np.arange(len(case.scans), len(scans))
    return case.copies(len(fills), scans=scans, scan_index=index.ravel())


def scores_by_whole_model(case: Case, fills: NDArray[np.int64], regions: Regions) -> NDArray[np.float64]:
    """(maps, regions) the score with one region masked, in the scans that each row of `fills` (maps, scans) names."""
    row, region = np.indices((len(fills), len(regions))).reshape(2, -1)
    scores, step = [], max(1, _PIXELS_AT_ONCE // case.scans.size)
    for start in range(0, len(row), step):
        some = slice(start, start + step)
        masks = np.equal.outer(region[some], regions.labels)
        scores.append(case.scores(masked_copies(case, fills[row[some]], masks)))
    return np.concatenate(scores).reshape(len(fills), len(regions))
