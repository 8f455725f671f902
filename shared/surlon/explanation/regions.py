"""The regions that are masked in turn: the model's patches, or equal parts of them."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from surlon.features.patches import Patching


@dataclass(frozen=True, eq=False)
class Regions:
    """Boxes that tile a scan. None crosses a patch's edge, so a mask alters one patch alone."""

    labels: NDArray[np.int64]
    """(*size) each pixel's region."""
    patch: NDArray[np.int64]
    """(regions,) the patch that each lies in."""
    part: NDArray[np.int64]
    """(regions,) which part of its patch each is."""

    @classmethod
    def of(cls, patching: Patching, detail: int) -> Self:
        """Each patch in `detail` parts along each axis, or in single pixels if it has fewer."""
        pixels, cuts = np.indices(patching.size), [min(detail, length) for length in patching.patch]
        patch = [along // length for along, length in zip(pixels, patching.patch, strict=True)]
        part = [along % length * n // length for along, length, n in zip(pixels, patching.patch, cuts, strict=True)]
        present, labels = np.unique(np.ravel_multi_index((*patch, *part), (*patching.grid, *cuts)), return_inverse=True)
        return cls(labels.reshape(patching.size), *np.divmod(present, prod(cuts)))

    @cached_property
    def boxes(self) -> list[tuple[slice, ...]]:
        return ndimage.find_objects(self.labels + 1)

    def __len__(self) -> int:
        return len(self.patch)
