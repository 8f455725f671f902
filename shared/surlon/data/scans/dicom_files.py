"""One DICOM file: whether it is an image, where each of its frames lies, and their values.

SimpleITK decodes the pixels, in any compression. It gives all frames the first one's slope and an even spacing, so what
an enhanced file says of each frame (DICOM PS3.3, C.7.6.16) is read by pydicom.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
import SimpleITK as sitk
from numpy.typing import NDArray
from pydicom.dataelem import RawDataElement
from pydicom.pixels.utils import get_expected_length
from pydicom.uid import UID

from surlon.data.scans.errors import damaged

POSITION, ORIENTATION, CLASS, _BITS = "0020|0032", "0020|0037", "0008|0016", "0028|0100"
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_AGREES_MM = 0.2


@dataclass(frozen=True, eq=False)
class DicomImage:
    path: Path
    reader: sitk.ImageFileReader
    header: pydicom.Dataset

    def tag(self, key: str) -> str:
        text = self.reader.GetMetaData(key) if self.reader.HasMetaDataKey(key) else ""
        return text.encode(errors="replace").decode().strip(" \0")

    @property
    def frames(self) -> int:
        return int(self.reader.GetSize()[2])

    @cached_property
    def even_grid(self) -> NDArray[np.float64]:
        """(3, 4) the steps from one column, row and frame to the next, and the first pixel's place, in millimetres."""
        axes = np.reshape(self.reader.GetDirection(), (3, 3)) * self.reader.GetSpacing()
        return np.column_stack([axes, self.reader.GetOrigin()])

    @cached_property
    def _even_planes(self) -> NDArray[np.float64]:
        across, down, onward, origin = self.even_grid.T
        return np.array([(across, down, origin + frame * onward) for frame in range(self.frames)])

    @cached_property
    def planes(self) -> NDArray[np.float64]:
        """(frames, 3, 3) each frame's step from column to column, its step from row to row, and its first pixel."""
        origin = self._of_each_frame("PlanePositionSequence", "ImagePositionPatient", 3)
        if origin is None or self._directions is None:
            return self._even_planes
        spacing = self._of_each_frame("PixelMeasuresSequence", "PixelSpacing", 2)
        # The first number is the distance between rows.
        steps = np.array([self.reader.GetSpacing()[:2]]) if spacing is None else spacing[:, ::-1]
        stated = np.concatenate([self._directions.reshape(-1, 2, 3) * steps[..., None], origin[:, None]], axis=1)
        reach = np.array([*self.reader.GetSize()[:2], 1])[:, None]
        return self._even_planes if np.abs((stated - self._even_planes) * reach).max() < _AGREES_MM else stated

    @property
    def is_even(self) -> bool:
        """Whether `even_grid` puts each frame where the header does."""
        return self.planes is self._even_planes

    @cached_property
    def _directions(self) -> NDArray[np.float64] | None:
        found = self._of_each_frame("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        if (
            found is None
            and self.has_frame_groups
            and len(of_all := self.header.get("ImageOrientationPatient") or ()) == 6
        ):
            return np.tile(np.array(of_all, float), (self.frames, 1))
        return found

    @property
    def has_frame_groups(self) -> bool:
        return "PerFrameFunctionalGroupsSequence" in self.header

    @property
    def oriented(self) -> bool:
        """Older files of several frames, as in nuclear medicine, have other ways to say it, which the reader knows."""
        if self.tag(ORIENTATION) or self._directions is not None:
            return True
        return self.frames > 1 and not self.has_frame_groups

    def _of_each_frame(self, group: str, keyword: str, numbers: int) -> NDArray[np.float64] | None:
        """(frames, numbers) from each frame's own group, or else from the one that all share. None if none has it."""

        def stated(groups: pydicom.Dataset) -> Any:
            return groups[group][0].get(keyword) if groups.get(group) else None

        try:
            own = self.header.get("PerFrameFunctionalGroupsSequence") or [pydicom.Dataset()] * self.frames
            shared = stated((self.header.get("SharedFunctionalGroupsSequence") or [pydicom.Dataset()])[0])
            values = [shared if (value := stated(groups)) is None else value for groups in own]
            if all(value is None for value in values):
                return None
            found = np.array(values, float).reshape(self.frames, numbers)
        except (ValueError, TypeError, OSError, EOFError):
            found = np.array(np.nan)
        if not np.isfinite(found).all():
            raise damaged(str(self.path), f"it lacks one {keyword} for each of its {self.frames} frames")
        return found

    def pixels(self) -> NDArray[np.float32]:
        """(frames, rows, columns)"""
        self._refuse_cut_short()
        try:
            read = sitk.GetArrayFromImage(self.reader.Execute())
        except RuntimeError as error:
            raise damaged(str(self.path), "its pixels cannot be read") from error
        values = read.astype(np.float32)
        slope, intercept = (
            self._of_each_frame("PixelValueTransformationSequence", keyword, 1)
            for keyword in ("RescaleSlope", "RescaleIntercept")
        )
        if slope is not None and not slope.all():
            raise damaged(str(self.path), "a frame has a RescaleSlope of 0")
        if slope is not None and intercept is not None and self._is_rescaled_by_its_first_frame:
            for frame in np.flatnonzero((slope != slope[0]) | (intercept != intercept[0])):
                values[frame] = (read[frame] - intercept[0]) / slope[0] * slope[frame] + intercept[frame]
        elif (slope is not None or intercept is not None) and values.ndim == 3:
            stored = self._stored().reshape(values.shape)
            values[:] = stored * (1 if slope is None else slope[..., None]) + (
                0 if intercept is None else intercept[..., None]
            )
        return values.mean(axis=3) if values.ndim == 4 else values

    @property
    def _is_rescaled_by_its_first_frame(self) -> bool:
        """As SimpleITK does in a file that keeps to the standard. What it does to any other is not known."""
        name, group = UID(self.tag(CLASS)).name, "PixelValueTransformationSequence"
        shared, own = (
            any(group in each for each in self.header.get(f"{which}FunctionalGroupsSequence") or ())
            for which in ("Shared", "PerFrame")
        )
        return bool(re.search("Enhanced (MR|CT|PET) Image", name)) and not (shared and own)

    def _stored(self) -> NDArray[Any]:
        try:
            return self.header.pixel_array
        except (RuntimeError, ValueError, AttributeError) as error:
            raise damaged(str(self.path), "its frames' slopes are not stated as the standard asks") from error

    def _refuse_cut_short(self) -> None:
        """The reader fills what is missing with zeros, or with whatever the memory held."""
        with suppress(AttributeError, KeyError, TypeError):
            element = self.header.get_item("PixelData", keep_deferred=True)
            length = element.length if isinstance(element, RawDataElement) else len(element.value)
            if not self.header.file_meta.TransferSyntaxUID.is_compressed and length < get_expected_length(self.header):
                raise damaged(str(self.path), "it holds fewer pixels than its header states")
        content = self.path.read_bytes()
        stored = prod(self.reader.GetSize()) * self.reader.GetNumberOfComponents() * int(self.tag(_BITS) or 8) // 8
        for kind in (b"OW\0\0", b"OB\0\0", b""):
            header = b"\xe0\x7f\x10\x00" + kind + (stored + stored % 2).to_bytes(4, "little")
            if (start := content.find(header)) >= 0 and len(content) < start + len(header) + stored:
                raise damaged(str(self.path), "it ends before its last pixel")


