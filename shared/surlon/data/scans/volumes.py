"""NIfTI, MGZ and Analyze files, turned to one orientation from their headers."""

import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import Any

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from surlon.data.scans.errors import ScanError, damaged, refuse_oversized
from surlon.data.scans.shaping import refuse_extra_axes, refuse_unusable

VOLUME_SUFFIXES = (".nii", ".nii.gz", ".mgz", ".mgh", ".hdr", ".img", ".hdr.gz", ".img.gz")
_MNI152_CODE = 4
_NIFTI1_HEADER_BYTES = 348
_MGZ_ORIENTED = slice(28, 30)
"""The bytes of goodRASFlag."""
_NIFTI_UNITS, _ANALYZE_UNITS = {1: 1e3, 3: 1e-3}, {b"m": 1e3, b"cm": 10.0, b"um": 1e-3}
_WIDTH_MM = (3, 2500)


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
    turn, turned = _turning(tuple(affine.flat), values.shape)
    return Volume(nibabel.apply_orientation(values, turn), turned.copy(), **header)


# These two take longer than reading a small scan, and a cohort's small scans mostly share a header.
@lru_cache(maxsize=64)
def _turning(entries: tuple[float, ...], shape: tuple[int, ...]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    affine = np.reshape(entries, (4, 4))
    turn = nibabel.io_orientation(affine)
    return turn, affine @ nibabel.orientations.inv_ornt_aff(turn, shape)


@lru_cache(maxsize=64)
def _nifti1(header: bytes) -> Any:
    """The image that a header describes, with neither extensions nor voxels."""
    return nibabel.Nifti1Image.from_stream(BytesIO(header + bytes(4)))


def read_volume(path: str) -> Volume | NDArray[np.float32]:
    """A volume or, from a file of one slice, a flat image."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(ImageOpener(path))
            if (start := file.read(_NIFTI1_HEADER_BYTES)).endswith(b"n+1\0"):
                image: Any = _nifti1(start)
            else:
                image = nibabel.load(path)
                file = stack.enter_context(ImageOpener(image.dataobj.file_like))
            shape = tuple(map(int, image.shape))
            refuse_oversized(path, shape)
            refuse_extra_axes(path, shape)
            stored = image.dataobj
            if stored.dtype.kind not in "biuf":
                raise ScanError(
                    path, "does not hold real numbers", " but colours or complex ones. Export the magnitude."
                )
            voxels = ArrayProxy(file, (shape, stored.dtype, stored.offset, stored.slope, stored.inter), mmap=False)
            values = np.asarray(voxels, np.float32).reshape((*shape, 1, 1)[:3], order="F")
            # gzip verifies its checksum only at the end of the file.
            file.read(2**20)
    except (FileNotFoundError, PermissionError):
        raise
    except (ImageFileError, HeaderDataError, OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error
    codes = [int(image.header[key]) for key in ("sform_code", "qform_code") if key in image.header]
    in_use = next(filter(None, codes), 0)
    if codes and all(codes) and _mirrors_its_qform(image):
        raise ScanError(
            path,
            "disagrees with itself on left and right",
            ": its sform is a mirror image of its qform, and programs differ in which they trust. Convert it again "
            "from the DICOM or, if you know which is right, set the other's code to 0.",
        )
    # nibabel gives an MGZ file without an orientation a usual one, and sets the flag.
    is_guessed = isinstance(image, nibabel.MGHImage) and not any(start[_MGZ_ORIENTED])
    oriented = bool(in_use) if codes else not is_guessed
    volume = upright(path, values, _in_millimetres(image), says_mni152=in_use == _MNI152_CODE, oriented=oriented)
    return as_picture(volume.values.squeeze()) if 1 in values.shape else volume


@lru_cache(maxsize=64)
def _mirrors_its_qform(image: Any) -> bool:
    """A registration may turn, shift and stretch the sform, but never changes its handedness."""
    try:
        sform, qform = image.affine[:3, :3], image.header.get_qform()[:3, :3]
    except (ValueError, HeaderDataError):
        return False
    axes = np.flatnonzero(np.array(image.shape[:3]) > 1)
    # Which way the third axis of a single slice points makes no difference.
    return bool(np.linalg.det(sform[:, axes].T @ qform[:, axes]) < 0)


def _in_millimetres(image: Any) -> NDArray[np.float64]:
    """The affine. A unit that would give the scan an absurd size is a slip, and its numbers are millimetres."""
    header, affine = image.header, image.affine
    if "xyzt_units" in header:
        factor = _NIFTI_UNITS.get(int(header["xyzt_units"]) % 8)
    else:
        factor = _ANALYZE_UNITS.get(header["vox_units"].item().strip(b". ").lower()) if "vox_units" in header else None
    if factor is None:
        return np.asarray(affine)
    width = factor * (np.linalg.norm(affine[:3, :3], axis=0) * (*image.shape, 1, 1)[:3]).max()
    if not _WIDTH_MM[0] < width < _WIDTH_MM[1]:
        return np.asarray(affine)
    # As precise as the header, so that 0.002 m is 2 mm and no more.
    return (np.diag([factor, factor, factor, 1]) @ affine).astype(np.float32).astype(np.float64)


def as_picture(cut: NDArray[np.float32]) -> NDArray[np.float32]:
    """A slice of an upright volume as it is looked at: the top of the head, or else the face, at the top."""
    return cut.T[::-1]
