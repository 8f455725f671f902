"""What PROMISE-AD makes of some patients: its attributions, its attention and its components."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.devices import chunk_floats
from surlon.data.cohort.records import Records
from surlon.features.batches import Batch, chunks, make_batch
from surlon.features.design import Design
from surlon.features.groups.splines import Splines
from surlon.features.history import view_count
from surlon.features.summaries import input_of_summaries, summaries_of, summary_width
from surlon.features.table import column_names, input_of_columns, table_views, table_width
from surlon.models.ensemble import Ensemble
from surlon.models.fitted import FittedModel
from surlon.models.networks.promise import Promise
from surlon.models.objectives.hazard_mixture import Mixture, exposure_until
from surlon.models.predictor import build_network
from surlon.study.schema import Study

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
    attributions, attention = (
        np.zeros((len(history), view_count(study), len(study.data.inputs))),
        np.zeros(len(every_visit)),
    )
    if columns:
        attributions += _linear_attributions(model, history)
    through_network = columns and is_trained(model)
    for chunk, network, batch in _batches(model, history, at, device):
        if through_network:
            attributions[chunk] += _attributions(model, network, batch)
        with torch.no_grad():
            members = cast(tuple[Promise, ...], network.members)
            shares = np.mean(
                [each.attention(batch, each.encode(batch))[:, 0].cpu().numpy() for each in members], axis=0
            )
        patient, visit = np.nonzero(np.arange(shares.shape[1]) < np.diff(history.offsets)[chunk, None])
        attention[history.offsets[chunk][patient] + visit] = shares[patient, visit]

    change = predictor.scaling.standardise_table(table_views(study, history, every_visit))[:, 1:2]
    outputs = predictor.outputs(study, history, np.full(len(history), at), device)
    mixture = Mixture.of(outputs, study.model.promise.components)
    times = np.full(len(history), at)
    equivalent = model.baseline.equivalent_time(study.prediction, times, history.latest_input_by)
    exposure = exposure_until(study, model.baseline, times, horizons, equivalent)
    hazards = mixture.cumulative_hazards(torch.tensor(exposure))
    return Insight(
        attributions=attributions,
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
) -> Iterator[tuple[NDArray[np.int64], Ensemble, Batch]]:
    study, predictor, visits = model.study, model.predictor, np.diff(history.offsets)
    network = predictor.loaded_network(study, device, torch.float64).requires_grad_(False)
    for chunk in chunks(study, visits, chunk_floats(device) // 2):
        view = np.full((len(chunk), 1), at), visits[chunk, None]
        yield chunk, network, make_batch(study, predictor.scaling, history.take(chunk), *view, device, torch.float64)


def _attributions(model: FittedModel, network: Ensemble, batch: Batch) -> Floats:
    """(B, views, inputs) the network's, along the straight path from average values that never change.

    Scans stay as they are. An input's summaries and its spline count towards its level.
    """
    from captum.attr import IntegratedGradients

    study, width = model.study, batch.table.shape[2]

    def score(values: Tensor) -> Tensor:
        return network(batch._replace(table=values[..., :width], summaries=values[..., width:]))[:, 0]

    values = torch.cat([batch.table, batch.summaries], dim=2)
    found = IntegratedGradients(score).attribute(values, n_steps=_PATH_POINTS, internal_batch_size=len(values))
    return _by_input(study, *np.split(found.sum(1).detach().cpu().numpy(), [width], axis=1))


def _linear_attributions(model: FittedModel, history: Records) -> Floats:
    """(n, views, inputs) each term of the linear score, from the same starting point."""
    study, scaling, latest = model.study, model.predictor.scaling, history.offsets[1:] - 1
    terms = np.zeros((len(history), table_width(study))), np.zeros((len(history), summary_width(study)))
    design, places = Design(study, scaling), (np.ones(table_width(study), bool), summaries_of(study, scaling).scored)
    weights = model.predictor.linear * scaling.feature_gain
    for group, own, place in zip(design.groups[: 1 + study.summarises], terms, places, strict=False):
        own[:, place] = group.values(history, None, latest) * weights[design.spans[group.name]]
    if scaling.splines:
        splines, span = Splines(study, scaling), design.spans[Splines.name]
        at_means = replace(history, numeric=history.numeric * np.nan)
        own = splines.values(history, None, latest) - splines.values(at_means, None, latest)
        np.add.at(terms[0].T, design.of_columns("input")[span], (own * weights[span]).T)
    return _by_input(study, *terms)


def _by_input(study: Study, table: Floats, summaries: Floats) -> Floats:
    inputs = np.eye(len(study.data.inputs))
    found = table.reshape(len(table), view_count(study), -1) @ inputs[input_of_columns(study)]
    found[:, 0] += summaries @ inputs[input_of_summaries(study)]
    return found
