"""The loss of a separable objective. It is a sum over patients, so its value and its gradient take one trip."""

from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.bundle import Array
from surlon.core.devices import to_device
from surlon.data.cohort.roles import Selection
from surlon.features.cells import NullModel
from surlon.features.question import Question
from surlon.features.scanners import scanners_of
from surlon.features.workspace import Workspace
from surlon.models.network import bound_score
from surlon.models.objectives.full_likelihood import objective_on
from surlon.questions.cox import fits_in_memory
from surlon.questions.scorers import ModelScorer, back_propagate
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline

_MOST_CANDIDATES = 6
_PRIOR_EVENTS = 2
"""Added to a scanner's observed and expected events, so that a few patients' offset does not absorb their risks."""


class Totals(NamedTuple):
    """Over the rows of one selection."""

    loss: float
    excess: float
    """The loss's derivative in the baseline's level: expected less observed events, or 0 if that level is fixed."""
    events: float

    @property
    def mean_loss(self) -> float:
        """For each event, at the level that suits these rows best, so that a constant in the scores is ignored."""
        events, expected = max(self.events, 1), max(self.events + self.excess, 1e-300)
        return (self.loss - self.excess + self.events * np.log(expected / events)) / events


class SeparableLoss(Question):
    """The `Totals` of the training and of the validation patients, then the former's gradient in weights and shift."""

    reveals: ClassVar[str] = "the network's loss, and its gradient in the network's weights, summed over patients"
    wide: ClassVar[bool] = True
    batched: ClassVar[bool] = True

    scorer: ModelScorer
    baseline: Baseline
    shift: Array
    """(the objective's shifts,) for the training patients. Validation patients keep the baseline's own shape."""
    training: Selection | None = None
    validation: Selection | None = None

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.kind.network is not None

    @classmethod
    def quota(cls, study: Study) -> int:
        candidates = max(_MOST_CANDIDATES, 3 * len(study.kind.smoothness))
        return 2 * (candidates + 1) * (study.training.max_steps + 1)

    def check(self, study: Study) -> None:
        if self.training and study.training.strategy != "exact":
            raise ValueError("under this strategy the sites train by themselves")

    def shape(self, study: Study) -> tuple[int, ...]:
        return (2 * len(Totals._fields) + (self.scorer.shape[1] + len(self.shift)) * bool(self.training),)

    @staticmethod
    def split(answer: NDArray[np.float64]) -> tuple[Totals, Totals, NDArray[np.float64]]:
        """The gradient is for each event."""
        training, validation, gradient = np.split(answer, [len(Totals._fields), 2 * len(Totals._fields)])
        return Totals(*training), Totals(*validation), gradient / max(Totals(*training).events, 1)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        answer = torch.zeros(self.shape(site.study), dtype=torch.float64, device=site.device)
        training, validation, gradient = answer.tensor_split([len(Totals._fields), 2 * len(Totals._fields)])
        if self.training and len(site.selected_rows(self.training)):
            training += self._totals(site, self.training, gradient)
        if self.validation and len(site.selected_rows(self.validation)):
            validation += self._totals(site, self.validation, None)
        return answer.cpu().numpy()

    def _offsets(self, site: Workspace, null: NullModel) -> Tensor:
        """(rows,) the log of observed over expected events under the linear score, in the row's scanner.

        The network reads pixels, which are not harmonised. With these it gains nothing by recognising a scanner.
        """
        linear = self.scorer.linear_score(site)

        def build() -> Tensor:
            interval, observed = site.rows.outcome.on_grid(self.baseline.edges)
            hazard = self.baseline.cumulative_hazard[site.rows.landmark, interval]
            expected, offsets = hazard * bound_score(linear).exp().cpu().numpy(), np.zeros(len(hazard))
            for _, rows, training, _ in scanners_of(site, null.cells.selection):
                events = np.array([observed[training].sum(), expected[training].sum()]) + _PRIOR_EVENTS
                offsets[rows] = np.log(events[0] / events[1])
            return to_device(torch.from_numpy(offsets), site.device)

        return site.keep("offsets", (self.scorer.predictor.linear_alone().contents(), self.baseline.contents()), build)

    def _totals(self, site: Workspace, selection: Selection, gradient: Tensor | None) -> Tensor:
        """Adds to `gradient`, if there is one."""
        parameters, objective = self.scorer.parameters(site, 0), objective_on(site.study, self.baseline)
        shift = torch.tensor(self.shift * (gradient is not None), dtype=torch.float64, device=site.device)
        keep = gradient is not None and fits_in_memory(site, self.scorer, selection, holder=shift)
        with torch.set_grad_enabled(keep):
            passes = list(self.scorer.outputs(site, selection))
        # Some terms may couple patients across chunks, so the loss is taken on all their outputs at once.
        rows, outputs = (torch.cat(parts).detach() for parts in zip(*passes, strict=True))
        of_rows = site.keep(
            "targets", objective.targets_key, lambda: objective.targets(site.rows.landmark, site.rows.outcome)
        )
        chosen = rows.cpu()
        if pooled := self.scorer.predictor.scaling.harmonisation:
            outputs[:, 0] += self._offsets(site, pooled.null)[rows]
        targets = tuple(to_device(part[chosen], site.device) for part in of_rows)
        of = objective.validation_loss if gradient is None else objective.site_loss
        loss = of(outputs.requires_grad_(), targets, shift.requires_grad_())
        by_output, by_shift = torch.autograd.grad(loss, (outputs, shift), materialize_grads=True)
        if gradient is not None:
            attached = passes if keep else self.scorer.outputs(site, selection)
            for scored, derivative in zip(attached, by_output.split([len(each.rows) for each in passes]), strict=True):
                gradient[: self.scorer.shape[1]] += back_propagate(scored, parameters, derivative)
            gradient[self.scorer.shape[1] :] += by_shift
        # As in the loss, an event after the baseline's end is censored there.
        events = loss.new_tensor(site.rows.outcome.take(chosen.numpy()).on_grid(self.baseline.edges)[1].sum())
        return torch.stack([loss.detach(), by_shift.sum(), events])
