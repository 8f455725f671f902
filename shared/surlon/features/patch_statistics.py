"""Statistics of each patch, for a vision encoder that has hundreds of patients to learn from.

A linear projection of a patch's pixels has to learn a lesion anew for each place within the patch. Extremes and
excesses are the same wherever it lies. Each statistic depends on one patch of one scan, and on the same patch of the
patient's first scan, which occlusion relies on.
"""

from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from surlon.features.history import view_count
from surlon.features.patches import Patching
from surlon.study.schema import Study

_THRESHOLDS = (0, 0.5, 1, 1.5, 2, 2.5, 3)
"""In spreads of the whole scan, on either side of its mean."""
_LEAST_EXCESS = 0.01
_TAILS = 5
_BLUR = 0.8
"""In pixels, within each patch. Without it a patch's extremes are those of the noise."""


class Widths(NamedTuple):
    """The three runs of a patch's statistics, in order."""

    means: int
    """The mean and its slope, which white noise gives a spread of 1. They alone are weighed by place."""
    levels: int
    """The tails of the scan's values, and the log of their excess over each threshold."""
    changes: int
    """The other views of those, and the tails of the change and of the slope of the pixels themselves."""

    @classmethod
    def of(cls, study: Study) -> Self:
        channels, views = study.scan_channels * study.has_patch_statistics, view_count(study)
        levels = channels * (_TAILS + 2 * len(_THRESHOLDS))
        return cls(min(views, 2) * channels, levels, (views - 1) * (levels + channels * _TAILS))


def patch_statistics(
    patching: Patching, patches: Tensor, removed: Tensor, first_scan: Tensor, slope_factor: Tensor, gain: Tensor
) -> Tensor:
    """(S, patches, sum of `Widths`), from the fields of a `Batch`.

    `removed` (patches, channels) is the mean that was taken from each patch, in the same units.
    """
    pixels, gain = patches.unflatten(2, (patching.channels, -1)), gain[..., None]
    blurred, usual = patching.transformed(pixels, _blur), removed - removed.mean(0)
    standard = (blurred + usual[..., None]) / (1 + usual.square().mean(0)[:, None]).sqrt()
    mean = pixels.sum(-1, keepdim=True) / patching.pixels**0.5
    levels = torch.cat([_tails(blurred), _log_excess(standard)], dim=-1)
    means, changes = [mean], []
    if len(gain) > 1:
        to_slope = slope_factor[:, None, None, None]
        of_levels, of_pixels = levels - levels[first_scan], _tails(blurred - blurred[first_scan])
        means.append((mean - mean[first_scan]) * (to_slope * gain[-1]))
        for factor, own in zip((1, to_slope), gain[1:], strict=True):
            changes += [of_levels * (factor * (own > 0)), (of_pixels * (factor * own)).asinh()]
    return torch.cat([part.flatten(2) for part in (*means, levels, *changes)], dim=-1)


def _tails(values: Tensor) -> Tensor:
    """The mean, and from it the highest value, the lowest, and the root mean square of each side."""
    mean = values.mean(-1, keepdim=True)
    offsets = values - mean
    sides = [side.norm(dim=-1) / values.shape[-1] ** 0.5 for side in (offsets.clamp_min(0), offsets.clamp_max(0))]
    return torch.stack([mean[..., 0], offsets.amax(-1), offsets.amin(-1), *sides], dim=-1)


def _log_excess(values: Tensor) -> Tensor:
    """The excess adds up over a lesion's pixels, so the change in its log is the lesion's relative growth."""
    # The mean excess is the mean of max(value, threshold), less the threshold. They rise, so that can work in place.
    sums = [side.clamp_min_(at).sum(-1) for side in (values.clone(), -values) for at in _THRESHOLDS]
    excess = torch.stack(sums, dim=-1) / values.shape[-1] - _both_sides(values.dtype, values.device)
    return (excess / _LEAST_EXCESS).log1p() / 2


@cache
def _both_sides(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(2 * _THRESHOLDS, dtype=dtype, device=device)


@cache
def _blur(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(ndimage.gaussian_filter1d(np.eye(length), _BLUR), dtype=dtype, device=device)
