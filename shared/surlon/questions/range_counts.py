"""The histograms in which a private study looks for the ranges that it was not given."""

from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.data.cohort.roles import Selection
from surlon.features.history import first_and_latest_scans
from surlon.features.patches import read_scans
from surlon.features.scaling import lacks_range
from surlon.features.table import table_views
from surlon.features.workspace import Workspace
from surlon.privacy.release import Release
from surlon.questions.allocation import Stage
from surlon.questions.bounded import BoundedQuestion, require_form
from surlon.questions.patient_inputs import histories
from surlon.study.schema import Study

BINS = 16
MAGNITUDES = 4.0 ** np.arange(-20, 31)
"""The edges between the cells of a histogram of sizes: about 1e-12 to 1e18."""
DONE, BY_MAGNITUDE, BY_VALUE = range(3)
_PIXEL_QUANTILES = 0.01, 0.99
_ANY_WEIGHT = 0.4


def points_of(low: Floats, high: Floats) -> Floats:
    """(…, 3) the values that have cells of their own, since no bin is narrow enough to show that all are the same."""
    return np.stack(np.broadcast_arrays(0.0, 1.0, np.rint(low / 2 + high / 2)), axis=-1)


class RangeCounts(BoundedQuestion):
    """(inputs · cells + 1,) a histogram for each input without a range, and last how many had a magnitude counted.

    By magnitude, the cells lie between `MAGNITUDES`, and 0 and 1 are not counted. By value, they are: below `low`,
    `BINS` equal bins, from `high` on, and the three `points_of`. A patient's norm is shared among the values of theirs
    that are counted, so indicators, missing values and finished inputs cost nothing.
    """

    reveals: ClassVar[str] = "a coarse histogram of each input for which the study gives no range"
    stage: ClassVar[Stage] = "normalisation"

    mode: Array
    low: Array
    high: Array
    """(inputs,) each."""
    first_total: Array | None = Field(None, exclude_if=lambda value: value is None)
    """The noisy total of the `first` step, in which a site can see that its own part is unlike the rest."""

    @classmethod
    def first(cls, study: Study, selection: Selection) -> Self:
        """The step with which every search begins."""
        blank = np.zeros(lacks_range(study).sum())
        return cls(selection=selection, mode=np.full(len(blank), BY_MAGNITUDE, np.int64), low=blank, high=blank + 1)

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return bool(lacks_range(study).any())

    def check(self, study: Study) -> None:
        super().check(study)
        blank = np.zeros(lacks_range(study).sum())
        require_form("ranges", (self.mode, self.low, self.high), (blank.astype(np.int64), blank, blank))
        if self.first_total is not None:
            require_form("first total", self.first_total, np.zeros(self.shape(study)))

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(self.mode) * (len(MAGNITUDES) + 1) + 1,)

    def total(self, site: Workspace, release: Release) -> Floats:
        values = site.keep(("unranged", self.selection), None, lambda: _latest_values(site, self.selection))
        bins = np.floor(np.nan_to_num((values - self.low) / (self.high - self.low) * BINS).clip(-1, BINS)) + 1
        on_point = values[..., None] == points_of(self.low, self.high)
        by_value = np.where(on_point.any(-1), BINS + 2 + on_point.argmax(-1), bins.astype(np.int64))
        cell = np.where(self.mode == BY_VALUE, by_value, np.searchsorted(MAGNITUDES, np.abs(values), side="right"))

        known = np.isfinite(values)
        sized = known & (self.mode == BY_MAGNITUDE) & ~on_point[..., :2].any(-1)
        counted = sized | (known & (self.mode == BY_VALUE))
        any_sized = _ANY_WEIGHT * sized.any(1)
        weight = np.sqrt((1 - any_sized**2) / np.maximum(counted.sum(1), 1))
        patient, column = np.nonzero(counted)
        cells = column * (len(MAGNITUDES) + 1) + cell[counted]
        return np.append(np.bincount(cells, weight[patient], self.shape(site.study)[0] - 1), any_sized.sum())


def _latest_values(site: Workspace, selection: Selection) -> Floats:
    """(patients, inputs without a range) at each patient's last landmark. NaN where unknown."""
    study, seen = site.study, histories(site, selection)
    lacking, last = lacks_range(study), seen.offsets[1:] - 1
    if not len(seen):
        return np.zeros((0, lacking.sum()))
    pixels = np.full((len(seen), study.scan_channels), np.nan)
    if study.scan_channels and lacking[-1]:
        scans = first_and_latest_scans(seen)[1][last]
        for patient in np.flatnonzero(scans >= 0):
            # Half of the patients stand for the dark end of the range, and half for the bright one.
            end = _PIXEL_QUANTILES[int(seen.keys[patient]).bit_count() % 2]
            scan = read_scans(seen, scans[patient : patient + 1])[0].flatten(1).numpy()
            pixels[patient] = np.quantile(scan, end, axis=1, method="nearest")
    return np.hstack([table_views(study, seen, last)[:, 0], pixels])[:, lacking]
