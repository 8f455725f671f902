"""Masked copies of a patient, and the effect of each mask by running the whole model on them."""

from dataclasses import replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.records import Records
from surlon.explanation.case import Case
from surlon.explanation.descriptors import masked_descriptors, typical_descriptors
from surlon.explanation.regions import Regions
from surlon.explanation.typical import typical_scans, usual_course

_PIXELS_AT_ONCE = 2**23


class Fill(IntEnum):
    """What a scan shows under a mask."""

    ITSELF = 0
    TYPICAL_SCAN = 1
    USUAL_COURSE = 2


def _shown(case: Case, fill: int) -> NDArray[np.float32]:
    """(scans, channels, *size)"""
    return usual_course(case) if fill == Fill.USUAL_COURSE else typical_scans(case)


def masked_copies(case: Case, fills: NDArray[np.int64], masks: NDArray[np.bool_]) -> Records:
    """One copy of the patient for each row of `fills` (n, scans) and of `masks` (n, *size)."""
    copy, scan = np.nonzero(fills)
    scans = case.scans[np.append(np.arange(len(case.scans)), scan)]
    shown = {fill: _shown(case, fill) for fill in np.unique(fills[copy, scan])}
    for masked, row, at in zip(scans[len(case.scans) :], copy, scan, strict=True):
        np.copyto(masked, shown[fills[row, at]][at], where=masks[row])
    index = np.full((len(fills), len(case.history.visit_time)), -1)
    index[:, case.scanned] = np.arange(len(case.scans))
    index[copy, case.scanned[scan]] = np.arange(len(case.scans), len(scans))
    copies = case.copies(len(fills), scans=scans, scan_index=index.ravel())
    if case.history.descriptors is None:
        return copies
    own = case.history.descriptors[case.history.scan_index[case.scanned]]
    fill = {Fill.TYPICAL_SCAN: typical_descriptors(case, own[0]), Fill.USUAL_COURSE: own[0]}
    altered = [
        masked_descriptors(
            own[at], None if case.departures is None else case.departures[at], fill[fills[row, at]], masks[row]
        )
        for row, at in zip(copy, scan, strict=True)
    ]
    return replace(copies, descriptors=np.vstack([own, *altered]))


def scores_by_whole_model(case: Case, fills: NDArray[np.int64], regions: Regions) -> NDArray[np.float64]:
    """(maps, regions) the score with one region masked, in the scans that each row of `fills` (maps, scans) names."""
    row, region = np.indices((len(fills), len(regions))).reshape(2, -1)
    scores, step = [], max(1, _PIXELS_AT_ONCE // case.scans.size)
    for start in range(0, len(row), step):
        some = slice(start, start + step)
        masks = np.equal.outer(region[some], regions.labels)
        scores.append(case.scores(masked_copies(case, fills[row[some]], masks)))
    return np.concatenate(scores).reshape(len(fills), len(regions))
