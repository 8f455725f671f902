"""The vision encoder: a Transformer over a scan's patches."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from surlon.features.batches import Batch
from surlon.features.history import view_count
from surlon.features.patch_statistics import Widths
from surlon.features.patches import Patching
from surlon.models.networks import onednn
from surlon.models.networks.pooling import ExtentPooling, PeakGrowth, PlacePooling, peaks
from surlon.models.networks.transformer import EncoderLayer
from surlon.study.schema import Study
from surlon.study.training import TrainingSettings

_PRECISION = 10
"""Of the normal prior on a weight that reads a scan, at the default `network_penalizer`."""
_DEFAULT_PENALIZER = TrainingSettings().network_penalizer


class VisionEncoder(nn.Module):
    """As published: a projection of each patch's `views` and its position, and a summary token that attends to them.

    The projection is learnt in a cosine basis whose components shrink as 1 / (1 + smoothness · frequency²). That is a
    prior for smooth patterns, and any pattern can still be expressed. At smoothness 0 it is a plain projection.
    """

    prior: Tensor

    def __init__(self, study: Study, views: int) -> None:
        super().__init__()
        width, self.patching = study.model.width, Patching.of(study)
        smoothness = study.model.smoothness or 0
        self.register_buffer("prior", 1 / (1 + smoothness * self.patching.squared_frequency()), persistent=False)
        channels = self.patching.channels
        spread = float(views * channels * self.prior.square().sum()) ** -0.5
        self.projection_weight = nn.Parameter(torch.randn(views, width, channels, self.patching.pixels) * spread)
        self.position = nn.Parameter(torch.randn(self.patching.patches, width))
        self.summary = nn.Parameter(torch.randn(width))
        # Kernels are picked by the size of the batch. In bfloat16, one more patient could move everyone's rounding
        # by more than the clipping allows for.
        self.full_precision = study.is_private
        self.layers = nn.ModuleList(EncoderLayer(width, study.model.heads) for _ in range(study.model.vision_layers))

    def forward(self, batch: Batch) -> Tensor:
        """(B, V, width) each visit's scan, encoded; zero for a visit without one."""
        # Only a deep encoder gains, and `vmap`, which a private step runs under, cannot follow that path.
        in_step = len(self.layers) > 1 and not self.full_precision and batch.seed is not None
        if in_step and onednn.gains(self.position.expand(len(batch.patches), -1, -1)):
            return onednn.computed(lambda: self.encode(self.project(batch), batch, onednn.attend), self.parameters())
        return self.encode(self.project(batch), batch)

    def encode(self, tokens: Tensor, batch: Batch, attend: Callable[..., Tensor] | None = None) -> Tensor:
        """The same from `project`'s tokens. Occlusion calls the two apart, to project only what a mask covers."""
        summary, tokens = self.first_summary(tokens, batch), tokens + self.position
        *inner, last = self.layers
        if inner:
            tokens = torch.cat([summary[:, None], tokens], dim=1)
            # These layers are nearly all the work. Everything after them, and every sum, keeps its full precision.
            mixed = not self.full_precision and _gains_from_bfloat16(tokens)
            with torch.autocast("cuda", torch.bfloat16) if mixed else nullcontext():
                for layer in inner:
                    tokens = layer(tokens, tokens, attend=attend)
            summary, tokens = tokens.split([1, len(self.position)], dim=1)
            summary = summary.squeeze(1)
        encoded = last.summarise(summary, tokens)  # type: ignore[operator]
        return nn.functional.pad(encoded, (0, 0, 0, 1))[batch.scan_of_visit]

    def priors(self) -> dict[Tensor, float]:
        """See `Network.priors`."""
        return {}

    def first_summary(self, tokens: Tensor, batch: Batch) -> Tensor:
        """(S, width) the summary token, before it has attended."""
        return self.summary.expand(len(tokens), -1)

    def project(self, batch: Batch) -> Tensor:
        """(S, patches, width) the sum of a projection of each view."""
        weights = self.patching.from_cosines(self.projection_weight * self.prior)
        weights = weights * batch.scan_gain[: len(weights), None, :, None]
        projected = nn.functional.linear(batch.patches, weights.flatten(2).flatten(0, 1))
        if len(weights) == 1:
            return projected
        # The projection is linear, so scans are subtracted as short tokens, not as pixels.
        level, *changes = projected.chunk(len(weights), dim=2)
        change, slope = (view - view.index_select(0, batch.first_scan) for view in changes)
        return torch.addcmul(level + change, slope, batch.slope_factor[:, None, None])


class PoolingVisionEncoder(VisionEncoder):
    """Tokens hold each patch's statistics too, and the summary token starts from the pooled patches.

    Changes reach it through the statistics alone: projected pixel by pixel, their noise lets a network tell its
    training patients apart. The pixels' projection and the positions start at zero, and grow if the outcomes ask.
    """

    def __init__(self, study: Study) -> None:
        super().__init__(study, views=1)
        self.widths, width = Widths.of(study), study.model.width
        self.statistics = nn.Linear(self.widths.levels + self.widths.changes, width, bias=False)
        self.places = PlacePooling(self.patching.patches, self.widths.means, width)
        self.growth = PeakGrowth(self.widths.levels, view_count(study), width)
        self.extent = ExtentPooling(self.widths.changes, width) if self.widths.changes else None
        for weight in (self.projection_weight, self.position, self.summary):
            nn.init.zeros_(weight)

    def priors(self) -> dict[Tensor, float]:
        free = {self.summary, *self.layers.parameters()}
        precisions: dict[Tensor, float] = {weight: _PRECISION for weight in self.parameters() if weight not in free}
        precisions |= {self.places.roots: self.places.root_precision, self.places.weight: self.places.weight_precision}
        return {weight: precision / _DEFAULT_PENALIZER for weight, precision in precisions.items()}

    def first_summary(self, tokens: Tensor, batch: Batch) -> Tensor:
        means, levels, changes = batch.patch_statistics.split(list(self.widths), dim=-1)
        pooled = self.summary + peaks(tokens) + self.places(means) + self.growth(levels, batch)
        return pooled if self.extent is None else pooled + self.extent(changes)

    def project(self, batch: Batch) -> Tensor:
        return super().project(batch) + self.statistics(batch.patch_statistics[..., self.widths.means :])


def vision_encoder(study: Study) -> VisionEncoder | None:
    if not study.scan_channels:
        return None
    return PoolingVisionEncoder(study) if study.has_patch_statistics else VisionEncoder(study, view_count(study))


def _gains_from_bfloat16(tokens: Tensor) -> bool:
    """Asked of the tokens' own GPU: `is_bf16_supported` knows only the current one."""
    return tokens.is_cuda and tokens.dtype == torch.float32 and torch.cuda.get_device_capability(tokens.device)[0] >= 8
