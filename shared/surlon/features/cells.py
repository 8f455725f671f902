"""The cells of time in which patients' scores are summed, and each row's place among them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.roles import Selection
from surlon.features.workspace import Workspace
from surlon.study.schema import Study
from surlon.survival.cox import RiskSets


def count_columns(study: Study) -> int:
    return 5 if study.data.has_competing or study.data.entry else 3


def follow_up_counts(site: Workspace, edges: NDArray[np.float64], selection: Selection) -> NDArray[np.float64]:
    """(landmarks, intervals, 3) events, all exits, and those of patients who differ at the next landmark.

    A study with competing events or delayed entry has two more: the competing events, and the patients who enter after
    the landmark, in the first interval that they are at risk in.
    """
    starts, visible = site.study.prediction.starts, site.rows.visible
    chosen, outcome = site.chosen(selection)[:, None], site.records.outcome.of(selection.cause)
    cohort = site.at_risk & chosen
    last, event = site.keep(("on the grid", selection.cause), edges.tobytes(), lambda: outcome.on_grid(edges))
    differs = np.diff(visible, axis=1, append=visible[:, -1:]) != 0
    columns = {0: (cohort & event[:, None], last), 1: (cohort, last), 2: (differs & chosen, last)}
    if outcome.competing is not None:
        columns[3] = cohort & outcome.of("competing").on_grid(edges)[1][:, None], last
    if outcome.entry is not None:
        late = np.column_stack([outcome.enters_after(start) for start in starts])
        columns[4] = cohort & late, np.minimum(outcome.first_interval(edges), last)
    counts = np.zeros((len(starts) * len(edges), count_columns(site.study)))
    for column, (members, interval) in columns.items():
        counts[:, column] = np.concatenate([np.bincount(interval, own, len(edges)) for own in members.T])
    return counts.reshape(len(starts), len(edges), -1)


@dataclass(frozen=True, eq=False)
class Placement:
    """Each row is in the cell in which its follow-up ends."""

    cells: int
    cell: Tensor
    """(rows,) landmark · cells + cell, or one past the last for a row that is in no cell."""
    event: Tensor
    """(rows, 1)"""

    def risk_sums(self, rows: Tensor, scores: Tensor) -> Tensor:
        """(cells + 1, members) each cell's sum of exp(r), then Σ δ·r."""
        return torch.cat([self._sums(rows, scores.exp()), (self.event[rows] * scores).sum(0, keepdim=True)])

    def hazards(self, cell_hazard: Tensor) -> Tensor:
        """(rows, members) the hazard that each row is exposed to, from `CoxFit.cell_hazard` as (cells, members)."""
        return torch.nn.functional.pad(cell_hazard, (0, 0, 0, 1))[self.cell]

    def _sums(self, rows: Tensor, risks: Tensor) -> Tensor:
        return risks.new_zeros(self.cells + 1, risks.shape[1]).index_add_(0, self.cell[rows], risks)[:-1]


@dataclass(frozen=True, eq=False)
class ExposedPlacement(Placement):
    """Each row is in every cell in which it is at risk, as in `TruncatedRiskSets`. `cell` is each interval's."""

    weights: Tensor
    """(landmarks · intervals, 1)"""
    first: Tensor
    after: Tensor
    """(rows,) a row is at risk in the intervals first:after."""

    def hazards(self, cell_hazard: Tensor) -> Tensor:
        cumulative = torch.nn.functional.pad((self.weights * cell_hazard[self.cell]).cumsum(0), (0, 0, 1, 0))
        return cumulative[self.after] - cumulative[self.first]

    def _sums(self, rows: Tensor, risks: Tensor) -> Tensor:
        steps = risks.new_zeros(len(self.cell) + 1, risks.shape[1])
        steps.index_add_(0, self.first[rows], risks).index_add_(0, self.after[rows], risks, alpha=-1)
        at_risk = steps.cumsum(0)[:-1].clamp(min=0)
        return risks.new_zeros(self.cells, risks.shape[1]).index_add_(0, self.cell, self.weights * at_risk)


class Exposure(Bundle):
    """The intervals within the cells, for delayed entry."""

    edges: Array
    weights: Array
    """(landmarks, intervals) `TruncatedRiskSets.weights`."""


class Cells(Bundle):
    """A selection of patients, and the runs of time intervals over which they are summed."""

    selection: Selection
    edges: Array
    landmarks_used: Array
    exposure: Exposure | None = Field(None, exclude_if=lambda value: value is None)

    @classmethod
    def of(cls, selection: Selection, sets: RiskSets) -> Self:
        exposure = None if sets.weights is None else Exposure(edges=sets.edges, weights=sets.weights)
        return cls(selection=selection, edges=sets.cell_edges, landmarks_used=sets.landmarks_used, exposure=exposure)

    @property
    def size(self) -> int:
        return len(self.landmarks_used) * len(self.edges)

    def place(self, site: Workspace) -> Placement:
        return site.keep(("placement", self.selection), self.contents(), lambda: self._placement(site))

    def _placement(self, site: Workspace) -> Placement:
        def on_device(*arrays: NDArray) -> list[Tensor]:
            return [torch.tensor(array, device=site.device) for array in arrays]

        outcome, landmark = site.rows.outcome.of(self.selection.cause), site.rows.landmark
        (cell, event), used = outcome.on_grid(self.edges), self.landmarks_used.astype(bool)[landmark]
        event_flag = (event & used)[:, None].astype(np.float64)
        if (exposure := self.exposure) is None:
            cell = np.where(used, landmark * len(self.edges) + cell, self.size)
            return Placement(self.size, *on_device(cell, event_flag))
        landmarks, intervals = exposure.weights.shape
        cell = np.arange(landmarks)[:, None] * len(self.edges) + np.searchsorted(self.edges, exposure.edges)
        bounds = outcome.first_interval(exposure.edges), outcome.on_grid(exposure.edges)[0] + 1
        first, after = (landmark * intervals + bound * used for bound in bounds)
        return ExposedPlacement(
            self.size, *on_device(cell.ravel(), event_flag, exposure.weights.reshape(-1, 1), first, after)
        )


class NullModel(Bundle):
    """The pooled hazard when every score is zero, against which a feature can be screened."""

    cells: Cells
    hazard: Array
    """(landmarks, cells)"""

    @model_validator(mode="after")
    def _one_hazard_for_each_cell(self) -> Self:
        if self.hazard.size != self.cells.size:
            raise ValueError("the hazards do not match the cells")
        return self

    def events(self, site: Workspace) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """(rows,) expected and observed. Their difference is the martingale residual."""
        placement = self.cells.place(site)
        expected = placement.hazards(placement.event.new_tensor(self.hazard.reshape(-1, 1)))
        return expected.cpu().numpy().ravel(), placement.event.cpu().numpy().ravel()
