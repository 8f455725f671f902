"""What a mask does to a scan's descriptors, which were taken from its file and not from the prepared pixels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Singles
from surlon.data.scans.descriptors import local_descriptors
from surlon.data.scans.preparing import VisitFiles
from surlon.explanation.case import Case
from surlon.features.groups.descriptors import Descriptors
from surlon.study.schema import Study

_MOST_CELLS = 16


def departures_of(visits: Sequence[VisitFiles], study: Study) -> Singles | None:
    """(scans, cells, cells, descriptors) how each cell of a picture differs from its mean cell. NaN without a place."""
    if study.scans.prepared_as != "pictures" or not visits:
        return None
    cells = min(study.model.patches, _MOST_CELLS)
    local = np.array(
        [np.hstack([local_descriptors(path, study.scans, cells) for path in each.paths]) for each in visits]
    )
    return (local - local.mean(axis=1, keepdims=True)).reshape(len(visits), cells, cells, -1)


def typical_descriptors(case: Case, own: Singles) -> Singles:
    """The training patients' mean, where the model knows it."""
    if (span := case.design.spans.get(Descriptors.name)) is None:
        return own
    mean, gain = (
        each[span][: len(own)] for each in (case.design.scaling.feature_mean, case.design.scaling.feature_gain)
    )
    return np.where(gain > 0, mean, own).astype(np.float32)


def masked_descriptors(own: Singles, departures: Singles | None, shown: Singles, mask: NDArray[np.bool_]) -> Singles:
    """A descriptor is taken for the mean of its cells. One without a place changes only if the whole scan does."""
    if mask.all() or departures is None:
        return shown if mask.all() else own
    rows, columns = (at * len(departures) // length for at, length in zip(np.nonzero(mask), mask.shape, strict=True))
    cells, pixels = np.unique([rows, columns], axis=1, return_counts=True)
    return own + np.nan_to_num(pixels / mask.size @ (shown - own - departures[tuple(cells)])).astype(np.float32)
