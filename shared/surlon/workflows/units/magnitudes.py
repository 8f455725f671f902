"""In a private study: a site's own noisy histograms of magnitudes, beside the total of the other sites'.

Both have been released already. So whatever follows from them alone, a refusal too, costs no privacy.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from surlon.core.arrays import Floats
from surlon.features.scaling import lacks_range
from surlon.questions.range_counts import MAGNITUDES
from surlon.study.schema import Study
from surlon.workflows.units.doubt import Doubt, scale_remedy

_SURE = 5.5
"""Standard deviations of noise. Every site looks at some fifty cells of each input, and a false stop holds up all."""
_PLAIN_CELLS = 1.5
"""A cell spans a factor of 4, so this is a factor of 8."""
_MOST_OVERLAP = 0.25


def magnitude_doubts(study: Study, own: Floats, pooled: Floats, noise: float, sites: int) -> Iterator[Doubt]:
    """`own` and `pooled` answer `RangeCounts.first`, and each of the `sites` has added noise with the SD `noise`."""
    names = [name for name, lacks in zip(study.data.numeric, lacks_range(study), strict=False) if lacks]
    here, there = (each[:-1].reshape(-1, len(MAGNITUDES) + 1) / noise for each in (own, pooled - own))
    for name, ours, theirs in zip(names, here, there / np.sqrt(max(sites - 1, 1)), strict=False):
        if not ((cells := _crowded(ours)) and (their_cells := _crowded(theirs))):
            continue
        size, their_size = _centre(ours, cells), _centre(theirs, their_cells)
        # A site that is right finds the other right ones where its own values are.
        overlap = theirs[cells].sum() + np.sqrt(len(cells))
        if abs(size - their_size) >= _PLAIN_CELLS and overlap < _MOST_OVERLAP * theirs[their_cells].sum():
            usual, their_usual = MAGNITUDES[0] * 4 ** (np.array([size, their_size]) - 0.5)
            finding = (
                f"By the noisy counts, '{name}' is very roughly {usual:.1g} here, and {their_usual:.1g} at the other "
                "sites, as if in another unit."
            )
            yield Doubt(name, finding, scale_remedy(name), plain=True)


def _crowded(counts: Floats) -> list[int]:
    """The one to three neighbouring cells that stand out most, if they stand out of the noise."""
    strengths = {width: sliding_window_view(counts, width).sum(1) / np.sqrt(width) for width in (1, 2, 3)}
    width = max(strengths, key=lambda width: strengths[width].max())
    start = int(strengths[width].argmax())
    return list(range(start, start + width)) if strengths[width][start] >= _SURE else []


def _centre(counts: Floats, cells: list[int]) -> float:
    return float(np.average(cells, weights=np.maximum(counts[cells], 0)))
