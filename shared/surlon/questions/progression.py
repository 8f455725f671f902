"""The sums that tell steady change in the scans from the noise between visits. They use no outcome.

Each patient's patch summaries get a least-squares line over time. The slopes vary by progression and by noise, and the
departures from the lines by noise alone.
"""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array
from surlon.data.cohort.roles import Selection
from surlon.features.design import view_columns
from surlon.features.patches import Patching
from surlon.features.scaling import Scaling
from surlon.features.site_inputs import seen_summaries
from surlon.features.workspace import Workspace
from surlon.questions.base import Question
from surlon.study.schema import Study

Floats = NDArray[np.float64]
DIRECTIONS = 4
_PATIENTS_IN_A_BLOCK = 128


class _AboutLines(Question):
    selection: Selection
    scaling: Scaling

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return super().applies_to(study) and study.scan_channels > 0 and study.model.linear_path and study.model.changes

    def scans(self, site: Workspace) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Among the visits that a landmark sees, the scans of patients who have several; and how many each has."""
        seen = seen_summaries(site, self.scaling)[0]
        scanned = (seen.scan_index >= 0) & site.cohort(self.selection)[seen.owner].any(axis=1)
        counts = np.bincount(seen.owner[scanned], minlength=len(seen))
        return np.flatnonzero(scanned & (counts > 1)[seen.owner]), counts[counts > 1]


class ProgressionCounts(_AboutLines):
    """(3,) patients with a line, those who can depart from it, and the departures' degrees of freedom."""

    reveals: ClassVar[str] = "how many patients have two scans or more, and three or more, and how many scans they have"

    def shape(self, study: Study) -> tuple[int, ...]:
        return (3,)

    def compute(self, site: Workspace) -> NDArray[np.int64]:
        counts = self.scans(site)[1]
        return np.array([len(counts), (counts > 2).sum(), (counts - 2).sum()])


class ProgressionSums(_AboutLines):
    """(2, 1 + vectors, summaries) the diagonal of Σ y yᵀ, then its product with each vector.

    First y is a patient's slope, scaled to hold one scan's noise, and then a scan's departure from its patient's line.
    Summaries are in the units of their standardised change.
    """

    reveals: ClassVar[str] = "how the patches' summaries vary together, along each patient's trend and about it"
    wide: ClassVar[bool] = True

    vectors: Array

    def check(self, study: Study) -> None:
        if self.vectors.ndim != 2 or len(self.vectors) > DIRECTIONS:
            raise ValueError(f"it asks for more than {DIRECTIONS} directions")

    def shape(self, study: Study) -> tuple[int, ...]:
        return 2, 1 + len(self.vectors), self.vectors.shape[1]

    def compute(self, site: Workspace) -> Floats:
        scaling, sums = self.scaling, np.zeros(self.shape(site.study))
        (seen, summaries), (visits, counts) = seen_summaries(site, scaling), self.scans(site)
        unit = Patching.of(site.study).each_summary(scaling.scan_gain[0], scaling.detail)
        unit = unit * scaling.feature_gain[view_columns(site.study, scaling, "change")]
        drift, offsets = np.zeros(1) if scaling.drift is None else scaling.drift, np.append(0, counts.cumsum())
        for start in range(0, len(counts), _PATIENTS_IN_A_BLOCK):
            own = counts[start : start + _PATIENTS_IN_A_BLOCK]
            block = visits[offsets[start] : offsets[start + len(own)]]
            time = seen.visit_time[block, None]
            for total, y in zip(sums, _lines(time, (summaries[block] - time * drift) * unit, own), strict=True):
                total += np.vstack([np.einsum("ij,ij->j", y, y), self.vectors @ y.T @ y])
        return sums


def _lines(time: Floats, values: Floats, counts: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """The scaled slope of each run of `counts` rows, and each row's departure from its line."""

    def total(rows: Floats) -> Floats:
        return np.add.reduceat(rows, counts.cumsum() - counts)

    def centred(rows: Floats) -> Floats:
        return rows - np.repeat(total(rows) / counts[:, None], counts, axis=0)

    time, values = centred(time), centred(values)
    time /= np.repeat(np.sqrt(total(time**2)), counts, axis=0)
    slopes = total(time * values)
    return slopes, values - time * np.repeat(slopes, counts, axis=0)
