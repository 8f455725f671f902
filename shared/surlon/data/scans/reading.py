"""Which reader a scan's file goes to."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surlon.data.scans.pictures import PICTURE_SUFFIXES, read_array, read_picture

if TYPE_CHECKING:
    from surlon.data.scans.volumes import Volume


def read_scan(path: str) -> "Volume | NDArray[np.float32]":
    """A volume with its place in space, or else a plain array. Each library is imported when a file needs it."""
    if path.lower().endswith(".npy"):
        return read_array(path)
    if path.lower().endswith(PICTURE_SUFFIXES):
        return read_picture(path)
    from surlon.data.scans.volumes import VOLUME_SUFFIXES, read_volume

    if path.lower().endswith(VOLUME_SUFFIXES):
        return read_volume(path)
    from surlon.data.scans.dicom import read_dicom

    return read_dicom(path)
