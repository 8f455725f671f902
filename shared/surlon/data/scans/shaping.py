"""From an upright array of any size to the channels that a model reads."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from surlon.data.scans.errors import ScanError
from surlon.study.scans import NORMALISED_RANGE, ScanSettings

PLANE_AXIS = {"sagittal": 0, "coronal": 1, "axial": 2}
_CENTRE_RADIUS = 0.7
_PERCENTILES = (1, 99)


def refuse_unusable(path: str, values: NDArray[np.generic]) -> None:
    if not values.size or values.ndim < 2:
        raise ScanError(path, "is not an image", f": its shape is {values.shape}. Export it again.")
    low, high = values.min(), values.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        count = np.count_nonzero(~np.isfinite(values))
        raise ScanError(
            path, "has NaN or infinite voxels", f" ({count:,}). Replace them, with 0 if they are background."
        )
    if low == high:
        raise ScanError(path, "is constant", f": every voxel is {low}. Export it again, or take it off the table.")


def refuse_extra_axes(path: str, shape: tuple[int, ...]) -> None:
    if sum(length > 1 for length in shape) > 3 or any(length > 1 for length in shape[3:]):
        size = " × ".join(map(str, shape))
        raise ScanError(path, "has a fourth axis", f" ({size}). Save the one volume that you want as its own file.")


@lru_cache(maxsize=64)
def _weights(old: int, new: int) -> NDArray[np.float32]:
    """(new, old) linear interpolation, widened when shrinking so that every old pixel counts."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    weights = np.maximum(0, 1 - np.abs(np.arange(old) - centres[:, None]) / max(old / new, 1))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def resize(values: NDArray[np.float32], size: tuple[int, ...]) -> NDArray[np.float32]:
    for axis, length in enumerate(size):
        if values.shape[axis] != length:
            values = np.moveaxis(np.tensordot(_weights(values.shape[axis], length), values, (1, axis)), 0, axis)
    return values


@lru_cache(maxsize=8)
def _centre(shape: tuple[int, ...]) -> NDArray[np.bool_]:
    axes = np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in shape), indexing="ij", sparse=True)
    return np.sqrt(sum(axis**2 for axis in axes)) <= _CENTRE_RADIUS


def normalised(values: NDArray[np.float32], overview: NDArray[np.float32]) -> NDArray[np.float32]:
    """`values` without gain and offset, which are judged from the middle of `overview`: in a head, the brain."""
    middle = overview[_centre(overview.shape)]
    low, high = np.percentile(middle, _PERCENTILES) if middle.size else (0, 0)
    if high <= low:
        low, high = overview.min(), overview.max()
    return np.clip((values - low) / ((high - low) or 1), *NORMALISED_RANGE).astype(np.float32)


def shape_plain(path: str, values: NDArray[np.float32], settings: ScanSettings) -> NDArray[np.float32]:
    """(channels, *size) from an image without a position in space. A 3D one is cut along its own axes."""
    values = values.squeeze()
    refuse_extra_axes(path, values.shape)
    refuse_unusable(path, values)
    if values.ndim == 2 and (settings.volume or len(settings.slices) > 1):
        raise ScanError(path, "is one flat image", ", but [scans] asks for a volume or for several slices of one.")
    if values.ndim == 3 and min(values.shape) <= 4:
        raise ScanError(
            path,
            "seems to hold channels",
            f": its shape is {values.shape}. Save each in its own file, and list them in [data] image.",
        )
    if settings.normalise == "all":
        values = normalised(values, values)
    if values.ndim == 2 or settings.volume:
        shaped = resize(values, settings.size)[None]
    else:
        shaped = np.stack([resize(cut, settings.size) for cut in _cuts(values, settings)])
    return np.clip(shaped, *NORMALISED_RANGE) if settings.normalise == "all" else shaped


def plain_slices(values: NDArray[np.float32], settings: ScanSettings) -> list[NDArray[np.float32]]:
    """At their own resolution, from 0 to about 1."""
    values = normalised(values.squeeze(), values.squeeze())
    return [values] if values.ndim == 2 else _cuts(values, settings)


def _cuts(values: NDArray[np.float32], settings: ScanSettings) -> list[NDArray[np.float32]]:
    stack = np.moveaxis(values, PLANE_AXIS[settings.plane], 0)
    return [stack[min(int(position * len(stack)), len(stack) - 1)] for position in settings.slices]
