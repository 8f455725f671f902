"""What PROMISE-AD makes of some patients: its attributions, its attention and its components."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.devices import chunk_floats
from surlon.data.cohort.records import Records
from surlon.features.batches import Batch, chunks, make_batch
from surlon.features.history import view_count
from surlon.features.table import column_names, table_views
from surlon.models.fitted import FittedModel
from surlon.models.networks.promise import Promise
from surlon.models.objectives.hazard_mixture import Floats, Mixture, exposure_until
from surlon.models.predictor import build_network

_PATH_POINTS = 16


class Insight(NamedTuple):
    """About n patients and their v visits."""

    attributions: Floats
    """(n, views, inputs) integrated gradients of the score, summed over the visits and over a category's levels."""
    attention: Floats
    """(v,) each visit's share of its patient's attention-pooled view."""
    change: Floats
    """(v,) the root mean square of the standardised changes since each column's first value."""
    weights: Floats
    """(n, components)"""
    risks: Floats
    """(n, components, horizons) each component's risk, before calibration."""


def insight(model: FittedModel, history: Records, at: float, horizons: Floats, device: str = "cpu") -> Insight:
    """`history` holds no visit after `at`."""
    study, predictor = model.study, model.predictor
    columns, every_visit = len(column_names(study)), np.arange(len(history.owner))
    by_column, attention = np.zeros((len(history), view_count(study), columns)), np.zeros(len(every_visit))
    for chunk, network, batch in _batches(model, history, at, device):
        if columns:
            by_column[chunk] = _attributions(model, network, batch).reshape(len(chunk), -1, columns)
        with torch.no_grad():
            shares = network.attention(batch, network.encode(batch))[:, 0].cpu().numpy()
        patient, visit = np.nonzero(np.arange(shares.shape[1]) < np.diff(history.offsets)[chunk, None])
        attention[history.offsets[chunk][patient] + visit] = shares[patient, visit]

    levels = [1] * len(study.data.numeric) + [len(levels) - 1 for levels in study.data.categorical.values()]
    change = predictor.scaling.standardise_table(table_views(study, history, every_visit))[:, 1:2]
    outputs = predictor.outputs(study, history, np.full(len(history), at), device)
    mixture = Mixture.of(outputs, study.model.promise.components)
    times = np.full(len(history), at)
    equivalent = model.baseline.equivalent_time(study.prediction, times, history.latest_input_by)
    exposure = exposure_until(study, model.baseline, times, horizons, equivalent)
    hazards = mixture.cumulative_hazards(torch.tensor(exposure))
    return Insight(
        attributions=by_column @ np.repeat(np.eye(len(levels)), levels, axis=0),
        attention=attention,
        change=np.sqrt((change**2).sum((1, 2)) / max(columns, 1)),
        weights=mixture.log_weights.exp().numpy(),
        risks=-torch.expm1(-hazards).mT.numpy(),
    )


def is_trained(model: FittedModel) -> bool:
    """Whether the network has left its start, at which attention is even and the components are alike."""
    weights, first = model.predictor.network, build_network(model.study, model.predictor.smoothness).vector()
    return weights is not None and not np.array_equal(weights, first)


def _batches(
    model: FittedModel, history: Records, at: float, device: str
) -> Iterator[tuple[NDArray[np.int64], Promise, Batch]]:
    study, predictor, visits = model.study, model.predictor, np.diff(history.offsets)
    network = predictor.loaded_network(study, device, torch.float64).requires_grad_(False)
    assert isinstance(network, Promise)
    for chunk in chunks(study, visits, chunk_floats(device) // 2):
        view = np.full((len(chunk), 1), at), visits[chunk, None]
        yield chunk, network, make_batch(study, predictor.scaling, history.take(chunk), *view, device, torch.float64)


def _attributions(model: FittedModel, network: Promise, batch: Batch) -> Floats:
    """(B, views · columns) along the straight path from average values that never change. Scans stay as they are."""
    from captum.attr import IntegratedGradients

    predictor, features = model.predictor, batch.table.shape[2]
    linear = (predictor.linear * predictor.scaling.feature_gain)[:features]
    weights = batch.table.new_tensor(linear) if len(linear) else batch.table.new_zeros(features)

    def score(table: Tensor) -> Tensor:
        latest = table.take_along_dim(batch.visible[..., None] - 1, dim=1)
        return (latest @ weights + network(batch._replace(table=table)))[:, 0]

    # An untrained network adds nothing, and a linear score has one gradient along the whole path.
    points = _PATH_POINTS if is_trained(model) else 1
    found = IntegratedGradients(score).attribute(batch.table, n_steps=points, internal_batch_size=len(batch.table))
    return found.sum(1).detach().cpu().numpy()
