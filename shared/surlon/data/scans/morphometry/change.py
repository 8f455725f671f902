"""The log Jacobian between two scans of one brain: by how much each part has grown or shrunk.

Every step treats the two alike, so swapping them changes only the sign (Yushkevich et al. 2010).
"""

from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from surlon.data.scans.morphometry.atlas import EVERY_OTHER, GRID, VOXEL_MM, Image, atlas, smoothed
from surlon.data.scans.shaping import resize

_HALF = tuple(length // 2 for length in GRID)
_LEVELS = ((3, 8), (0, 4), (0, 4))
"""In millimetres: how much the scans are smoothed, and the window over which a displacement is fitted."""
_DAMPING = 0.05
"""As a share of a usual window's gradients. It keeps flat tissue from following noise."""
_SHADING_MM, _NEIGHBOURHOOD_MM, _WITHOUT_NOISE_MM = 10, 6, 1.2
_FLAT = 0.1
"""A local contrast below this share of the brain's intensity is not blown up."""
_DARKEST, _BRIGHTEST = 0.02, 2.5


def log_jacobian(first: Image, later: Image, seen: NDArray[np.bool_]) -> Image:
    """Of two rigidly aligned scans on the atlas's grid, about 1 in the brain. Below 0 where `later` has shrunk.

    Each moves half way to the other. The displacement is the least-squares fit in a window (Lucas and Kanade 1981).
    """
    # Filters reach a little way, and must not meet the edge of either field of view.
    seen = seen if seen.all() else ndimage.binary_erosion(seen, iterations=2, border_value=1)
    weight, brain, common = atlas().surroundings * seen, atlas().inside & seen, np.maximum(first, later)
    pair = [_local_contrast(np.where(seen, scan, common)) for scan in _made_alike(first, later, seen)]
    displacement, points = np.zeros((3, *GRID), np.float32), np.indices(GRID, np.float32)
    for smoothing, window in _LEVELS:
        before, after = (
            ndimage.map_coordinates(scan, points + side * displacement, order=1, mode="nearest")
            if displacement.any()
            else scan
            for scan, side in zip(pair, (-0.5, 0.5), strict=True)
        )
        if smoothing:
            before, after = smoothed(before, smoothing), smoothed(after, smoothing)
        gradient = np.array(np.gradient((before + after) / 2))
        trusted = weight if smoothing else weight * _agreement(before - after, brain)
        displacement = _fitted(gradient, before - after + (gradient * displacement).sum(0), trusted, window)
    # log det(I + ∇u/2) − log det(I − ∇u/2) is the divergence, up to terms of the third order.
    return sum(np.gradient(displacement[axis], axis=axis) for axis in range(3)) * weight


def _agreement(misfit: Image, brain: NDArray[np.bool_]) -> Image:
    """Cauchy's weights. A lesion, a vessel or an artefact in one scan alone is no displacement."""
    squares = smoothed(misfit**2, VOXEL_MM)
    usual = 2 * float(np.median(squares[EVERY_OTHER][brain[EVERY_OTHER]])) + 1e-9
    return np.divide(usual, usual + squares)


def _fitted(gradient: Image, difference: Image, weight: Image, window: float) -> Image:
    """(3, *GRID) the u at each voxel that best gives `gradient` · u = `difference` around it."""

    def around(values: Image) -> Image:
        return smoothed(resize(values * weight, _HALF), window)

    normal = np.empty((*_HALF, 3, 3), np.float32)
    for row, column in combinations_with_replacement(range(3), 2):
        normal[..., row, column] = normal[..., column, row] = around(gradient[row] * gradient[column])
    usual = np.trace(normal[atlas().inside[EVERY_OTHER]], axis1=1, axis2=2) / 3
    normal += (_DAMPING * np.median(usual) + 1e-9) * np.eye(3, dtype=np.float32)
    found = np.linalg.solve(normal, np.stack([around(along * difference) for along in gradient], -1)[..., None])
    return np.stack([resize(found[..., axis, 0], GRID) for axis in range(3)])


def _made_alike(first: Image, later: Image, seen: NDArray[np.bool_]) -> tuple[Image, Image]:
    """With one shading, one contrast and one sharpness. A difference in any of them would move every edge."""
    mean, fitted = (first + later) / 2, (seen * atlas().surroundings)[EVERY_OTHER] > 0
    weight = mean * (seen & atlas().inside)
    total = smoothed(mean * weight, _SHADING_MM) + 1e-3

    def gain(difference: Image) -> Image:
        return smoothed(difference * weight, _SHADING_MM) / total

    def terms(scan: Image) -> Image:
        """Without what shading could also give, which would otherwise take up part of a change in contrast."""
        blurs, level = [ndimage.correlate1d(scan, [1, -2, 1], axis) for axis in range(3)], scan.clip(0, _BRIGHTEST)
        curves = np.ones_like(scan), level * np.log(level + _DARKEST), level * level
        return np.stack([term - mean * gain(term) for term in (*blurs, *curves)])

    def chosen(images: Image) -> NDArray[np.float64]:
        return images[(..., *EVERY_OTHER)][..., fitted].astype(np.float64)

    shading = np.exp(gain(first - later).clip(-2, 2) / 2)
    first, later = first / shading, later * shading
    mean, difference = (first + later) / 2, first - later
    difference -= mean * gain(difference)
    # The noisier scan's noise is in both the mean and the difference. So the smoothed mean serves as an instrument.
    own, instruments = terms(mean), chosen(terms(smoothed(mean, _WITHOUT_NOISE_MM)))
    sizes = np.linalg.lstsq(instruments @ chosen(own).T, instruments @ chosen(difference))[0]
    difference -= np.einsum("t,tijk->ijk", sizes.astype(np.float32), own)
    return mean + difference / 2, mean - difference / 2


def _local_contrast(scan: Image) -> Image:
    deviation = scan - smoothed(scan, _NEIGHBOURHOOD_MM)
    return deviation / np.sqrt(smoothed(deviation**2, _NEIGHBOURHOOD_MM) + _FLAT**2)
