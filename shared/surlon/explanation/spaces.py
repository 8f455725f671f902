"""Where a prepared scan lies in the patient's own files: their anatomy, and maps as NIfTI images that fit it."""

from collections.abc import Sequence
from dataclasses import dataclass

import nibabel
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from surlon.data.scans.cache import ScanCache
from surlon.data.scans.morphometry.atlas import atlas
from surlon.data.scans.preparing import VisitFiles
from surlon.data.scans.sampling import Matrix, Sampler, grid_in, lengths, scaling
from surlon.data.scans.series import Recipe, Series
from surlon.data.scans.volumes import Volume, as_picture
from surlon.study.scans import ScanSettings

_PIXELS_ACROSS = 256


@dataclass(frozen=True, eq=False)
class Space:
    """The voxels of a volume's file."""

    scan: Sampler
    box: Matrix
    """The part of it that the model sees."""
    brain_only: bool = False

    @property
    def oriented(self) -> bool:
        """Whether its header says which side is left."""
        return self.scan.volume.oriented

    def nifti(self, values: NDArray[np.floating], *, smooth: bool) -> nibabel.Nifti1Image:
        """`values`, on the prepared scan's grid, on this file's grid. Zero where the model does not look.

        The prepared grid itself is sheared by registration, which ITK and the viewers built on it refuse.
        """
        volume = self.scan.volume
        image = nibabel.Nifti1Image(self._on(values, volume.affine, volume.values.shape, smooth), volume.affine)
        image.header.set_xyzt_units("mm")
        return image

    def plane(
        self, values: NDArray[np.floating], axis: int, position: float, *, smooth: bool
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The patient's own scan and `values` in one cut of the box, as pictures. `position` is from 0 to 1."""
        shape = np.ceil(lengths(self.box) / lengths(self.box).max() * _PIXELS_ACROSS).astype(int).tolist()
        shape[axis] = 1
        grid = grid_in(self.box @ scaling(1, np.eye(3)[axis] * (position - 0.5)), shape)
        cuts = self.scan.on(grid, shape), self._on(values, grid, shape, smooth)
        return as_picture(cuts[0].squeeze(axis)), as_picture(cuts[1].squeeze(axis))

    def looked_at(self, grid: Matrix, shape: Sequence[int]) -> NDArray[np.bool_] | bool:
        return atlas().mask.on(np.linalg.inv(self.box) @ grid, shape) > 0.5 if self.brain_only else True

    def _on(
        self, values: NDArray[np.floating], grid: Matrix, shape: Sequence[int], smooth: bool
    ) -> NDArray[np.float32]:
        into = np.linalg.inv(grid_in(self.box, values.shape)) @ grid
        found = ndimage.affine_transform(
            values.astype(np.float32), into, output_shape=tuple(shape), order=int(smooth), mode="grid-constant"
        )
        return found * self.looked_at(grid, shape)


def spaces_of(visits: Sequence[VisitFiles], settings: ScanSettings) -> tuple[Space | None, ...]:
    """For each of one patient's visits, in order, its first contrast's space; None for a flat image."""
    series, spaces = Series(Recipe(settings, ScanCache())), list[Space | None]()
    for visit in visits if settings.prepared_as != "pictures" else ():
        found = series.locate(visit.paths[0])
        if not isinstance(found, np.ndarray):
            spaces.append(Space(Sampler(found[0]), found[1].box, settings.brain_only))
        elif found.squeeze().ndim == 3:
            plain = Sampler(Volume(found.squeeze(), np.eye(4), oriented=False))
            spaces.append(Space(plain, plain.box))
        else:
            spaces.append(None)
    return tuple(spaces) or (None,) * len(visits)
