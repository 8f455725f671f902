"""What a scan shows anywhere in it: numbers that are taken at its full resolution, and ignore position."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from surlon.data.scans.prepared import NO_DESCRIPTORS, Prepared
from surlon.study.scans import ScanSettings


def descriptor_count(settings: ScanSettings) -> int:
    """For one contrast."""
    return 0


def prepare_picture(path: str, settings: ScanSettings) -> Prepared:
    raise NotImplementedError


def describe_slices(slices: Callable[[], Sequence[NDArray[np.float32]]], settings: ScanSettings) -> NDArray[np.float32]:
    """`slices` gives a grey image, from 0 to about 1, for each of the study's `slices`."""
    return NO_DESCRIPTORS
