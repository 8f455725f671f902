"""What a user would build without surlon: torch.nn.TransformerEncoder, a model for each landmark, Flower's FedAvg.

The architecture is SurLonFormer's without `patch_statistics`, weight for weight, so it has less to compute than the
default. It is written with care: inputs are prepared once and held on the device, only real scans are encoded, and
attention is torch's fused kernel.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords
from torch import Tensor, nn

from surlon.data.cohort.records import Records
from surlon.features.batches import make_batch
from surlon.features.history import view_count
from surlon.features.patches import Patching
from surlon.features.scaling import Scaling
from surlon.models.networks.sequence import TimeEmbedding
from surlon.study.schema import Study


class StockBatch(NamedTuple):
    patches: Tensor
    """(scans, patches, views · pixels)"""
    present: Tensor
    """(patients, visits)"""
    time: Tensor
    follow_up: Tensor | None
    event: Tensor | None


def stock_batches(
    study: Study, scaling: Scaling, records: Records, landmark: float, size: int, device: str = "cpu"
) -> Iterator[StockBatch]:
    """`records` is a landmark's cohort, with a scan at every visit."""
    visits, study = records.visits_by(landmark), study.with_settings(model={"patch_statistics": False})
    for start in range(0, len(records), size):
        part = np.arange(start, min(start + size, len(records)))
        own = records.take(part, visits[part])
        batch = make_batch(study, scaling, own, np.full((len(own), 1), landmark), visits[part, None], device)
        change = batch.patches - batch.patches[batch.first_scan]
        views = batch.patches, change, change * batch.slope_factor[:, None, None]
        patches = torch.cat([view * gain[0] for view, gain in zip(views, batch.scan_gain, strict=False)], dim=-1)
        outcome = (None if column is None else torch.tensor(column, device=device) for column in (own.time, own.event))
        yield StockBatch(patches, batch.scan_of_visit < len(patches), batch.time, *outcome)


class StockModel(nn.Module):
    def __init__(self, study: Study) -> None:
        super().__init__()
        settings, patching, width = study.model, Patching.of(study), study.model.width

        def encoder(layers: int) -> nn.TransformerEncoder:
            layer = nn.TransformerEncoderLayer(width, settings.heads, 2 * width, 0, "gelu", batch_first=True)
            return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

        self.projection = nn.Linear(view_count(study) * patching.pixels, width, bias=False)
        self.position = nn.Parameter(torch.randn(patching.patches, width))
        self.scan_summary, self.visit_summary = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(width))
        self.vision, self.sequence = encoder(settings.vision_layers), encoder(settings.sequence_layers)
        self.time, self.dropout = TimeEmbedding(study), nn.Dropout(settings.dropout)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1, bias=False))

    def forward(self, batch: StockBatch) -> Tensor:
        tokens = self.projection(batch.patches) + self.position
        scans = self.vision(torch.cat([self.scan_summary.expand(len(tokens), 1, -1), tokens], dim=1))[:, 0]
        visits = self.time(batch.time).index_put((batch.present,), scans, accumulate=True)
        tokens = torch.cat([self.dropout(visits), self.visit_summary.expand(len(visits), 1, -1)], dim=1)
        future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool, device=tokens.device).triu(1)
        summary = self.sequence(tokens, future, nn.functional.pad(~batch.present, (0, 1)), is_causal=True)[:, -1]
        return self.head(self.dropout(summary))[:, 0]


def batch_cox_loss(score: Tensor, time: Tensor, event: Tensor) -> Tensor:
    order = time.argsort(descending=True)
    return ((score[order].logcumsumexp(0) - score[order]) * event[order]).sum() / event.sum().clamp_min(1)


def local_epoch(model: StockModel, weights: ArrayRecord, batches: Sequence[StockBatch], rate: float) -> RecordDict:
    model.load_state_dict(weights.to_torch_state_dict())
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    for batch in batches:
        assert batch.follow_up is not None and batch.event is not None
        optimiser.zero_grad()
        batch_cox_loss(model(batch), batch.follow_up, batch.event).backward()
        optimiser.step()
    patients = MetricRecord({"num-examples": sum(len(batch.present) for batch in batches)})
    return RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": patients})


def fedavg_round(
    model: StockModel, weights: ArrayRecord, sites: Sequence[Sequence[StockBatch]], rate: float = 1e-3
) -> ArrayRecord:
    return aggregate_arrayrecords([local_epoch(model, weights, batches, rate) for batches in sites], "num-examples")
