"""From a placed scan to morphometry's channels. Nothing outside the brain is in them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.data.scans.errors import ScanError
from surlon.data.scans.morphometry.atlas import EVERY_OTHER, GRID, Image, atlas, in_view, sampled, smoothed
from surlon.data.scans.morphometry.change import log_jacobian
from surlon.data.scans.morphometry.tissue import Tissues, classify
from surlon.data.scans.prepared import Quality
from surlon.data.scans.sampling import Matrix, Sampler
from surlon.data.scans.shaping import resize
from surlon.study.scans import NORMALISED_RANGE

_LEAST_COVERAGE = 0.2
_LARGEST_CHANGE = 1.0
_DEPTH_MM = 3
_AIR_PERCENTILE, _BRIGHTEST = 5, 5
"""Single voxels, as resampling leaves them, can lie anywhere."""


@dataclass(frozen=True, eq=False)
class Brain:
    """A scan on the atlas's grid."""

    values: Image
    """The brain's median is 1, and air 0."""
    seen: NDArray[np.bool_]
    voxel_ml: float

    @classmethod
    def of(cls, path: str, scan: Sampler, box: Matrix) -> Self:
        air = np.percentile(scan.volume.values[EVERY_OTHER], _AIR_PERCENTILE).astype(np.float32)
        values, seen = (sampled(scan, box) - air).clip(0), in_view(scan, box)
        brain = values[seen & atlas().inside]
        if len(brain) < _LEAST_COVERAGE * atlas().inside.sum() or (median := np.median(brain)) <= 0:
            raise ScanError(
                path,
                "shows no brain, or only a small part of one",
                f": its coverage is {seen[atlas().inside].mean():.0%}. If it is a few slices of a head, export the "
                "whole series. If it is no head, replace it or leave the cell blank. "
                'For a study of another organ, set [scans] method = "intensity" and template = "none".',
            )
        return cls((values / median).clip(max=_BRIGHTEST), seen, float(abs(np.linalg.det(box)) / np.prod(GRID) / 1000))

    @cached_property
    def tissues(self) -> Tissues:
        return classify(self.values, self.seen)

    @cached_property
    def densities(self) -> Image:
        """What the field of view cuts off is not missing tissue, so the template's stands in."""
        return np.where(self.seen, self.tissues.densities, atlas().priors * atlas().brain)

    @property
    def likeness(self) -> float:
        return _likeness(self.densities[1], self.seen)


def measure(brain: Brain, first: Brain | None, shape: tuple[int, ...]) -> tuple[Image, Quality]:
    """(3, *shape) grey matter, fluid, and the log Jacobian against `first`, which is 0 for a first scan."""
    inside, densities, change = atlas().brain, brain.densities, np.zeros(GRID, np.float32)
    if first is not None:
        # Nothing changes where either scan is cut off.
        both = first.seen & brain.seen
        densities = np.where(both, densities, first.densities)
        change = log_jacobian(first.values, brain.values, both).clip(-_LARGEST_CHANGE, _LARGEST_CHANGE) * inside
    fluid, grey, white = densities
    quality = Quality(
        likeness=_likeness(grey, brain.seen),
        brain_ml=float((grey + white).sum() * brain.voxel_ml),
        grey_share=float(grey.sum() / inside.sum()),
        fluid_share=float(fluid.sum() / inside.sum()),
        noise=brain.tissues.noise,
        change=float(np.sqrt(np.mean(change[atlas().inside] ** 2))) if first else np.nan,
    )
    return np.stack([resize(channel, shape) for channel in (grey, fluid, change)]), quality


def _likeness(grey: Image, seen: NDArray[np.bool_]) -> float:
    deep = seen & (smoothed(atlas().brain, _DEPTH_MM) > 0.9)
    own, usual = smoothed(grey, _DEPTH_MM)[deep], atlas().priors[1][deep]
    return float(np.corrcoef(own, usual)[0, 1]) if np.ptp(own) else 0.0


def relative_intensity(brain: Brain, shape: tuple[int, ...]) -> Image:
    """(1, *shape) of a further contrast: 0.5 at the brain's median. Its shading stays, as it may be the signal."""
    return resize(np.where(brain.seen, brain.values / 2, 0.5).clip(*NORMALISED_RANGE) * atlas().brain, shape)[None]


def template_channels(channels: int, shape: tuple[int, ...]) -> Image:
    """(channels, *shape) about what the template itself would give."""
    fluid, grey, _ = atlas().priors * atlas().brain
    further = [atlas().brain * np.float32(0.5)] * (channels - 3)
    return np.stack([resize(each, shape) for each in (grey, fluid, np.zeros_like(grey), *further)])
