"""Volumes as SimpleITK images, and their values on other grids. Space is millimetres right, front and up throughout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from surlon.data.scans.volumes import Volume

Matrix = NDArray[np.float64]
"""(4, 4) an affine map."""

_OVERVIEW_VOXELS = 96


def scaling(factors: ArrayLike, shift: ArrayLike = 0.0) -> Matrix:
    matrix = np.eye(4)
    matrix[:3, :3] *= np.asarray(factors)
    matrix[:3, 3] = shift
    return matrix


def lengths(matrix: Matrix) -> NDArray[np.float64]:
    return np.linalg.norm(matrix[:3, :3], axis=0)


def box_of(affine: Matrix, shape: Sequence[int]) -> Matrix:
    """A box is the map from the unit cube onto it. This one ends at the outer faces of a grid's voxels."""
    return affine @ scaling(shape, -0.5)


def grid_in(box: Matrix, shape: Sequence[int]) -> Matrix:
    return box @ scaling(1 / np.array(shape), 0.5 / np.array(shape))


def as_image(values: NDArray[np.generic], affine: Matrix) -> sitk.Image:
    image = sitk.GetImageFromArray(np.ascontiguousarray(values.T))
    image.SetSpacing(lengths(affine).tolist())
    image.SetDirection((affine[:3, :3] / lengths(affine)).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


def as_transform(matrix: Matrix) -> sitk.AffineTransform:
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())


@dataclass(frozen=True, eq=False)
class Sampler:
    volume: Volume

    @cached_property
    def image(self) -> sitk.Image:
        return as_image(self.volume.values, self.volume.affine)

    @cached_property
    def box(self) -> Matrix:
        return box_of(self.volume.affine, self.volume.values.shape)

    @cached_property
    def background(self) -> float:
        return float(self.volume.values.min())

    def covers(self, points: NDArray[Any]) -> NDArray[np.bool_]:
        """Which points are in the field of view. They are shaped (4, n), with a row of ones."""
        position = np.einsum("ij,jn->in", np.linalg.inv(self.box)[:3], points)
        return ((position > 0) & (position < 1)).all(axis=0)

    def at(self, grid: Matrix, indices: NDArray[Any]) -> NDArray[np.float32]:
        """As `on`, for a few indices shaped (3, n), without copying the volume."""
        voxels = (np.linalg.inv(self.volume.affine) @ grid)[:3]
        points = voxels[:, :3] @ indices + voxels[:, 3:]
        inside = (np.abs(points + 0.5 - self._half) <= self._half).all(axis=0)
        values = ndimage.map_coordinates(self.volume.values, points, order=1, mode="nearest")
        return np.where(inside, values, np.float32(self.background))

    @cached_property
    def _half(self) -> NDArray[np.float64]:
        return np.array(self.volume.values.shape)[:, None] / 2

    def on(self, grid: Matrix, shape: Sequence[int]) -> NDArray[np.float32]:
        """Linear interpolation at `grid @ index`. Beyond the scan is background, so an offset moves every value."""
        if 1 in shape:
            return self.at(grid, np.indices(shape).reshape(3, -1)).reshape(shape)
        # Scans are prepared side by side, so each keeps to one thread.
        resample = sitk.ResampleImageFilter()
        resample.SetNumberOfThreads(1)
        resample.SetSize(list(map(int, shape)))
        resample.SetTransform(as_transform(grid))
        resample.SetDefaultPixelValue(self.background)
        return sitk.GetArrayFromImage(resample.Execute(self.image)).T

    def averaged(self, millimetres: float) -> "Sampler":
        """The means of blocks of whole voxels, about this wide."""
        values, affine = self.volume.values, self.volume.affine
        factors = np.clip(np.round(millimetres / lengths(affine)), 1, values.shape).astype(int)
        for axis, factor in enumerate(factors):
            if factor > 1:
                along = np.moveaxis(values, axis, 0)
                end = len(along) // factor * factor
                values = np.moveaxis(sum(along[start:end:factor] for start in range(factor)), 0, axis)  # type: ignore[arg-type]
        return Sampler(Volume(values / np.float32(factors.prod()), affine @ scaling(factors, (factors - 1) / 2)))

    @cached_property
    def overview(self) -> "Sampler":
        """Fine enough to register by: for a head, about 2 mm."""
        return self.averaged(lengths(self.box).min() / _OVERVIEW_VOXELS)
