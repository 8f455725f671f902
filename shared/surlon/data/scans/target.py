"""What scans are registered to, and the measure of how well they fit it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from surlon.data.scans.sampling import Matrix, Sampler, as_image, grid_in, lengths, scaling
from surlon.data.scans.volumes import Volume

_BINS = 16
_POINTS_ACROSS = 30
_STRETCH_RANGE = (0.6, 1.6)
"""No head is stretched by less or more than this along any direction."""


@dataclass(frozen=True, eq=False)
class Target:
    """What scans are registered to: a template, or a patient's first scan."""

    sampler: Sampler
    region: Sampler
    """1 where it is compared with scans, and 0 elsewhere."""
    box: Matrix

    @cached_property
    def centre(self) -> NDArray[np.float64]:
        return centre_of_mass(self.region)

    @cached_property
    def unit(self) -> float:
        """Every step and tolerance scales with the target. For a head this is about a millimetre."""
        return float(lengths(self.box).mean() / 170)

    @cached_property
    def _points(self) -> tuple[Matrix, NDArray[np.float64], NDArray[np.float32]]:
        shape = (_POINTS_ACROSS,) * 3
        grid = grid_in(self.box, shape)
        inside = np.array(np.nonzero(self.region.on(grid, shape) > 0.5), float)
        return grid, inside, self.sampler.at(grid, inside)

    def _pairs(self, scan: Sampler, placement: Matrix) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        grid, inside, own = self._points
        return own, scan.at(placement @ grid, inside)

    def fit(self, scan: Sampler, placement: Matrix) -> float:
        """Linfoot's correlation √(1 − exp(−2·mutual information)): 0 for unrelated images, near 1 for copies."""
        own, theirs = self._pairs(scan, placement)
        if not len(own):
            return 0.0
        joint = np.bincount(_bins(own) * _BINS + _bins(theirs), minlength=_BINS**2).reshape(_BINS, _BINS) / len(own)
        seen = joint > 0
        information = np.sum(joint[seen] * np.log(joint[seen] / np.outer(joint.sum(1), joint.sum(0))[seen]))
        return float(np.sqrt(max(-np.expm1(-2 * information), 0)))

    def holds(self, scan: Sampler, tolerance: float) -> bool:
        """Whether the scan, as it lies, matches better than after any shift, turn or stretch of twice `tolerance`."""

        def correlation(placement: Matrix) -> float:
            own, theirs = self._pairs(scan, placement)
            return abs(np.corrcoef(own, theirs)[0, 1]) if len(own) and np.ptp(own) and np.ptp(theirs) else 0.0

        here = correlation(np.eye(4))
        # A degree, or a stretch by 1/57, moves the cortex by about a millimetre.
        return all(
            correlation(placement) < here
            for axis, step in product(range(3), (-2 * tolerance, 2 * tolerance))
            for placement in (
                scaling(1, np.eye(3)[axis] * step * self.unit),
                self.about_centre(rotation(axis, step)),
                self.about_centre(np.diag(1 + np.eye(3)[axis] * np.radians(step))),
            )
        )

    def about_centre(self, linear: NDArray[np.float64], to: NDArray[np.float64] | None = None) -> Matrix:
        placement = np.eye(4)
        placement[:3] = np.column_stack([linear, (self.centre if to is None else to) - linear @ self.centre])
        return placement


def _bins(values: NDArray[np.float32]) -> NDArray[np.int64]:
    low, high = np.percentile(values, (0.5, 99.5))
    return np.clip((values - low) / ((high - low) or 1) * _BINS, 0, _BINS - 1).astype(np.int64)


def rotation(axis: int, degrees: float) -> NDArray[np.float64]:
    return np.reshape(sitk.VersorTransform(np.eye(3)[axis].tolist(), np.radians(degrees)).GetMatrix(), (3, 3))


def plausible(linear: NDArray[np.float64]) -> bool:
    stretches = np.linalg.svd(linear, compute_uv=False)
    return bool(_STRETCH_RANGE[0] < stretches.min() and stretches.max() < _STRETCH_RANGE[1])


def foreground(sampler: Sampler, margin: float = 0.0) -> Sampler:
    """What stands out from the background, and `margin` millimetres around it."""
    values, affine = sampler.volume.values, sampler.volume.affine
    mask = as_image((values > (values.mean() + values.min()) / 2).astype(np.uint8), affine)
    if margin:
        mask = sitk.BinaryDilate(mask, np.maximum(np.round(margin / lengths(affine)), 1).astype(int).tolist())
    return Sampler(Volume(sitk.GetArrayFromImage(mask).T.astype(np.float32), affine))


def centre_of_mass(region: Sampler) -> NDArray[np.float64]:
    inside = np.argwhere(region.volume.values > 0.5)
    return (region.volume.affine @ [*inside.mean(axis=0), 1] if len(inside) else region.box @ [0.5, 0.5, 0.5, 1])[:3]


def smoothed(sampler: Sampler, millimetres: float) -> Sampler:
    """From 0 to 1, so that neither the scanner's gain nor a few bright voxels change the histogram's bins."""
    volume = sampler.averaged(0.7 * millimetres).volume
    low, high = volume.values.min(), np.percentile(volume.values[::2, ::2, ::2], 99.8)
    values = np.minimum((volume.values - low) / ((high - low) or 1), 1).astype(np.float32)
    sigma = millimetres / 2 / lengths(volume.affine)
    return Sampler(Volume(ndimage.gaussian_filter(values, sigma, truncate=2.5), volume.affine))
