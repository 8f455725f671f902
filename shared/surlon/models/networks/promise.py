"""PROMISE-AD (arXiv 2604.28055): visit tokens → temporal Transformer → three views, fused → score and mixture."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surlon.features.batches import Batch
from surlon.features.history import view_count
from surlon.features.table import column_names
from surlon.models.network import Network, Priors
from surlon.models.networks.head import LatestInputs, prior_of
from surlon.models.networks.layers import KeyedDropout
from surlon.models.networks.sequence import TimeEmbedding
from surlon.models.networks.transformer import EncoderLayer
from surlon.models.networks.vision import vision_encoder
from surlon.study.schema import Study

# A token has four inputs for each column, most of them noise, and that is where the network would overfit first.
_TOKEN_PENALTY = 6


class Promise(Network):
    """Visits attend to the past only, so each is encoded once and serves every landmark that sees it."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        model, width = study.model, study.model.width
        self.settings = model.promise
        self.visit_dropout, self.summary_dropout = (KeyedDropout(model.dropout, place) for place in (0, 1))
        # Each column's views and whether it was measured, and whether the visit has a scan.
        self.table = nn.Linear(len(column_names(study)) * (view_count(study) + 1) + 1, width)
        self.vision = vision_encoder(study)
        self.time = TimeEmbedding(study) if model.visit_times else None
        self.layers = nn.ModuleList(EncoderLayer(width, model.heads) for _ in range(model.sequence_layers))
        # An encoded visit and its age → its share of the attention. It starts even, so what it shows was learnt.
        self.pooling = nn.Linear(width + 1, 1, bias=False)
        # The views, the time of prediction, the age of the latest visit, and any summaries.
        self.latest = LatestInputs(study) if study.summarises else None
        self.from_visits = len(self.settings.views) * width + 2
        self.fusion = nn.Linear(self.from_visits + (self.latest.width if self.latest else 0), width)
        self.fused_dropout = KeyedDropout(model.dropout * study.summarises, place=2)
        self.has_prior = bool(column_names(study)) and not model.preset
        self.stackable = self.vision is None or model.vision_layers == 1
        self.score = nn.Linear(width, 1)
        self.gate = nn.Linear(width, self.settings.components)
        self.shapes = nn.Linear(width, self.settings.components * (self.settings.periods + 1))
        # Training starts at the linear score with its baseline. The gate stays random, to tell the components apart.
        for layer in (self.pooling, self.score, self.shapes):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch)[..., 0]

    def outputs(self, batch: Batch) -> Tensor:
        """(B, L, outputs) the score, the components' logits, and their shapes: see `Mixture.of`."""
        visits, seen = self.encode(batch), _seen(batch).to(batch.time.dtype)
        latest = (torch.arange(seen.shape[2], device=seen.device) == batch.visible[..., None] - 1).to(seen.dtype)
        shares = {
            "global": seen / batch.visible[..., None],
            "attention": self.attention(batch, visits),
            "latest": latest,
        }
        times = torch.stack([batch.at, (latest * _age(batch)).sum(2)], dim=2).asinh()
        views = torch.cat([*(shares[view] @ visits for view in self.settings.views), times], dim=2)
        views = self.summary_dropout(views, batch)
        if self.latest:
            views = torch.cat([views, self.latest(batch)], dim=2)
        fused = self.fused_dropout(nn.functional.gelu(self.fusion(views)), batch)
        return torch.cat([self.score(fused), self.gate(fused), self.shapes(fused)], dim=2)

    def priors(self, events: float) -> Priors:
        priors: Priors = {} if self.vision is None else {**self.vision.priors()}
        if self.has_prior:
            priors |= prior_of(self.fusion, events, free=0 if self.vision is None else self.from_visits)
            for layer in (self.table, self.score, self.shapes):
                priors |= prior_of(layer, events)
        return priors

    def penalised(self) -> NDArray[Any]:
        factors = [np.full(p.numel(), _TOKEN_PENALTY if p is self.table.weight else 1) for p in self.parameters()]
        return super().penalised() * np.concatenate(factors)

    def encode(self, batch: Batch) -> Tensor:
        """(B, V, width) each visit in the light of the earlier ones."""
        has_scan = (batch.scan_of_visit < len(batch.patches)).to(batch.table.dtype)
        tokens = self.table(torch.cat([batch.table, batch.observed, has_scan[..., None]], dim=2))
        if self.vision is not None:
            tokens = tokens + self.vision(batch)
        if self.time is not None:
            tokens = tokens + self.time(batch.time)
        tokens = self.visit_dropout(tokens, batch)
        position = torch.arange(tokens.shape[1], device=tokens.device)
        for layer in self.layers:
            tokens = layer(tokens, tokens, (position <= position[:, None])[None])
        return tokens

    def attention(self, batch: Batch, visits: Tensor) -> Tensor:
        """(B, L, V) each visit's share of the attention-pooled view, given the encoded `visits`."""
        per_landmark = visits[:, None].expand(-1, batch.at.shape[1], -1, -1)
        logits = self.pooling(torch.cat([per_landmark, _age(batch).asinh()[..., None]], dim=3))[..., 0]
        return logits.masked_fill(~_seen(batch), -torch.inf).softmax(2)


def _seen(batch: Batch) -> Tensor:
    """(B, L, V) whether the landmark sees the visit."""
    return torch.arange(batch.time.shape[1], device=batch.time.device) < batch.visible[..., None]


def _age(batch: Batch) -> Tensor:
    """(B, L, V) the time from the visit to the landmark."""
    return batch.at[..., None] - batch.time[:, None]
