"""Occlusion sensitivity: how far the risk score falls when one region of the scans is masked."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from surlon.explanation.case import Case
from surlon.explanation.masks import Fill, scores_by_whole_model
from surlon.explanation.regions import Regions
from surlon.explanation.reuse import can_reuse, scores_by_reuse
from surlon.features.patches import Patching

ALL_VISITS, CHANGE = "all_visits", "change"


@dataclass(frozen=True, eq=False)
class Masking:
    """Which scans one map masks, and with what."""

    name: str
    title: str
    fills: NDArray[np.int64]
    """(scans,) what each scan shows under the mask."""
    scan: int
    """The scan that the map is laid over."""


@dataclass(frozen=True, eq=False)
class Occlusion:
    regions: Regions
    maskings: tuple[Masking, ...]
    by_region: NDArray[np.float64]
    """(maskings, regions) the score less the masked score: above 0 where the region raises the patient's risk."""

    @property
    def effect(self) -> dict[str, NDArray[np.float64]]:
        """Each masking's effects on the prepared scan's grid, by name."""
        return {each.name: row[self.regions.labels] for each, row in zip(self.maskings, self.by_region, strict=True)}

    @property
    def sensitivity(self) -> dict[str, NDArray[np.float64]]:
        """The size of each map's effects, smoothed by a Gaussian whose σ is an eighth of a region's side.

        A region's edges come from the model's grid, and say nothing of where the anatomy ends.
        """
        sigma = [(side.stop - side.start) / 8 for side in self.regions.boxes[0]]
        return {name: ndimage.gaussian_filter(np.abs(effect), sigma) for name, effect in self.effect.items()}

    @property
    def table(self) -> pd.DataFrame:
        """One row a region: where it starts and stops on each axis of the prepared scan, and its effect in each map."""
        axes = ("row", "column") if self.regions.labels.ndim == 2 else ("x", "y", "z")
        bounds = {
            f"{name}_{end}": [getattr(box[axis], end) for box in self.regions.boxes]
            for axis, name in enumerate(axes)
            for end in ("start", "stop")
        }
        effects = {each.name: row.round(10) for each, row in zip(self.maskings, self.by_region, strict=True)}
        return pd.DataFrame(bounds | effects)


def maskings(case: Case) -> tuple[Masking, ...]:
    """Every scan masked together; then, given several scans, their change made the usual one and each masked alone."""
    scan, last = np.arange(len(case.scanned)), len(case.scanned) - 1
    when = [case.when(time) for time in case.history.visit_time[case.scanned]]
    together = Masking(ALL_VISITS, "all visits", np.full(len(scan), Fill.TYPICAL_SCAN), last)
    if not last:
        return (together,)
    change = Masking(CHANGE, f"change since {when[0]}", (scan > 0) * Fill.USUAL_COURSE, last)
    alone = [
        Masking(f"visit_{visit + 1}", when[one], (scan == one) * Fill.TYPICAL_SCAN, one)
        for one, visit in enumerate(case.scanned)
    ]
    return together, change, *alone


def occlude(case: Case, detail: int = 1) -> Occlusion:
    """`case` needs a scan. `detail` is the number of regions along each side of a patch."""
    every, regions = maskings(case), Regions.of(Patching.of(case.study), detail)
    scores = scores_by_reuse if can_reuse(case) else scores_by_whole_model
    masked = scores(case, np.stack([masking.fills for masking in every]), regions)
    return Occlusion(regions, every, case.score - masked)
