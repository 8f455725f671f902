"""Where in a scan the target may lie: every shift, at each of many turns and sizes, by cross-correlation.

Nothing rests on the header's origin or on a centre of mass, which the neck and the field of view both move.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from surlon.data.scans.sampling import Matrix, Sampler, lengths, scaling
from surlon.data.scans.target import Target, rotation, smoothed

_SPACING = 7
"""Between the shifts that are tried, in the target's units."""
_MOST_SHIFTS = 100
"""Along one axis. It bounds the memory that a header with wrong voxel sizes can ask for."""
# Heads are tilted most often, and furthest, by nodding.
_PITCHES = range(-45, 46, 15)
_ROLLS_AND_YAWS = ((0, 0), *product((-18, 18), repeat=2))
_NEIGHBOURHOOD = 1.5
"""The standard deviation, in voxels, of the window that contrast is judged in."""
_NOISE = 0.03


def likely_starts(target: Target, scan: Sampler, sizes: Sequence[float], each: int) -> list[Matrix]:
    """For every size and either sign of contrast, the `each` turns that match best, each at its best shift."""
    spacing = max(_SPACING * target.unit, lengths(scan.box).max() / _MOST_SHIFTS)
    half = int(lengths(target.box).max() / spacing / 2) + 1
    cube = (2 * half + 1,) * 3
    around = scaling(spacing, target.centre - half * spacing)
    brain = target.region.on(around, cube)
    pattern = _local_contrast(smoothed(target.sampler, 6 * target.unit).on(around, cube), brain)

    # The scan is resized and the pattern turned, so that each is transformed once and not once for every pair.
    rough = smoothed(scan, 6 * target.unit)
    grids = [_grid_over(scan.box, spacing * size) for size in sizes]
    padded = [fft.next_fast_len(int(max(n, half + 1) + half), real=True) for n in np.max([s for _, s in grids], axis=0)]
    spectra = [fft.rfftn(_local_contrast(rough.on(*grid), _covered(scan, *grid)), padded) for grid in grids]

    found: dict[tuple[float, int], list[tuple[float, Matrix]]] = defaultdict(list)
    for pitch, (roll, yaw) in product(_PITCHES, _ROLLS_AND_YAWS):
        turn = rotation(2, yaw) @ rotation(1, roll) @ rotation(0, pitch)
        turned = ndimage.affine_transform(pattern, turn.T, half - turn.T @ np.full(3, half), order=1)
        kernel = fft.rfftn(turned[::-1, ::-1, ::-1], padded)
        for size, (grid, shape), spectrum in zip(sizes, grids, spectra, strict=True):
            match = fft.irfftn(spectrum * kernel, padded)[tuple(slice(half, half + n) for n in shape)]
            # What is bright in a T1 is mostly dark in a T2, so a trough counts too.
            for sign in (1, -1):
                peak = np.unravel_index((sign * match).argmax(), shape)
                found[size, sign].append((sign * match[peak], target.about_centre(size * turn, grid[:3] @ [*peak, 1])))
    return [start for peaks in found.values() for _, start in sorted(peaks, key=lambda peak: -peak[0])[:each]]


def _grid_over(box: Matrix, spacing: float) -> tuple[Matrix, list[int]]:
    """Along the axes of space, however the box is turned."""
    corners = box[:3] @ np.transpose(list(product((0, 1), (0, 1), (0, 1), (1,))))
    shape = np.ceil(np.ptp(corners, axis=1) / spacing).astype(int)
    return scaling(spacing, corners.mean(axis=1) - spacing * (shape - 1) / 2), shape.tolist()


def _covered(scan: Sampler, grid: Matrix, shape: Sequence[int]) -> NDArray[np.float32]:
    points = np.vstack([np.indices(shape).reshape(3, -1), np.ones(np.prod(shape))])
    return scan.covers(np.einsum("ij,jn->in", grid, points)).reshape(shape).astype(np.float32)


def _local_contrast(values: NDArray[np.float32], mask: NDArray[np.float32]) -> NDArray[np.float32]:
    """Standard scores within each voxel's neighbourhood in the mask, so that neither bright fat nor shading rules."""
    weight = np.maximum(ndimage.gaussian_filter(mask, _NEIGHBOURHOOD, mode="constant"), 1e-6)

    def local_mean(image: NDArray[np.float32]) -> NDArray[np.float32]:
        return ndimage.gaussian_filter(image * mask, _NEIGHBOURHOOD, mode="constant") / weight

    deviation = values - local_mean(values)
    return mask * deviation / np.sqrt(local_mean(deviation**2) + _NOISE**2)
