"""A site's patients as batches for a network, prepared once and kept warm."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.devices import chunk_floats, may_keep, prefetched
from surlon.data.cohort.roles import INNER_FOLDS, Selection
from surlon.features.batches import Batch, chunks, floats_per_visit, make_batch
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace

_CHUNKS_WORTH_SPLITTING = 4
"""From here on, leaving a fold out saves more than a pass for each of the other folds costs."""


@dataclass(frozen=True, eq=False)
class Chunk:
    batch: Batch
    in_cohort: Tensor
    """(B, L)"""
    rows: Tensor
    """The row of each true entry of `in_cohort`."""


def pass_floats(site: Workspace, selection: Selection) -> int:
    """Roughly what the selected patients hold in memory between a forward and a backward pass."""
    return site.keep(
        ("pass floats", selection), None, lambda: len(site.selected_visits(selection)) * floats_per_visit(site.study)
    )


def prepared_chunks(site: Workspace, scaling: Scaling, selection: Selection) -> Iterator[Chunk]:
    """The selected patients, a chunk at a time. An ensemble's members share chunks, and skip their own fold."""
    selection = selection.replace(cause=None)
    if selection.inner is None or selection.validation:
        return _kept_chunks(site, scaling, selection)
    whole = selection.replace(inner=None)
    if pass_floats(site, whole) >= _CHUNKS_WORTH_SPLITTING * chunk_floats(site.device):
        folds = (whole.replace(inner=fold, validation=True) for fold in range(INNER_FOLDS) if fold != selection.inner)
        return chain.from_iterable(_kept_chunks(site, scaling, fold) for fold in folds)
    return (narrowed(site, chunk, selection) for chunk in _kept_chunks(site, scaling, whole))


def narrowed(site: Workspace, chunk: Chunk, selection: Selection) -> Chunk:
    """The same batch, without the rows of the inner fold that `selection` leaves out."""
    if selection.inner is None:
        return chunk

    def selected() -> Tensor:
        return torch.tensor(site.is_selected(selection), device=site.device)

    own = site.keep_for("selected", selection, selected)[chunk.rows]
    return Chunk(chunk.batch, chunk.in_cohort.masked_scatter(chunk.in_cohort, own), chunk.rows[own])


def _kept_chunks(site: Workspace, scaling: Scaling, selection: Selection) -> Iterator[Chunk]:
    """Chunks are kept while the allowance lasts, and rebuilt past it."""
    rows = site.rows
    plans: dict[Selection, list[Chunk | NDArray[np.int64]]]
    plans = site.keep("chunks", scaling.contents(), dict)
    if selection not in plans:
        patients = np.flatnonzero(site.cohort(selection).any(axis=1))
        groups = chunks(site.study, rows.visible[patients].max(axis=1), chunk_floats(site.device))
        plans[selection] = [patients[group] for group in groups]
    plan = plans[selection]

    def prepared(index: int) -> Chunk:
        patients = plan[index]
        if isinstance(patients, Chunk):
            return patients
        visible, in_cohort = rows.visible[patients], site.at_risk[patients]
        at = np.broadcast_to(site.study.prediction.starts, visible.shape)
        history = site.records.take(patients, visible.max(axis=1))
        chunk = Chunk(
            make_batch(site.study, scaling, history, at, visible, site.device),
            torch.tensor(in_cohort, device=site.device),
            torch.tensor(rows.number[patients][in_cohort], device=site.device),
        )
        if may_keep(chunk, chunk.batch.floats, site.device):
            plan[index] = chunk
        return chunk

    upcoming = map(prepared, range(len(plan)))
    return upcoming if all(isinstance(entry, Chunk) for entry in plan) else prefetched(upcoming, site.device)
