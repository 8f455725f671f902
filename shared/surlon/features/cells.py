"""The cells of time in which patients' scores are summed, and each row's place among them."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import model_validator
from torch import Tensor

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.roles import Selection
from surlon.features.workspace import Workspace


class Placement(NamedTuple):
    cell: Tensor
    """(rows,) landmark · cells + cell, or one past the last for a row that is in no cell."""
    event: Tensor
    """(rows, 1)"""


class Cells(Bundle):
    """A selection of patients, and the runs of time intervals over which they are summed."""

    selection: Selection
    edges: Array
    landmarks_used: Array

    @property
    def size(self) -> int:
        return len(self.landmarks_used) * len(self.edges)

    def place(self, site: Workspace) -> Placement:
        def build() -> Placement:
            cell, event = site.rows.outcome.on_grid(self.edges)
            used = self.landmarks_used.astype(bool)[site.rows.landmark]
            cell = np.where(used, site.rows.landmark * len(self.edges) + cell, self.size)
            event_flag = torch.tensor(event & used, dtype=torch.float64, device=site.device)
            return Placement(torch.tensor(cell, device=site.device), event_flag[:, None])

        return site.keep(("placement", self.selection), self.contents(), build)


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
        cell, event = (part.cpu().numpy().ravel() for part in self.cells.place(site))
        return np.append(self.hazard, 0)[cell], event
