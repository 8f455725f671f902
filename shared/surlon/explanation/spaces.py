"""Where a prepared scan lies in the patient's own files, and maps as NIfTI images that fit them."""

from collections.abc import Sequence
from dataclasses import dataclass

import nibabel
import numpy as np
from nibabel.processing import resample_from_to
from numpy.typing import NDArray

from surlon.data.scans.cache import ScanCache
from surlon.data.scans.preparing import VisitFiles
from surlon.data.scans.sampling import Matrix, box_of, grid_in
from surlon.data.scans.series import Recipe, Series
from surlon.study.scans import ScanSettings


@dataclass(frozen=True, eq=False)
class Space:
    """The voxels of a volume's file."""

    shape: tuple[int, ...]
    affine: Matrix
    box: Matrix
    """The part of it that the model sees."""
    oriented: bool
    """Whether its header says which side is left."""

    def nifti(self, values: NDArray[np.floating]) -> nibabel.Nifti1Image:
        """`values`, on the prepared scan's grid, on this file's grid. Zero where the model does not look.

        The prepared grid itself is sheared by registration, which ITK and the viewers built on it refuse.
        """
        prepared = nibabel.Nifti1Image(values.astype(np.float32), grid_in(self.box, values.shape))
        image = resample_from_to(prepared, (self.shape, self.affine), order=0, mode="grid-constant")
        image.header.set_xyzt_units("mm")
        return image


def spaces_of(visits: Sequence[VisitFiles], settings: ScanSettings) -> tuple[Space | None, ...]:
    """For each of one patient's visits, in order, its first contrast's space; None for a flat image."""
    series, spaces = Series(Recipe(settings, ScanCache())), list[Space | None]()
    for visit in visits:
        scan = series.locate(visit.paths[0])
        if isinstance(scan, np.ndarray):
            shape = scan.squeeze().shape
            spaces.append(Space(shape, np.eye(4), box_of(np.eye(4), shape), False) if len(shape) == 3 else None)
        else:
            volume, placement = scan
            spaces.append(Space(volume.values.shape, volume.affine, placement.box, volume.oriented))
    return tuple(spaces)
