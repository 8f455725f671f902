"""The brain and its tissues in the MNI152 template, on the 2 mm grid that morphometry works on."""

import threading
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from surlon.data.scans.sampling import Matrix, Sampler, grid_in, lengths
from surlon.data.scans.shaping import resize
from surlon.data.scans.template import MNI152_BOX, read_mni152
from surlon.data.scans.volumes import Volume

Image = NDArray[np.float32]
GRID = (80, 96, 80)
VOXEL_MM = 2
EVERY_OTHER = np.s_[::2, ::2, ::2]
"""An eighth of the voxels is plenty for a few parameters."""
_DOUBT = 0.05
"""Added to each tissue's probability, since no brain is the template."""
_loading = threading.Lock()


@dataclass(frozen=True, eq=False)
class Atlas:
    brain: Image
    """The share of each voxel that is brain."""
    priors: Image
    """(3, *GRID) the probabilities of fluid, grey matter and white matter."""

    @cached_property
    def inside(self) -> NDArray[np.bool_]:
        return self.brain > 0.5

    @cached_property
    def surroundings(self) -> Image:
        """1 up to 4 mm from the brain, so that its surface is an edge like any other."""
        return (ndimage.distance_transform_edt(~self.inside) * VOXEL_MM <= 4).astype(np.float32)

    @cached_property
    def mask(self) -> Sampler:
        """`brain` in a box that is the unit cube."""
        return Sampler(Volume(self.brain, grid_in(np.eye(4), GRID)))


def atlas() -> Atlas:
    with _loading:
        return _atlas()


@cache
def _atlas() -> Atlas:
    def on_grid(values: NDArray[np.generic], like: Volume) -> Image:
        return sampled(Sampler(Volume(values.astype(np.float32), like.affine)).averaged(VOXEL_MM), MNI152_BOX)

    whole, *tissues = map(read_mni152, ("t1", "gm", "wm"))
    grey, white = (on_grid(tissue.values / tissue.values.max(), tissue) for tissue in tissues)
    priors = np.stack([(1 - grey - white).clip(0), grey, white]) + np.float32(_DOUBT)
    return Atlas(on_grid(whole.values > 0, whole), priors / priors.sum(0))


def sampled(scan: Sampler, box: Matrix) -> Image:
    """The scan on the grid, by one interpolation. Finer voxels are averaged, so that their noise does not alias."""
    is_fine = lengths(scan.volume.affine).min() < 0.7 * (lengths(box) / GRID).min()
    shape = [length * (1 + is_fine) for length in GRID]
    return resize(scan.on(grid_in(box, shape), shape), GRID)


def in_view(scan: Sampler, box: Matrix) -> NDArray[np.bool_]:
    """(*GRID) the voxels that the scan's field of view holds."""
    into = (np.linalg.inv(scan.box) @ grid_in(box, GRID))[:3].astype(np.float32)
    x, y, z = np.indices(GRID, np.float32, sparse=True)
    return np.logical_and.reduce([np.abs(a * x + b * y + c * z + d - 0.5) < 0.5 for a, b, c, d in into])


def smoothed(image: Image, millimetres: float) -> Image:
    """By a Gaussian of this standard deviation. A wide one is applied on a coarser grid."""
    coarse = tuple(length // (4 if millimetres >= 8 else 1) for length in image.shape)
    sigma = millimetres / (lengths(MNI152_BOX) / coarse)
    return resize(ndimage.gaussian_filter(resize(image, coarse), sigma, mode="nearest", truncate=3), image.shape)
