"""The loss of a mixture of hazards. It is a sum over patients, so its value and its gradient take one trip."""

from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from surlon.features.site_inputs import rows_of
from surlon.features.workspace import Workspace
from surlon.models.kinds import kind_of
from surlon.models.promise.losses import Outcomes, survival_loss, total_loss
from surlon.models.promise.mixture import Mixture
from surlon.questions.base import Question
from surlon.questions.cox import Stratum, fits_in_memory
from surlon.questions.scorers import ModelScorer, back_propagate
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline


def row_outcomes(site: Workspace, baseline: Baseline) -> Outcomes:
    def build() -> Outcomes:
        rows, (time, event) = rows_of(site), site.records.outcome
        return Outcomes.of(site.study, baseline, rows.landmark, time[rows.patient], event[rows.patient])

    return site.keep("outcomes", baseline.contents(), build)


class MixtureLoss(Question):
    """Each stratum's loss, then with `gradient` the gradient of each that is not for validation.

    Validation patients get the survival likelihood alone: unlike the other terms, it is lowest for the true risk.
    """

    reveals: ClassVar[str] = "the model's loss, and its gradient in the model's weights, summed over patients"
    wide: ClassVar[bool] = True

    scorer: ModelScorer
    baseline: Baseline
    strata: tuple[Stratum, ...] = Field(min_length=1)
    gradient: bool

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return super().applies_to(study) and kind_of(study).mixture

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(self.strata) + sum(map(self._trains, self.strata)) * self.scorer.shape[1],)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        losses, gradients = zip(*(self._loss_and_gradient(site, stratum) for stratum in self.strata), strict=True)
        return torch.cat([torch.stack(losses), *gradients]).cpu().numpy()

    def _trains(self, stratum: Stratum) -> bool:
        return self.gradient and not stratum.selection.validation

    def _loss_and_gradient(self, site: Workspace, stratum: Stratum) -> tuple[Tensor, Tensor]:
        selection, settings, trains = stratum.selection, site.study.model.promise, self._trains(stratum)
        gradient = torch.zeros(self.scorer.shape[1] * trains, dtype=torch.float64, device=site.device)
        if not (site.cohort(selection) & stratum.landmarks_used.astype(bool)).any():
            return gradient.new_zeros(()), gradient
        parameters = self.scorer.parameters(site, 0)
        keep = trains and fits_in_memory(site, self.scorer, selection, holder=gradient)
        with torch.set_grad_enabled(keep):
            passes = list(self.scorer.outputs(site, selection))

        # Ranking and balance couple patients across chunks, so the loss is taken on all their outputs at once.
        rows, outputs = (torch.cat(parts).detach() for parts in zip(*passes, strict=True))
        outputs.requires_grad_(trains)
        used = stratum.place(site).cell[rows] < stratum.size
        mixture = Mixture.of(outputs[used], settings.components)
        outcomes = row_outcomes(site, self.baseline).take(rows[used])
        if selection.validation:
            return survival_loss(mixture, outcomes).sum(), gradient
        loss = total_loss(settings, mixture, outcomes)
        if trains:
            derivatives = torch.autograd.grad(loss, outputs)[0].split([len(scored.rows) for scored in passes])
            attached = passes if keep else self.scorer.outputs(site, selection)
            for scored, derivative in zip(attached, derivatives, strict=True):
                gradient += back_propagate(scored, parameters, derivative)
        return loss.detach(), gradient
