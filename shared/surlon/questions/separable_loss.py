"""The loss of a separable objective. It is a sum over patients, so its value and its gradient take one trip."""

from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from surlon.core.devices import to_device
from surlon.features.cells import Cells
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.models.objectives.base import SeparableObjective, objective_of
from surlon.questions.cox import fits_in_memory
from surlon.questions.scorers import ModelScorer, back_propagate
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline


class SeparableLoss(Question):
    """Each selection's loss, then with `gradient` the gradient of each that is not for validation."""

    reveals: ClassVar[str] = "the model's loss, and its gradient in the model's weights, summed over patients"
    wide: ClassVar[bool] = True

    scorer: ModelScorer
    baseline: Baseline
    cells: tuple[Cells, ...] = Field(min_length=1)
    gradient: bool

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return not objective_of(study).proportional

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(self.cells) + sum(map(self._trains, self.cells)) * self.scorer.shape[1],)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        losses, gradients = zip(*(self._loss_and_gradient(site, own) for own in self.cells), strict=True)
        return torch.cat([torch.stack(losses), *gradients]).cpu().numpy()

    def _trains(self, own: Cells) -> bool:
        return self.gradient and not own.selection.validation

    def _loss_and_gradient(self, site: Workspace, own: Cells) -> tuple[Tensor, Tensor]:
        selection, trains = own.selection, self._trains(own)
        gradient = torch.zeros(self.scorer.shape[1] * trains, dtype=torch.float64, device=site.device)
        if not (site.cohort(selection) & own.landmarks_used.astype(bool)).any():
            return gradient.new_zeros(()), gradient
        parameters = self.scorer.parameters(site, 0)
        keep = trains and fits_in_memory(site, self.scorer, selection, holder=gradient)
        with torch.set_grad_enabled(keep):
            passes = list(self.scorer.outputs(site, selection))

        # Some terms may couple patients across chunks, so the loss is taken on all their outputs at once.
        rows, outputs = (torch.cat(parts).detach() for parts in zip(*passes, strict=True))
        outputs.requires_grad_(trains)
        used = own.place(site).cell[rows] < own.size
        objective = objective_of(site.study)(site.study, self.baseline)
        assert isinstance(objective, SeparableObjective)
        of_rows = site.keep(
            "targets", objective.targets_key, lambda: objective.targets(site.rows.landmark, site.rows.outcome)
        )
        chosen = rows[used].cpu()
        targets = tuple(to_device(part[chosen], site.device) for part in of_rows)
        if selection.validation:
            return objective.validation_loss(outputs[used], targets), gradient
        loss = objective.site_loss(outputs[used], targets)
        if trains:
            derivatives = torch.autograd.grad(loss, outputs)[0].split([len(scored.rows) for scored in passes])
            attached = passes if keep else self.scorer.outputs(site, selection)
            for scored, derivative in zip(attached, derivatives, strict=True):
                gradient += back_propagate(scored, parameters, derivative)
        return loss.detach(), gradient
