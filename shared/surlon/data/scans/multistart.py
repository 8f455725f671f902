"""`registration = "multistart"`: many starts from a search of the whole scan, narrowed to one from coarse to fine."""

from typing import NamedTuple

import numpy as np

from surlon.data.scans.local_correlation import Blocks, ascend
from surlon.data.scans.sampling import Matrix, Sampler
from surlon.data.scans.starts import likely_starts
from surlon.data.scans.target import Target, smoothed


class _Level(NamedTuple):
    spacing: float
    """Between the points compared, in the target's units."""
    smoothing: float
    block: int
    """Points along the edge of a block."""
    steps: int
    kept: int
    """How many of the best placements go on."""


_LEVELS = (
    _Level(spacing=7, smoothing=6, block=4, steps=20, kept=3),
    _Level(spacing=4.5, smoothing=4, block=4, steps=25, kept=1),
    _Level(spacing=3, smoothing=3, block=6, steps=40, kept=1),
)
# The search misses a brain that is a tenth smaller than it expects. Templates made by averaging are larger than most.
_SIZES = (0.8, 0.89, 0.98)
_BEST_TURNS = 4


def register(target: Target, scan: Sampler, *, rigid: bool) -> Matrix:
    """The map from the target's space to the scan's: rigid within a patient, and affine to a template."""
    placements = [np.eye(4), *likely_starts(target, scan, (1,) if rigid else _SIZES, _BEST_TURNS)]
    for level in _LEVELS:
        blocks = Blocks.of(target, level.spacing, level.smoothing, level.block)
        moving = smoothed(scan, level.smoothing * target.unit)
        found = [ascend(target, blocks, moving, start, rigid=rigid, steps=level.steps) for start in placements]
        placements = [placement for _, placement in sorted(found, key=lambda each: -each[0])[: level.kept]]
    return placements[0]
