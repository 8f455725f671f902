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
_GRADIENT_SCALE, _LEAST_ROUGHNESS = 0.25, 0.05


class Widths(NamedTuple):
    """The three runs of a patch's statistics, in order."""

    bands: int
    """Each view of the mean, the gradients and the roughness."""
    levels: int
    """The tails of the scan's values, and the log of their excess over each threshold."""
    changes: int
    """The other views of those, and the tails of the change and of the slope of the pixels themselves."""

    @classmethod
    def of(cls, study: Study) -> Self:
        channels, views = study.scan_channels * study.has_patch_statistics, view_count(study)
        levels = channels * (_TAILS + 2 * len(_THRESHOLDS))
        bands = channels * len(Patching.of(study).bands())
        return cls(views * bands, levels, (views - 1) * (levels + channels * _TAILS))


def patch_statistics(
    patching: Patching, patches: Tensor, means: Tensor, first_scan: Tensor, slope_factor: Tensor, gain: Tensor
) -> Tensor:
    """(S, patches, sum of `Widths`), from the fields of a `Batch`.

    `means` (patches, channels) are what was taken from each patch, in the same units.
    """
    pixels, gain = patches.unflatten(2, (patching.channels, -1)), gain[..., None]
    blurred, means = patching.transformed(pixels, _blur), means - means.mean(0)
    standard = (blurred + means[..., None]) / (1 + means.square().mean(0)[:, None]).sqrt()
    bands, levels = _bands(patching, pixels), torch.cat([_tails(blurred), _log_excess(standard)], dim=-1)
    runs = [[bands], [levels]]
    if len(gain) > 1:
        of_bands, of_levels = bands - bands[first_scan], levels - levels[first_scan]
        of_pixels = _tails(blurred - blurred[first_scan])
        for factor, own in zip((1, slope_factor[:, None, None, None]), gain[1:], strict=True):
            runs[0].append(of_bands * (factor * own))
            runs[1] += [of_levels * (factor * (own > 0)), (of_pixels * (factor * own)).asinh()]
    return torch.cat([part.flatten(2) for run in runs for part in run], dim=-1)


def _bands(patching: Patching, pixels: Tensor) -> Tensor:
    """White noise gives the mean a spread of 1, and the others less. Roughness is a logarithm, near 0 in tissue."""
    basis = patching.smooth_basis().to(pixels)
    signed = pixels @ basis.T
    rest = (pixels - signed @ basis).norm(dim=-1, keepdim=True)
    roughness = 2 + 2 * (rest / patching.pixels**0.5 + _LEAST_ROUGHNESS).log()
    return torch.cat([signed[..., :1], signed[..., 1:] * _GRADIENT_SCALE, roughness], dim=-1)


def _tails(values: Tensor) -> Tensor:
    """The mean, and from it the highest value, the lowest, and the root mean square of each side."""
    mean = values.mean(-1, keepdim=True)
    offsets = values - mean
    sides = [side.norm(dim=-1) / values.shape[-1] ** 0.5 for side in (offsets.clamp_min(0), offsets.clamp_max(0))]
    return torch.stack([mean[..., 0], offsets.amax(-1), offsets.amin(-1), *sides], dim=-1)


def _log_excess(values: Tensor) -> Tensor:
    """The excess adds up over a lesion's pixels, so the change in its log is the lesion's relative growth."""
    excess = [(side - threshold).relu_().mean(-1) for side in (values, -values) for threshold in _THRESHOLDS]
    return (torch.stack(excess, dim=-1) / _LEAST_EXCESS).log1p() / 2


@cache
def _blur(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(ndimage.gaussian_filter1d(np.eye(length), _BLUR), dtype=dtype, device=device)
