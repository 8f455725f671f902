"""The two trips of the pooled Cox likelihood."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor

from surlon.core.bundle import Array
from surlon.core.devices import may_keep
from surlon.data.cohort.roles import Selection
from surlon.features.cells import Cells
from surlon.features.chunks import pass_floats
from surlon.features.design import Design
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.questions.scorers import LinearScorer, Scored, Scorer, back_propagate
from surlon.study.schema import Study

NUMBERS_FOR_A_SUM = 4
"""A cell is summed once for so many of the numbers that describe its patients."""
_FEWEST_STEPS, _MOST_STEPS, _STEPS_WITHOUT_SMALL_CELLS = 13, 100, 1000
_BASELINES = 5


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
    return may_keep(holder, pass_floats(site, selection), site.device)


def most_steps(study: Study) -> int:
    """How often a linear fit may sum each cell. With few features, that many steps need larger cells."""
    if study.privacy.min_cell == 1:
        return _STEPS_WITHOUT_SMALL_CELLS
    features = _feature_count(study.model_dump_json(exclude={"scans": {"template_image"}}))
    return int(np.clip(study.privacy.min_cell * features / NUMBERS_FOR_A_SUM, _FEWEST_STEPS, _MOST_STEPS))


@lru_cache(maxsize=16)
def _feature_count(settings: str) -> int:
    """A site needs it for every question, and naming a scan's thousands of columns takes longer than the answer."""
    return len(Design.blank(Study.model_validate_json(settings)).columns)


class _AboutCells(Question):
    scorer: Scorer
    cells: tuple[Cells, ...] = Field(min_length=1)

    @classmethod
    def quota(cls, study: Study) -> int:
        return most_steps(study) * (study.model.baseline == "pooled") + _BASELINES

    def check(self, study: Study) -> None:
        if self.scorer.shape[0] > 1 or len(self.cells) > 1 or self.cells[0].selection.validation:
            raise ValueError("risk sets are summed for one set of weights, over the training patients")


class RiskSums(_AboutCells):
    reveals: ClassVar[str] = (
        "sums of exp(risk score) over groups of patients whose follow-up ends at about the same time, "
        "and the sum of the scores of those who had the event"
    )
    wide: ClassVar[bool] = True

    gradient_follows: bool = False
    """Otherwise only a baseline is wanted, and the events' scores are left out."""

    def shape(self, study: Study) -> tuple[int, ...]:
        return self.scorer.shape[0], sum(own.size + 1 for own in self.cells)

    @staticmethod
    def split(
        sums: NDArray[np.float64], cells: Sequence[Cells]
    ) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """For each selection: Σ exp(r), shaped (members, landmarks, cells), and Σ δ·r, shaped (members,)."""
        parts = np.split(sums, np.cumsum([own.size + 1 for own in cells])[:-1], axis=1)
        for own, part in zip(cells, parts, strict=True):
            yield part[:, :-1].reshape(len(part), len(own.landmarks_used), len(own.edges)), part[:, -1]

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        kept = _forward_passes(site, self.scorer)
        return torch.cat([self._sums(site, index, kept) for index in range(len(self.cells))]).T.cpu().numpy()

    def _sums(self, site: Workspace, index: int, kept: dict[Hashable, _ForwardPass]) -> Tensor:
        own = self.cells[index]
        selection = own.selection
        sums = torch.zeros(own.size + 1, self.scorer.shape[0], dtype=torch.float64, device=site.device)
        if not own.size:
            return sums
        forward = _ForwardPass(self.scorer.parameters(site, index))
        keep = self.gradient_follows and fits_in_memory(site, self.scorer, selection, holder=forward)
        with torch.set_grad_enabled(keep):
            forward.chunks.extend(self.scorer.score(site, index, selection, forward.parameters))
        if keep:
            kept[index, selection] = forward
        if forward.chunks:
            rows, scores = (torch.cat(parts).detach() for parts in zip(*forward.chunks, strict=True))
            sums = own.place(site).risk_sums(rows, scores)
            sums[-1] *= self.gradient_follows
        return sums


class CoxGradient(_AboutCells):
    reveals: ClassVar[str] = "the gradient of the loss in the model's weights, summed over patients"

    cell_hazards: tuple[Array, ...]
    """For each selection, (members, landmarks, cells)."""

    @model_validator(mode="after")
    def _one_hazard_for_each_cell(self) -> Self:
        if [hazard.size for hazard in self.cell_hazards] != [self.scorer.shape[0] * s.size for s in self.cells]:
            raise ValueError("the hazards do not match the cells")
        return self

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.training.strategy == "exact" and study.model.linear_path and study.model.baseline == "pooled"

    def check(self, study: Study) -> None:
        super().check(study)
        if not isinstance(self.scorer, LinearScorer):
            raise ValueError("a network's gradient needs no risk sets")

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(self.cells), *self.scorer.shape

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        kept, members = _forward_passes(site, self.scorer), self.scorer.shape[0]
        gradient = torch.zeros(self.shape(site.study), dtype=torch.float64, device=site.device)
        for index, (own, cell_hazard) in enumerate(zip(self.cells, self.cell_hazards, strict=True)):
            if not own.size:
                continue
            placement = own.place(site)
            hazard = placement.hazards(gradient.new_tensor(cell_hazard.reshape(members, -1).T))
            passes: Sequence[Scored] | Iterator[Scored]
            if forward := kept.pop((index, own.selection), None):
                parameters, passes = forward.parameters, forward.chunks
            else:
                parameters = self.scorer.parameters(site, index)
                passes = self.scorer.score(site, index, own.selection, parameters)
            for scored in passes:
                derivative = scored.scores.detach().exp() * hazard[scored.rows] - placement.event[scored.rows]
                gradient[index] += back_propagate(scored, parameters, derivative).view(members, -1)
        return gradient.cpu().numpy()
