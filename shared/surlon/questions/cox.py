"""The two trips of the pooled Cox likelihood."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor

from surlon.core.bundle import Array, Bundle
from surlon.core.devices import may_keep
from surlon.data.cohort.roles import Selection
from surlon.features.batches import floats_per_visit
from surlon.features.design import feature_groups
from surlon.features.site_inputs import rows_of, selected_visits
from surlon.features.workspace import Workspace
from surlon.models.kinds import kind_of
from surlon.questions.base import Question
from surlon.questions.scorers import LinearScorer, Scored, Scorer, back_propagate
from surlon.study.schema import Study
from surlon.survival.grid import on_grid


class Placement(NamedTuple):
    cell: Tensor
    """(rows,) landmark · cells + cell, or one past the last for a row that is in no cell."""
    event: Tensor
    """(rows, 1)"""


class Stratum(Bundle):
    """A selection of patients, and the cells in which their scores are summed."""

    selection: Selection
    cell_edges: Array
    landmarks_used: Array

    @property
    def size(self) -> int:
        return len(self.landmarks_used) * len(self.cell_edges)

    def place(self, site: Workspace) -> Placement:
        def build() -> Placement:
            rows, (time, event) = rows_of(site), site.records.outcome
            cell, event = on_grid(self.cell_edges, time[rows.patient], event[rows.patient])
            used = self.landmarks_used.astype(bool)[rows.landmark]
            cell = np.where(used, rows.landmark * len(self.cell_edges) + cell, self.size)
            event_flag = torch.tensor(event & used, dtype=torch.float64, device=site.device)
            return Placement(torch.tensor(cell, device=site.device), event_flag[:, None])

        return site.keep(("placement", self.selection), self.contents(), build)


@dataclass
class _ForwardPass:
    parameters: list[Tensor]
    chunks: list[Scored] = field(default_factory=list)


def _forward_passes(site: Workspace, scorer: Scorer) -> dict[Hashable, _ForwardPass]:
    """Those kept from the first trip for the second."""
    return site.keep("forward passes", scorer.contents(), dict)


def fits_in_memory(site: Workspace, scorer: Scorer, selection: Selection, holder: object) -> bool:
    """Whether a forward pass can be kept for its backward pass. Its memory counts until `holder` is dropped."""
    if isinstance(scorer, LinearScorer):
        return True
    visits = site.keep(("visits", selection), None, lambda: len(selected_visits(site, selection)))
    return may_keep(holder, visits * floats_per_visit(site.study), site.device)


class RiskSums(Question):
    reveals: ClassVar[str] = (
        "sums of exp(risk score) over groups of patients whose follow-up ends at about the same time, "
        "and the sum of the scores of those who had the event"
    )
    wide: ClassVar[bool] = True

    scorer: Scorer
    strata: tuple[Stratum, ...] = Field(min_length=1)
    gradient_follows: bool = False

    def shape(self, study: Study) -> tuple[int, ...]:
        return self.scorer.shape[0], sum(stratum.size + 1 for stratum in self.strata)

    @staticmethod
    def split(
        sums: NDArray[np.float64], strata: Sequence[Stratum]
    ) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """For each stratum: Σ exp(r), shaped (members, landmarks, cells), and Σ δ·r, shaped (members,)."""
        parts = np.split(sums, np.cumsum([stratum.size + 1 for stratum in strata])[:-1], axis=1)
        for stratum, part in zip(strata, parts, strict=True):
            yield part[:, :-1].reshape(len(part), len(stratum.landmarks_used), len(stratum.cell_edges)), part[:, -1]

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        kept = _forward_passes(site, self.scorer)
        return torch.cat([self._sums(site, index, kept) for index in range(len(self.strata))]).T.cpu().numpy()

    def _sums(self, site: Workspace, index: int, kept: dict[Hashable, _ForwardPass]) -> Tensor:
        stratum = self.strata[index]
        selection = stratum.selection
        sums = torch.zeros(stratum.size + 1, self.scorer.shape[0], dtype=torch.float64, device=site.device)
        if not stratum.size:
            return sums
        forward = _ForwardPass(self.scorer.parameters(site, index))
        wanted = self.gradient_follows and not selection.validation
        keep = wanted and fits_in_memory(site, self.scorer, selection, holder=forward)
        with torch.set_grad_enabled(keep):
            forward.chunks.extend(self.scorer.score(site, selection, forward.parameters))
        if keep:
            kept[index, selection] = forward
        if forward.chunks:
            rows, scores = (torch.cat(parts).detach() for parts in zip(*forward.chunks, strict=True))
            placement = stratum.place(site)
            sums.index_add_(0, placement.cell[rows], scores.exp())
            sums[-1] = (placement.event[rows] * scores).sum(0)
        return sums


class CoxGradient(Question):
    reveals: ClassVar[str] = "the gradient of the loss in the model's weights, summed over patients"

    scorer: Scorer
    strata: tuple[Stratum, ...] = Field(min_length=1)
    cell_hazards: tuple[Array, ...]
    """For each stratum, (members, landmarks, cells)."""

    @model_validator(mode="after")
    def _one_hazard_for_each_cell(self) -> Self:
        if [hazard.size for hazard in self.cell_hazards] != [self.scorer.shape[0] * s.size for s in self.strata]:
            raise ValueError("the hazards do not match the cells")
        return self

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        if study.training.strategy == "exact":
            needed = study.model.linear_path or not kind_of(study).mixture
        else:
            # One pooled gradient weighs the groups of features against each other.
            needed = len(set(feature_groups(study))) > 1
        return super().applies_to(study) and needed

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(self.strata), *self.scorer.shape

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        kept, members = _forward_passes(site, self.scorer), self.scorer.shape[0]
        gradient = torch.zeros(self.shape(site.study), dtype=torch.float64, device=site.device)
        for index, (stratum, cell_hazard) in enumerate(zip(self.strata, self.cell_hazards, strict=True)):
            if not stratum.size:
                continue
            placement = stratum.place(site)
            hazard = torch.tensor(
                np.vstack([cell_hazard.reshape(members, -1).T, np.zeros(members)]), device=site.device
            )
            passes: Sequence[Scored] | Iterator[Scored]
            if forward := kept.pop((index, stratum.selection), None):
                parameters, passes = forward.parameters, forward.chunks
            else:
                parameters = self.scorer.parameters(site, index)
                passes = self.scorer.score(site, stratum.selection, parameters)
            for scored in passes:
                derivative = scored.scores.detach().exp() * hazard[placement.cell[scored.rows]]
                derivative -= placement.event[scored.rows]
                gradient[index] += back_propagate(scored, parameters, derivative).view(members, -1)
        return gradient.cpu().numpy()
