"""Ways to pool a scan's patches that learn from fewer patients than attention does."""

from math import log

import torch
from torch import Tensor, nn

from surlon.features.batches import Batch

# Adam moves every weight at one rate, so a factor on a weight sets how fast it learns.
_ROOT_SCALE, _OUTPUT_SCALE = 20, 3
_MEAN_SCALE = 4
"""A mean over many patches is small. Beyond about one over this, asinh damps it."""
_FIRST_SPREAD = 0.01
_LEAST_EXTENT, _USUAL_EXTENT = 0.001, 0.02
_SHARPNESS = 20
_LOGIT_RATE = 0.15
"""Of the exponential prior on a place's logit."""


class PlacePooling(nn.Module):
    """For a signal in a fixed place: each statistic's mean over the patches, under learnt shares for the places.

    There are two sets of shares, so that places can be contrasted. Each is a softmax, which no later layer's gain can
    undo a penalty on. A logit is the square of a weight, so a normal prior on that is a lasso on the logits: most
    places keep the same low share, and a few stand out. Each statistic is one more way to tell patients apart, so
    it should get few.
    """

    root_precision = 2 * _LOGIT_RATE * _ROOT_SCALE**2
    weight_precision = 3.0
    """A stronger prior takes the weight to zero before the head has learnt to read it."""

    def __init__(self, patches: int, statistics: int, width: int) -> None:
        super().__init__()
        self.roots = nn.Parameter(torch.full((2, patches, statistics), 1 / _ROOT_SCALE))
        # The two sets cancel at first, so they add no noise, and their gradients draw them to opposite places.
        weight = torch.randn(width, statistics) * _FIRST_SPREAD
        self.weight = nn.Parameter(torch.cat([weight, -weight], dim=1))

    def forward(self, statistics: Tensor) -> Tensor:
        """(S, patches, statistics) → (S, width)."""
        shares = (_ROOT_SCALE * self.roots).square().softmax(1)
        pooled = torch.einsum("spf,kpf->skf", statistics, shares).flatten(1)
        return nn.functional.linear(_OUTPUT_SCALE * (_MEAN_SCALE * pooled).asinh(), self.weight)


class PeakGrowth(nn.Module):
    """For a thing in any place: the peak of each detector over a scan's patches, and then that peak's views.

    It measures each scan by itself and compares afterwards, so a lesion may cross from one patch into the next.
    """

    def __init__(self, statistics: int, views: int, width: int) -> None:
        super().__init__()
        self.detectors = nn.Linear(statistics, width, bias=False)
        self.mixing = nn.Linear(views * width, width, bias=False)

    def forward(self, statistics: Tensor, batch: Batch) -> Tensor:
        """(S, patches, statistics) → (S, width)."""
        level = peaks(self.detectors(statistics))
        change = level - level.index_select(0, batch.first_scan)
        views = torch.stack([level, change, change * batch.slope_factor[:, None]][: len(batch.scan_gain)], dim=1)
        return self.mixing((views * batch.scan_gain.any(1, keepdim=True)).flatten(1))


class ExtentPooling(nn.Module):
    """For a change that covers several patches, whose size no peak shows: how much of each detector stands out.

    That is the log of the mean square of what lies above the scan's own mean, so a shift of the whole scan drops out.
    """

    def __init__(self, statistics: int, width: int) -> None:
        super().__init__()
        self.detectors = nn.Linear(statistics, width // 2, bias=False)
        self.mixing = nn.Linear(width // 2, width, bias=False)

    def forward(self, statistics: Tensor) -> Tensor:
        """(S, patches, statistics) → (S, width)."""
        found = self.detectors(statistics)
        # Means are taken as sums, whose gradients need no pass over every patch.
        patches = found.shape[1]
        above = (found + found.sum(1, keepdim=True) / -patches).relu_()
        return self.mixing(((above * above).sum(1) / patches).add(_LEAST_EXTENT).div(_USUAL_EXTENT).log())


def peaks(tokens: Tensor) -> Tensor:
    """(S, patches, width) → (S, width) the maximum over the patches.

    It is slightly soft. A hard one's gradient jumps, which lets rounding set two partitions' fits apart.
    """
    # This is `logsumexp`, which takes four times as long over a narrow middle axis.
    highest = nn.functional.max_pool2d(tokens.detach()[:, None].permute(0, 3, 1, 2), (1, tokens.shape[1])).flatten(1)
    scale = _SHARPNESS / log(2)
    return highest + (tokens - highest[:, None]).mul_(scale).exp2_().sum(1).log2() / scale
