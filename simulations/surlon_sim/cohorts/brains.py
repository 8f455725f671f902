"""Synthetic brains: the MNI152 template in each patient's own shape, as each hospital's scanner sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from surlon.data.scans.sampling import grid_in, lengths, scaling
from surlon.data.scans.template import MNI152_BOX, read_mni152
from surlon.data.scans.volumes import as_picture

SLICE_SIZE, VOLUME_SIZE = (64, 64), (40, 48, 40)
_SLICE_MM = -22
"""The coronal slice that cuts both hippocampi and the lateral ventricles."""
_SHAPE_MM, _SHAPE_KNOTS = 2.0, 6
_MISPLACED_MM, _MISPLACED_RADIANS = 0.25, 0.003
_VISIT_GAIN, _VISIT_BIAS = 0.02, 0.02


class Scanner(NamedTuple):
    """White matter is about 1 before the gain."""

    gain: float
    offset: float
    contrast: float
    """An exponent."""
    tilt: float
    """The gain's change from the middle of the head to its top."""
    blur: float
    """In voxels."""
    noise: float


SCANNERS = {
    "A": Scanner(1.0, 0.0, 1.0, 0.0, 0.0, 0.02),
    "B": Scanner(1.15, 0.03, 0.85, 0.1, 0.4, 0.03),
    "C": Scanner(0.9, -0.02, 1.2, -0.1, 0.6, 0.025),
    "D": Scanner(1.05, 0.05, 1.1, 0.15, 0.5, 0.04),
}
"""By hospital."""


class Structure(NamedTuple):
    """A pair of ellipsoids, mirrored left and right, in millimetres of MNI space."""

    centre: tuple[float, float, float]
    radii: tuple[float, float, float]

    def around(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For `points` (…, 3): a weight that is 1 at a centre and exp(−½) at the surface, and the weighted offset."""
        offsets = [points - torch.tensor(self.centre) * torch.tensor([side, 1, 1]) for side in (1, -1)]
        right, left = (torch.exp(offset.square() @ (-0.5 / torch.tensor(self.radii) ** 2)) for offset in offsets)
        return right.maximum(left), offsets[0] * right[..., None] + offsets[1] * left[..., None]


@dataclass(frozen=True)
class Anatomy:
    """Scans of one coronal slice if `size` has two numbers, and of the whole brain if it has three."""

    size: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """Along right, front and up."""
        return self.size if len(self.size) == 3 else (self.size[1], 1, self.size[0])

    @cached_property
    def affine(self) -> NDArray[np.float64]:
        box = MNI152_BOX.copy()
        if len(self.size) == 2:
            thickness = box[0, 0] / self.size[1]
            box[1, 1], box[1, 3] = thickness, _SLICE_MM - thickness / 2
        return grid_in(box, self.shape)

    @cached_property
    def points(self) -> Tensor:
        """(*shape, 3) each voxel's place."""
        return _moved(torch.from_numpy(np.moveaxis(np.indices(self.shape), 0, -1)).float(), self.affine)

    def as_read(self, values: NDArray) -> NDArray:
        """An array of `shape`, as surlon reads it from a file."""
        return values if len(self.size) == 3 else as_picture(values[:, 0])

    def region(self, structures: Sequence[Structure], reach: float) -> NDArray[np.bool_]:
        """(*size) the voxels within `reach` radii of a structure's centre."""
        weights = torch.stack([structure.around(self.points)[0] for structure in structures]).amax(0)
        return self.as_read((weights > np.exp(-(reach**2) / 2)).numpy())

    def placed(self, visits: int, random: np.random.Generator) -> Tensor:
        """(visits, *shape, 3) where each voxel of a new patient's scans lies in the template.

        The patient has one smooth deformation, and each visit is left a little off by registration.
        """
        shape = self._smooth(random.normal(0, _SHAPE_MM, (3, *[_SHAPE_KNOTS] * 3))).movedim(0, -1)
        shifts, turns = (random.normal(0, spread, (visits, 3)) for spread in (_MISPLACED_MM, _MISPLACED_RADIANS))
        motions = [scaling(1, shift) for shift in shifts]
        for motion, turn in zip(motions, turns, strict=True):
            motion[:3, :3] += np.cross(np.eye(3), turn)
        return torch.stack([_moved(self.points, motion) + shape for motion in motions])

    def tissue(self, points: Tensor) -> Tensor:
        """The template at `points` (visits, *shape, 3)."""
        template, to_unit_cube = _template(float(lengths(self.affine).max()))
        grid = _moved(points, to_unit_cube).flip(-1).flatten(0, 1)[None]
        return functional.grid_sample(template, grid, align_corners=True).view(points.shape[:-1])

    def scanned(self, tissue: Tensor, scanner: Scanner, random: np.random.Generator) -> NDArray[np.float32]:
        """(visits, *size) from `tissue` (visits, *shape). Gain and bias also vary from one visit to the next."""
        visits = len(tissue)
        gain = random.normal(1, _VISIT_GAIN, (visits, 1, 1, 1)) + random.normal(0, _VISIT_BIAS, (visits, 3, 3, 3))
        field = self._smooth(gain) * scanner.gain * (1 + scanner.tilt * self.points[..., 2] / 80)
        scans = (tissue.clamp_min(0) ** scanner.contrast * field + scanner.offset).numpy()
        scans = ndimage.gaussian_filter(scans, (0, *[scanner.blur] * 3))
        scans += scanner.noise * random.standard_normal(scans.shape, np.float32)
        return np.stack([self.as_read(scan) for scan in scans])

    def _smooth(self, knots: NDArray[np.float64]) -> Tensor:
        return functional.interpolate(torch.from_numpy(knots).float()[None], self.shape, mode="trilinear")[0]


def _moved(points: Tensor, matrix: NDArray[np.float64]) -> Tensor:
    affine = torch.from_numpy(matrix).float()
    return points @ affine[:3, :3].T + affine[:3, 3]


@cache
def _template(voxel_mm: float) -> tuple[Tensor, NDArray[np.float64]]:
    """The template as voxels of this width average it, and the map from millimetres onto [−1, 1]³ within it."""
    volume = read_mni152()
    values = volume.values / np.percentile(volume.values[volume.values > 0], 90)
    values = ndimage.gaussian_filter(values.astype(np.float32), voxel_mm / 12**0.5 / lengths(volume.affine))
    to_unit_cube = scaling(2 / (np.array(values.shape) - 1), -1) @ np.linalg.inv(volume.affine)
    return torch.from_numpy(values)[None, None], to_unit_cube
