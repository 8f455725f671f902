"""The sequence encoder: a causal Transformer over a patient's visits."""

import torch
from torch import Tensor, nn

from surlon.models.networks.transformer import EncoderLayer
from surlon.study.model import ModelSettings
from surlon.study.schema import Study


class SequenceEncoder(nn.Module):
    """Visits attend to the past only. Each landmark has a summary token that sees itself and the visits up to it.

    No visit attends to a summary token, or a second layer would carry the future back to it.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.summary = nn.Parameter(torch.randn(settings.width))
        self.layers = nn.ModuleList(
            EncoderLayer(settings.width, settings.heads) for _ in range(settings.sequence_layers)
        )

    def forward(self, visits: Tensor, visible: Tensor) -> Tensor:
        """`visits` (B, V, width), of which each landmark sees `visible` (B, L) → (B, L, width)."""
        patients, length, _ = visits.shape
        tokens = torch.cat([visits, self.summary.expand(*visible.shape, -1)], dim=1)
        position = torch.arange(tokens.shape[1], device=visits.device)
        *inner, last = self.layers
        if inner:
            sees = torch.cat([position[:length].expand(patients, -1), visible], dim=1)
            allowed = (position < sees[..., None]) | (position == position[:, None])
            for layer in inner:
                tokens = layer(tokens, tokens, allowed)
        return last(tokens[:, length:], tokens, (position < visible[..., None]) | (position == position[length:, None]))


class TimeEmbedding(nn.Module):
    def __init__(self, study: Study) -> None:
        super().__init__()
        self.projection = nn.Linear(5, study.model.width, bias=False)
        # Irregular times are each patient's own, and at full strength a network learns those before a table's values.
        self.gain = 0.2 if study.summarises and not study.scan_channels else 1

    def forward(self, time: Tensor) -> Tensor:
        """(…) times in units of a typical history → (…, width)."""
        angle = torch.pi * time
        waves = [time.asinh(), angle.sin(), angle.cos(), (2 * angle).sin(), (2 * angle).cos()]
        return self.gain * self.projection(torch.stack(waves, dim=-1))
