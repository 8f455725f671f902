"""A folder of DICOM slices as one volume. Names and order of the files mean nothing; only the headers do."""

from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from surlon.core.spelling import listed
from surlon.data.scans.errors import ScanError, damaged, refuse_oversized
from surlon.data.scans.volumes import Volume, upright

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SERIES, _DESCRIPTION, _IMAGE_TYPE = "0020|000e", "0008|103e", "0008|0008"
_POSITION, _BITS = "0020|0032", "0028|0100"
_SAME_PLACE_MM = 0.01
_UNEVEN_GAP = 0.1


@dataclass(frozen=True, eq=False)
class _File:
    path: Path
    reader: sitk.ImageFileReader

    def tag(self, key: str) -> str:
        text = self.reader.GetMetaData(key) if self.reader.HasMetaDataKey(key) else ""
        return text.encode(errors="replace").decode().strip(" \0")

    @property
    def axes(self) -> NDArray[np.float64]:
        """(3, 3) the step from one column, row and frame to the next, in millimetres."""
        return np.reshape(self.reader.GetDirection(), (3, 3)) * self.reader.GetSpacing()

    def pixels(self) -> NDArray[np.float32]:
        """(frames, rows, columns)"""
        _refuse_cut_short(self)
        try:
            values = sitk.GetArrayFromImage(self.reader.Execute()).astype(np.float32)
        except RuntimeError as error:
            raise damaged(str(self.path), "its pixels cannot be read") from error
        return values.mean(axis=3) if values.ndim == 4 else values


def _open(path: Path) -> _File | None:
    """`None` for a file that is no image and does not claim to be one."""
    with path.open("rb") as file:
        marked = file.read(132)[128:] == b"DICM"
    if path.name.upper() == "DICOMDIR" or not (marked or path.suffix.lower() in (".dcm", ".ima")):
        return None
    reader = sitk.ImageFileReader()
    reader.SetImageIO("GDCMImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise damaged(str(path), "its DICOM header cannot be read") from error
    return _File(path, reader)


def _refuse_cut_short(file: _File) -> None:
    """The reader fills a short file with zeros, so compare the length that the pixel element states."""
    content = file.path.read_bytes()
    stored = prod(file.reader.GetSize()) * file.reader.GetNumberOfComponents() * int(file.tag(_BITS) or 8) // 8
    for element in (b"OW\0\0", b"OB\0\0", b""):
        header = b"\xe0\x7f\x10\x00" + element + (stored + stored % 2).to_bytes(4, "little")
        if (start := content.find(header)) >= 0 and len(content) < start + len(header) + stored:
            raise damaged(str(file.path), "it ends before its last pixel")


def read_dicom(path: str) -> Volume | NDArray[np.float32]:
    """A volume from a folder or a multi-frame file, or a flat image from a file of one frame."""
    place = Path(path)
    members = sorted(place.rglob("[!.]*")) if place.is_dir() else [place]
    files = [file for member in members if member.is_file() and (file := _open(member))]
    if not files:
        kind = "holds no DICOM files" if place.is_dir() else "is in no known format"
        raise ScanError(path, kind, ". Scans can be NIfTI, MGZ, Analyze, DICOM, .npy, PNG, JPEG or TIFF.")
    series = {file.tag(_SERIES): file.tag(_DESCRIPTION) or file.path.name for file in files}
    if len(series) > 1:
        raise ScanError(path, "holds more than one series", f" ({listed(series.values())}). Give each its own folder.")
    first = files[0]
    refuse_oversized(path, (*first.reader.GetSize(), len(files)))
    if "MOSAIC" in first.tag(_IMAGE_TYPE):
        raise ScanError(path, "is a mosaic", ". Convert it to NIfTI, and keep the one volume that you want.")
    if len(files) > 1:
        return _stack(path, files)
    if first.reader.GetSize()[2] > 1:
        return _placed(path, first.pixels(), first.axes, np.array(first.reader.GetOrigin()))
    if first.tag(_POSITION) and not place.is_dir():
        _refuse_one_of_many(first)
    return first.pixels()[0]


def _refuse_one_of_many(file: _File) -> None:
    for sibling in file.path.parent.iterdir():
        other = _open(sibling) if sibling != file.path and sibling.is_file() else None
        if other and other.tag(_SERIES) == file.tag(_SERIES):
            raise ScanError(str(file.path), "is one slice of a series", ". Name its folder instead.")


def _stack(path: str, files: list[_File]) -> Volume:
    first = files[0]
    size = (*first.reader.GetSize()[:2], 1)
    for file in files:
        if file.reader.GetSize() != size or not np.allclose(file.axes[:, :2], first.axes[:, :2], atol=1e-3):
            raise ScanError(
                path,
                "holds slices of different sizes or directions",
                f" ({first.path.name}, {file.path.name}). Keep only the files of one volume.",
            )
    normal = np.cross(first.axes[:, 0], first.axes[:, 1])
    normal /= np.linalg.norm(normal)
    files = sorted(files, key=lambda file: float(np.dot(file.reader.GetOrigin(), normal)))
    origins = np.array([file.reader.GetOrigin() for file in files])
    gaps = np.diff(origins @ normal)

    def between(gap: np.intp) -> str:
        return f"{files[gap].path.name} and {files[gap + 1].path.name}"

    if gaps.min() < _SAME_PLACE_MM:
        raise ScanError(
            path,
            "holds two images at one position",
            f" ({between(gaps.argmin())}): a copy, or a fourth axis of echoes or times. Keep one volume's files.",
        )
    if gaps.max() > gaps.min() * (1 + _UNEVEN_GAP):
        raise ScanError(
            path,
            "has a missing slice",
            f": {between(gaps.argmax())} are {gaps.max():.3g} mm apart, and others {gaps.min():.3g} mm. "
            "Export the series again.",
        )
    # The step between origins, unlike the normal, also follows a tilted gantry.
    axes = np.column_stack([first.axes[:, :2], (origins[-1] - origins[0]) / len(gaps)])
    return _placed(path, np.concatenate([file.pixels() for file in files]), axes, origins[0])


def _placed(path: str, frames: NDArray[np.float32], axes: NDArray[np.float64], origin: NDArray[np.float64]) -> Volume:
    affine = np.eye(4)
    affine[:3] = np.column_stack([axes, origin])
    return upright(path, frames.T, _LPS_TO_RAS @ affine)
