"""From a volume and its place in the study's space to the channels that a model reads."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from surlon.data.scans.alignment import Placement
from surlon.data.scans.descriptors import describe_slices
from surlon.data.scans.forms import Form, depth_of
from surlon.data.scans.morphometry.atlas import GRID, atlas, in_view
from surlon.data.scans.morphometry.measuring import Brain, measure, relative_intensity
from surlon.data.scans.prepared import Prepared, Quality
from surlon.data.scans.sampling import Matrix, Sampler, grid_in, lengths, scaling
from surlon.data.scans.shaping import PLANE_AXIS, normalised, resize
from surlon.data.scans.volumes import Volume, as_picture
from surlon.study.scans import MNI152, ScanSettings

Image = NDArray[np.float32]
_OVERVIEW_SHAPE = (40, 48, 40)
_WHOLE = np.eye(4)
_THICKEST_GAP = 9
"""In voxels of the atlas. A stripped brain's ventricles and sulci are thinner."""


def prepare_volume(
    path: str, scan: Sampler, placement: Placement, settings: ScanSettings, first: Callable[[], Brain | None] | None
) -> Prepared:
    """`first` gives the patient's first brain, or None for that scan itself. A further contrast has no `first`."""
    box, quality = placement.box, Quality()
    if settings.prepared_as != "morphometry":
        channels = shape_volume(scan, box, settings)
    elif first is None:
        channels = relative_intensity(Brain.of(path, scan, box), settings.shape)
    else:
        channels, quality = measure(Brain.of(path, scan, box), first(), settings.shape)
    is_head = settings.brain_only or (settings.template == MNI152 and settings.align)
    if is_head:
        voxel_mm = float(lengths(scan.volume.affine).max())
        quality = quality._replace(coverage=_coverage(scan, box, settings), voxel_mm=voxel_mm)

    def slices() -> list[Image]:
        fine = _fineness(scan, box)
        cuts = _normalised(_slices(scan, box, fine, settings), scan, box)
        return list(cuts * _slices(atlas().mask, _WHOLE, fine, settings) if settings.brain_only else cuts)

    form = Form(True, depth_of(lengths(scan.box)))
    return Prepared(channels, describe_slices(slices, settings), quality._replace(fit=placement.fit), form)


def _coverage(scan: Sampler, box: Matrix, settings: ScanSettings) -> float:
    """Of the whole brain or, with plain intensity, of what the model's slices have of it."""
    if settings.brain_only or settings.volume:
        return brain_share(scan, box)
    held = scanned(scan, box)
    masks = (Sampler(Volume(atlas().brain * each, atlas().mask.volume.affine)) for each in (held, np.float32(1)))
    part, whole = (_resized(mask, _WHOLE, settings).sum() for mask in masks)
    return float(part / whole) if whole else np.nan


def brain_share(scan: Sampler, box: Matrix, wanted: NDArray[np.bool_] | bool = True) -> float:
    """How much the scan holds of the brain, or of the `wanted` part of it."""
    held = scanned(scan, box)[atlas().inside & wanted]
    return float(held.mean()) if len(held) else np.nan


def scanned(scan: Sampler, box: Matrix) -> NDArray[np.bool_]:
    """(*GRID) the voxels that were measured. Zeros count as that unless they fill a block, as beyond a slanted edge."""
    zeros = ndimage.minimum_filter(scan.on(grid_in(box, GRID), GRID) == 0, _THICKEST_GAP)
    return in_view(scan, box) & ~_in_empty_slices(scan, box) & ~ndimage.maximum_filter(zeros, _THICKEST_GAP)


def _in_empty_slices(scan: Sampler, box: Matrix) -> NDArray[np.bool_]:
    """(*GRID) A program that pads or resamples a scan fills what was not scanned with one value."""
    values, (x, y, z) = scan.volume.values, np.indices(GRID, np.float32, sparse=True)
    empty = np.zeros(GRID, bool)
    for axis, (a, b, c, d) in enumerate((np.linalg.inv(scan.volume.affine) @ grid_in(box, GRID))[:3]):
        is_constant = np.ptp(values, axis=(axis - 1, axis - 2)) == 0
        empty |= is_constant.take(np.rint(a * x + b * y + c * z + d).astype(int), mode="clip")
    return empty


def shape_volume(scan: Sampler, box: Matrix, settings: ScanSettings) -> Image:
    """(channels, *size): the volume or its slices, sampled about as finely as the scan and then averaged down."""
    channels = _resized(scan, box, settings)
    if settings.normalise != "none":
        channels = _normalised(channels, scan, box)
    return channels * _resized(atlas().mask, _WHOLE, settings) if settings.brain_only else channels


def _normalised(values: Image, scan: Sampler, box: Matrix) -> Image:
    return normalised(values, scan.overview.on(grid_in(box, _OVERVIEW_SHAPE), _OVERVIEW_SHAPE))


def _fineness(scan: Sampler, box: Matrix) -> NDArray[np.int64]:
    return np.clip(np.ceil(lengths(box) / lengths(scan.volume.affine).min()), 1, 1024).astype(int)


def _resized(scan: Sampler, box: Matrix, settings: ScanSettings) -> Image:
    if not settings.volume:
        return np.stack([resize(cut, settings.size) for cut in _slices(scan, box, _fineness(scan, box), settings)])
    if lengths(scan.overview.volume.affine).max() <= (lengths(box) / settings.size).min():
        scan = scan.overview
    fine = np.clip(_fineness(scan, box), settings.size, np.multiply(settings.size, 2)).tolist()
    return resize(scan.on(grid_in(box, fine), fine), settings.size)[None]


def _slices(scan: Sampler, box: Matrix, fineness: NDArray[np.int64], settings: ScanSettings) -> Image:
    axis = PLANE_AXIS[settings.plane]
    shape = np.where(np.arange(3) == axis, 1, fineness).tolist()
    # Just inside the faces, a cut at 0 or 1 still meets the scan.
    boxes = [box @ scaling(1, np.eye(3)[axis] * 0.999 * (position - 0.5)) for position in settings.slices]
    return np.stack([as_picture(scan.on(grid_in(each, shape), shape).squeeze(axis)) for each in boxes])