def open_dicom(path: Path) -> DicomImage | UID | None:
    """An image; the class of an object without pixels, such as a report; or None if it does not claim to be DICOM."""
    with path.open("rb") as file:
        marked = file.read(132)[128:] == b"DICM"
    if path.name.upper() == "DICOMDIR" or not (marked or path.suffix.lower() in (".dcm", ".ima")):
        return None
    header = None
    # pydicom has no one error for a damaged file, and SimpleITK reads some scanners' faulty headers that it does not.
    with suppress(Exception):
        header = pydicom.dcmread(path, defer_size=2**12, force=True)
    if header is not None and not any(keyword in header for keyword in _PIXELS):
        return _class_without_pixels(path, header)
    reader = sitk.ImageFileReader()
    reader.SetImageIO("GDCMImageIO")
    reader.SetFileName(str(path))
    with suppress(RuntimeError):
        reader.ReadImageInformation()
        if header is not None or reader.GetSize()[2] == 1:
            return DicomImage(path, reader, header or pydicom.Dataset())
    raise damaged(str(path), "its DICOM header cannot be read")


def _class_without_pixels(path: Path, header: pydicom.FileDataset) -> UID:
    """A slice that is cut short has no pixels either. Its class says so, or it ends too soon to have one."""
    with suppress(Exception):
        kind = UID((len(header) and header.file_meta.get("MediaStorageSOPClassUID")) or header.SOPClassUID)
        if kind and "Image Storage" not in kind.name:
            return kind
    raise damaged(str(path), "it ends before its pixels")
