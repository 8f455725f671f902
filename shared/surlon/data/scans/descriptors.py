"""What a scan shows anywhere in it: numbers that are taken at its full resolution, and ignore position.

A picture has the statistics of its colour and texture, and then the encoder's features. Any other scan has only those.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from surlon.core.arrays import Singles
from surlon.data.scans.errors import ScanError
from surlon.data.scans.pictures import PICTURE_SUFFIXES, read_colours, reduction
from surlon.data.scans.prepared import NO_DESCRIPTORS, Prepared, Quality
from surlon.data.scans.reading import read_scan
from surlon.data.scans.shaping import normalised, refuse_unusable, resize
from surlon.data.scans.texture import Statistic, describe, opponent_colours, statistics
from surlon.study.scans import ScanSettings

if TYPE_CHECKING:
    from surlon.data.scans.encoder import Encoder


_PLAUSIBLE = (-0.5, 2)
"""Values beyond these are not on a scale from 0 to 1."""


def picture_statistics(settings: ScanSettings) -> tuple[Statistic, ...]:
    return statistics() if settings.prepared_as == "pictures" else ()


def encoder_width(settings: ScanSettings) -> int:
    return (settings.encoder_width or 0) if settings.encoder else 0


def descriptor_count(settings: ScanSettings) -> int:
    """For one contrast."""
    return len(picture_statistics(settings)) + encoder_width(settings)


def prepare_picture(path: str, settings: ScanSettings) -> Prepared:
    picture = open_picture(path, settings)
    colours, descriptors = opponent_colours(picture), [describe(picture)[0]]
    if settings.encoder:
        descriptors.append(_encoder(settings).features(picture))
    # About the middle, so that a grey picture's two flat channels stay exactly flat.
    channels = np.stack([resize(channel - 0.5, settings.shape) + 0.5 for channel in colours])
    quality = Quality(brightness=float(colours[0].mean()), contrast=float(colours[0].std()))
    return Prepared(channels, np.concatenate(descriptors), quality)


def describe_slices(slices: Callable[[], Sequence[Singles]], settings: ScanSettings) -> Singles:
    """The mean of the encoder's features. `slices` gives a grey image, from 0 to about 1, for each of `slices`."""
    if not settings.encoder:
        return NO_DESCRIPTORS
    encoder = _encoder(settings)
    return np.mean([encoder.features(_on_unit_scale(np.array(cut, np.float32)[None])) for cut in slices()], axis=0)


def local_descriptors(path: str, settings: ScanSettings, grid: int) -> Singles:
    """(grid², descriptors) of each cell of a picture, row by row. NaN for one that has no place: a class token."""
    picture = open_picture(path, settings)
    encoded = [_encoder(settings).local_features(picture, grid)] if settings.encoder else []
    return np.hstack([describe(picture, grid), *encoded])


def _encoder(settings: ScanSettings) -> "Encoder":
    from surlon.data.scans.encoder import load_encoder

    return load_encoder(settings)


def open_picture(path: str, settings: ScanSettings) -> Singles:
    """(3 or 1, rows, columns) from 0 to about 1."""
    picture = read_colours(path) if path.lower().endswith(PICTURE_SUFFIXES) else _flat_scan(path)
    if min(picture.shape[1:]) < 2:
        raise ScanError(path, "is not an image", f": its shape is {picture.shape[1:]}. Export it again.")
    refuse_unusable(path, picture)
    refuse_unusable(path, picture[np.ptp(picture, axis=(1, 2)).argmax()])
    return _on_unit_scale(picture, always=settings.normalise == "all")


def _flat_scan(path: str) -> Singles:
    """An array, which may end in an axis of three colours, or a DICOM or NIfTI file of one slice."""
    try:
        scan = read_scan(path)
    except OSError as error:
        raise ScanError(path, "cannot be opened", f": {error.strerror or error}.") from error
    values = scan.squeeze() if isinstance(scan, np.ndarray) else None
    if values is None or not (values.ndim == 2 or values.shape[2:] == (3,)):
        raise ScanError(
            path, "is not a flat picture", ", unlike the study's scans. Replace it, or choose another [scans] method."
        )
    refuse_unusable(path, values)
    size = tuple(-(-side // reduction(values.shape[:2])) for side in values.shape[:2])
    return np.ascontiguousarray(np.atleast_3d(resize(values, size)).transpose(2, 0, 1))


def _on_unit_scale(picture: Singles, *, always: bool = False) -> Singles:
    """Values without a known scale, such as a DICOM file's, are stretched by their own range."""
    if always or picture.min() < _PLAUSIBLE[0] or picture.max() > _PLAUSIBLE[1]:
        return normalised(picture, picture.mean(axis=0))
    return picture
