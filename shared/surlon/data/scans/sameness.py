"""Whether two aligned heads are one person's, by the folds of the brain."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.data.scans.morphometry.atlas import GRID, Image, atlas, in_view, sampled, smoothed
from surlon.data.scans.sampling import Matrix, Sampler

_FOLDS_MM = (1.5, 3)
"""Two Gaussians, whose difference keeps the folds. Noise is finer; shading and what all brains share are coarser."""
_BLOCK = 8
"""Voxels along its edge: 16 mm."""


def sameness(first: Sampler, first_box: Matrix, later: Sampler, later_box: Matrix) -> float:
    """The median, over blocks of the brain, of the size of the two scans' correlation. The boxes hold MNI152's view.

    Without its sign, the contrast does not matter. By the median, neither does a lesion or an operation.
    """
    used = _in_blocks(atlas().inside & in_view(first, first_box) & in_view(later, later_box))
    if not (kept := used.mean(axis=1) > 0.5).any():
        return np.nan
    pair = np.array([_in_blocks(_folds(*each))[kept] for each in ((first, first_box), (later, later_box))], float)
    one, other = (pair - pair.mean(axis=2, keepdims=True, where=used[kept])) * used[kept]
    spread = np.sqrt((one**2).sum(axis=1) * (other**2).sum(axis=1))
    return float(np.median(np.abs((one * other).sum(axis=1)) / np.where(spread, spread, 1)))


def _folds(scan: Sampler, box: Matrix) -> Image:
    values = sampled(scan, box)
    return smoothed(values, _FOLDS_MM[0]) - smoothed(values, _FOLDS_MM[1])


def _in_blocks(image: NDArray[Any]) -> NDArray[Any]:
    """(blocks, voxels)"""
    split = image.reshape([count for length in GRID for count in (length // _BLOCK, _BLOCK)])
    return split.transpose(0, 2, 4, 1, 3, 5).reshape(-1, _BLOCK**3)
