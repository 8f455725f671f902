"""NIfTI, MGZ and Analyze files, turned to one orientation from their headers."""

import copy
import zlib
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from surlon.images.errors import ScanError, damaged, refuse_oversized
from surlon.images.shaping import refuse_extra_axes, refuse_unusable

VOLUME_SUFFIXES = (".nii", ".nii.gz", ".mgz", ".mgh", ".hdr", ".img", ".hdr.gz", ".img.gz")
_MNI152_CODE = 4


@dataclass(frozen=True, eq=False)
class Volume:
    values: NDArray[Any]
    """Axes run to the patient's right, front and top, as nearly as the scan's own axes allow."""
    affine: NDArray[np.float64]
    """(4, 4) from a voxel's index to millimetres right, front and up."""
    says_mni152: bool = False
    oriented: bool = True
    """Whether the header says which side is left."""


def upright(path: str, values: NDArray[Any], affine: NDArray[np.float64], **header: bool) -> Volume:
    refuse_unusable(path, values)
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < 1e-12:
        raise ScanError(path, "has no usable voxel size or orientation", " in its header. Convert it again.")
    turn = nibabel.io_orientation(affine)
    turned = affine @ nibabel.orientations.inv_ornt_aff(turn, values.shape)
    return Volume(nibabel.apply_orientation(values, turn), turned, **header)


def read_volume(path: str) -> Volume | NDArray[np.float32]:
    """A volume or, from a file of one slice, a flat image."""
    try:
        image: Any = nibabel.load(path, mmap=False)
        shape = tuple(map(int, image.shape))
        refuse_oversized(path, shape)
        refuse_extra_axes(path, shape)
        if image.get_data_dtype().kind not in "biuf":
            raise ScanError(path, "does not hold real numbers", " but colours or complex ones. Export the magnitude.")
        with ImageOpener(image.dataobj.file_like) as file:
            voxels = copy.copy(image.dataobj)
            voxels.file_like = file
            values = np.asarray(voxels, np.float32).reshape((*shape, 1, 1)[:3], order="F")
            # gzip verifies its checksum only at the end of the file.
            file.read(2**20)
    except FileNotFoundError:
        raise
    except (ImageFileError, HeaderDataError, OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error
    codes = [int(image.header[key]) for key in ("sform_code", "qform_code") if key in image.header]
    in_use = next(filter(None, codes), 0)
    volume = upright(path, values, image.affine, says_mni152=in_use == _MNI152_CODE, oriented=bool(in_use or not codes))
    return as_picture(volume.values.squeeze()) if 1 in values.shape else volume


def as_picture(cut: NDArray[np.float32]) -> NDArray[np.float32]:
    """A slice of an upright volume as it is looked at: the top of the head, or else the face, at the top."""
    return cut.T[::-1]
