"""A site's model inputs, prepared once and kept warm."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.devices import chunk_floats, may_keep, prefetched
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.batches import Batch, chunks, make_batch
from surlon.features.design import linear_features
from surlon.features.patches import scan_summaries
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace


@dataclass(frozen=True, eq=False)
class Chunk:
    batch: Batch
    in_cohort: Tensor
    """(B, L)"""
    rows: Tensor
    """The row of each true entry of `in_cohort`."""


class Rows:
    """A site's rows: one for each patient and landmark at which the patient is in the cohort."""

    def __init__(self, site: Workspace) -> None:
        self.patient, self.landmark = np.nonzero(site.at_risk)
        self.number = np.cumsum(site.at_risk).reshape(site.at_risk.shape) - 1
        """(patients, landmarks) the row, where there is one."""
        visits = np.stack([site.records.visits_by(start) for start in site.study.prediction.starts], axis=1)
        self.visible = visits * site.at_risk
        """(patients, landmarks) how many visits the row sees."""
        self.latest_visit = site.records.offsets[self.patient] + visits[site.at_risk] - 1


def rows_of(site: Workspace) -> Rows:
    return site.keep("rows", None, lambda: Rows(site))


def selected_rows(site: Workspace, selection: Selection) -> NDArray[np.int64]:
    return site.keep(("rows", selection), None, lambda: rows_of(site).number[site.cohort(selection)])


def selected_visits(site: Workspace, selection: Selection) -> NDArray[np.int64]:
    """The visits that some landmark's cohort sees."""
    records = site.records
    visible = rows_of(site).visible.max(axis=1) * selection.mask(records, site.study)
    return np.flatnonzero(np.arange(len(records.owner)) < (records.offsets[:-1] + visible)[records.owner])


def seen_summaries(site: Workspace, scaling: Scaling) -> tuple[Records, NDArray[np.float32]]:
    """Every patient's visits as far as a landmark sees them, and their `scan_summaries`."""

    def build() -> tuple[Records, NDArray[np.float32]]:
        seen = site.records.take(np.arange(len(site.records)), np.maximum(rows_of(site).visible.max(axis=1), 1))
        return seen, scan_summaries(site.study, seen, scaling.detail)

    return site.keep("scan summaries", None if scaling.detail is None else scaling.detail.tobytes(), build)


def row_features(site: Workspace, scaling: Scaling) -> Tensor:
    """(rows, features) of the linear score, in float64."""

    def build() -> Tensor:
        rows, (seen, summaries) = rows_of(site), seen_summaries(site, scaling)
        latest = rows.latest_visit + (seen.offsets - site.records.offsets)[rows.patient]
        return torch.from_numpy(linear_features(site.study, scaling, seen, summaries, latest)).to(site.device)

    return site.keep("features", scaling.contents(), build)


def prepared_chunks(site: Workspace, scaling: Scaling, selection: Selection) -> Iterator[Chunk]:
    """The selected patients, a chunk at a time. Chunks are kept while the allowance lasts, and rebuilt past it."""
    rows = rows_of(site)
    plans: dict[Selection, list[Chunk | NDArray[np.int64]]]
    plans = site.keep("chunks", (scaling.contents(), selection.inner), dict)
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
        if may_keep(chunk, chunk.batch.patches.numel() + chunk.batch.table.numel(), site.device):
            plan[index] = chunk
        return chunk

    upcoming = map(prepared, range(len(plan)))
    return upcoming if all(isinstance(entry, Chunk) for entry in plan) else prefetched(upcoming, site.device)
