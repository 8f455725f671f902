"""Scans of unlike forms in one table. Plain intensity takes any form, but prepares each in its own way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surlon.data.scans.errors import ScanError

_THINNER = 4
"""A slab among volumes, or a volume among slabs, differs from them in `depth` by more than this factor."""


class Form(NamedTuple):
    is_volume: bool = False
    """Whether it has a place in space, so that later scans can be aligned to it."""
    depth: float = 0.0
    """Its shortest side as a share of its longest; 0 if it is flat, and 1 for an array whose voxels have no size."""

    def __str__(self) -> str:
        if not self.depth:
            return "one flat image"
        if not self.is_volume:
            return "an array of three axes"
        return f"a volume with a header, {self.depth:.0%} as deep as it is long"


def depth_of(sides: ArrayLike) -> float:
    return float(np.min(sides) / np.max(sides))


def strays(forms: NDArray[np.float64], paths: Sequence[str], *, registered: bool) -> dict[int, ScanError]:
    """Those of `forms`, shaped (scans, 2), that are unlike the middle one. At a tie, the deeper form is the usual.

    Unless volumes are `registered`, an array of three axes is prepared as they are.
    """
    if not len(forms):
        return {}
    is_volume, depth = forms.T
    usual = np.lexsort((depth, is_volume))[len(forms) // 2]
    unlike = (depth > _THINNER * depth[usual]) | (depth * _THINNER < depth[usual])
    unlike |= (is_volume != is_volume[usual]) & registered
    return {
        at: ScanError(
            paths[at],
            "is unlike the table's other scans",
            f": it is {Form(*forms[at])}, and {paths[usual]} is {Form(*forms[usual])}. A model cannot compare the two. "
            "Export all scans in one form: for a trained model, the one that it was trained on.",
        )
        for at in np.flatnonzero(unlike).tolist()
    }
