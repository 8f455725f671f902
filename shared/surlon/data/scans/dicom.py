"""DICOM slices or frames as one volume. Their names and their order mean nothing; only the headers do."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import listed
from surlon.data.scans.dicom_files import CLASS, POSITION, DicomImage, open_dicom
from surlon.data.scans.errors import ScanError, damaged, refuse_oversized
from surlon.data.scans.volumes import Volume, upright

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SERIES, _DESCRIPTION, _IMAGE_TYPE = "0020|000e", "0008|103e", "0008|0008"
_SAME_PLACE_MM, _ASIDE_MM = 0.01, 1.0
_UNEVEN_GAP = 0.1


def read_dicom(path: str) -> Volume | NDArray[np.float32]:
    """A volume from a folder or a multi-frame file, or a flat image from a file of one frame."""
    place = Path(path)
    files = _images(place)
    series = {file.tag(_SERIES): file.tag(_DESCRIPTION) or file.path.name for file in files}
    if len(series) > 1:
        raise ScanError(path, "holds more than one series", f" ({listed(series.values())}). Give each its own folder.")
    first, frames = files[0], sum(file.frames for file in files)
    refuse_oversized(path, (*first.reader.GetSize()[:2], frames))
    if "MOSAIC" in first.tag(_IMAGE_TYPE):
        raise ScanError(path, "is a mosaic", ". Convert it to NIfTI, and keep the one volume that you want.")
    if frames == 1:
        if (first.tag(POSITION) or first.has_frame_groups) and not place.is_dir():
            _refuse_one_of_many(first)
        return first.pixels()[0]
    values, grid = (first.pixels(), first.even_grid) if len(files) == 1 and first.is_even else _stacked(path, files)
    return upright(path, values.T, _LPS_TO_RAS @ np.vstack([grid, (0, 0, 0, 1)]), oriented=first.oriented)


def _images(place: Path) -> list[DicomImage]:
    """Reports, scanners' own objects and other files are passed over, unless they may be what is left of a slice."""
    members = sorted(place.rglob("[!.]*")) if place.is_dir() else [place]
    opened = {member: open_dicom(member) for member in members if member.is_file()}
    images = [file for file in opened.values() if isinstance(file, DicomImage)]
    if not images and any(opened.values()):
        raise ScanError(str(place), "is DICOM without pixels", ", such as a report. Name a series of images instead.")
    if not images:
        kind = "holds no DICOM files" if place.is_dir() else "is in no known format"
        raise ScanError(str(place), kind, ". Scans can be NIfTI, MGZ, Analyze, DICOM, .npy, PNG, JPEG or TIFF.")
    classes, names = {image.tag(CLASS) for image in images}, {_but_for_numbers(image.path) for image in images}
    for member, file in opened.items():
        if file in classes or (file is None and _but_for_numbers(member) in names):
            raise damaged(str(member), "it is named or marked like the slices, and has no pixels")
    return images


def _but_for_numbers(path: Path) -> str:
    return re.sub(r"[0-9A-F]{8,}|\d+", "0", path.name)


def _refuse_one_of_many(file: DicomImage) -> None:
    for sibling in file.path.parent.iterdir():
        other = open_dicom(sibling) if sibling != file.path and sibling.is_file() else None
        if isinstance(other, DicomImage) and other.tag(_SERIES) == file.tag(_SERIES):
            raise ScanError(str(file.path), "is one slice of a series", ". Name its folder instead.")


def _stacked(path: str, files: list[DicomImage]) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """(slices, rows, columns) in order of position, and their grid as in `DicomImage.even_grid`."""
    names = [
        f"frame {frame + 1} of " * (file.frames > 1) + file.path.name for file in files for frame in range(file.frames)
    ]
    sizes = [file.reader.GetSize()[:2] for file in files for _ in range(file.frames)]
    planes = np.concatenate([file.planes for file in files])
    across, down, _ = planes[0]
    for name, size, plane in zip(names, sizes, planes, strict=True):
        if size != sizes[0] or not np.allclose(plane[:2], (across, down), atol=1e-3):
            raise ScanError(
                path,
                "holds slices of different sizes or directions",
                f" ({names[0]}, {name}), such as a localiser. Convert it with dcm2niix, and name the one volume.",
            )
    normal = np.cross(across, down)
    normal /= np.linalg.norm(normal) or 1
    order = np.argsort(planes[:, 2] @ normal, kind="stable")
    origins = planes[order, 2]
    _refuse_uneven(path, [names[at] for at in order], origins, normal)
    # The step between origins, unlike the normal, also follows a tilted gantry.
    grid = np.column_stack([across, down, (origins[-1] - origins[0]) / (len(origins) - 1), origins[0]])
    return np.concatenate([file.pixels() for file in files])[order], grid


def _refuse_uneven(path: str, names: list[str], origins: NDArray[np.float64], normal: NDArray[np.float64]) -> None:
    gaps = np.diff(heights := origins @ normal)

    def between(gap: np.intp) -> str:
        return f"{names[gap]} and {names[gap + 1]}"

    if gaps.min() < _SAME_PLACE_MM:
        raise ScanError(
            path,
            "holds two images at one position",
            f" ({between(gaps.argmin())}): a copy, magnitude and phase, or several echoes or times. Convert it with "
            "dcm2niix, which keeps them apart, and name the one volume that you want.",
        )
    if gaps.max() > gaps.min() * (1 + _UNEVEN_GAP):
        raise ScanError(
            path,
            "has a missing slice",
            f": {between(gaps.argmax())} are {gaps.max():.3g} mm apart, and others {gaps.min():.3g} mm. "
            "Export the series again.",
        )
    line = origins[0] + np.outer((heights - heights[0]) / gaps.sum(), origins[-1] - origins[0])
    if (aside := np.linalg.norm(origins - line, axis=1)).max() > _ASIDE_MM:
        raise ScanError(
            path,
            "holds slices that are not in one stack",
            f": {names[aside.argmax()]} lies {aside.max():.3g} mm to the side. Export one stack as its own series.",
        )
