"""What weighing the network against the linear score needs: both, on patients whom neither has trained on."""

from itertools import product
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.data.cohort.roles import INNER_FOLDS, Selection
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.models.network import bound_score, with_linear_score
from surlon.models.objectives.full_likelihood import objective_on
from surlon.questions.scorers import LinearScorer, ModelScorer
from surlon.questions.separable_loss import Members, OnABaseline, Totals
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline

FOLD_STEPS = 12
_FARTHEST = 40
STACKING_WEIGHTS = np.linspace(0, 1.5, 5)
"""Those tried, for the linear score and for the network."""
_TOTALS = len(STACKING_WEIGHTS) ** 2 * len(Totals._fields)


class FoldLoss(Question):
    """(selections, 2 + features) a linear score's full likelihood, and its gradient in the level and in the weights."""

    reveals: ClassVar[str] = (
        "the linear score's loss and gradient, summed over the training patients without each fifth of them (an inner "
        "fold) in turn"
    )
    wide: ClassVar[bool] = True

    scorer: LinearScorer
    levels: Array
    """(selections,) added to the log of the baseline."""
    baseline: Baseline
    selections: tuple[Selection, ...] = Field(min_length=1, max_length=INNER_FOLDS)

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.model.linear_path and study.cross_fits

    @classmethod
    def quota(cls, study: Study) -> int:
        return 2 * FOLD_STEPS

    def check(self, study: Study) -> None:
        if self.scorer.weights.shape[:2] != (len(self.selections), 1) or any(s.validation for s in self.selections):
            raise ValueError("it is for one linear score on the patients outside each inner fold")

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(self.selections), 2 + self.scorer.shape[1]

    def compute(self, site: Workspace) -> Floats:
        (hazard, observed), sums = site.rows.events(self.baseline, self.selections[0].cause), []
        for index, selection in enumerate(self.selections):
            features, weights = self.scorer.design(site, index)
            selected = site.is_selected(selection)
            exposure, event = (weights.new_tensor(each * selected) for each in (hazard, observed))
            score = bound_score(features.scores(weights)) + float(self.levels[index])
            if site.study.model.baseline == "site":
                # At the site's own best level, a constant in the scores changes nothing.
                score += (event.sum() / (exposure * score.exp()).sum()).log().nan_to_num().clamp(-_FARTHEST, _FARTHEST)
            expected = exposure * score.exp()
            totals = torch.stack([(expected - event * score).sum(), (expected - event).sum()])
            sums.append(torch.cat([totals, features.sums(expected - event)]))
        return torch.stack(sums).cpu().numpy()


class StackingLoss(OnABaseline):
    """For each inner fold, the `Totals` at each pair of `STACKING_WEIGHTS`, then the moments of all members' scores."""

    reveals: ClassVar[str] = (
        "the loss in each inner fold for a few weights on the linear score and the network, and how their scores agree"
    )

    linear: LinearScorer | None
    members: Members

    @property
    def patients(self) -> Selection:
        return self.members.selections[0].whole

    @classmethod
    def quota(cls, study: Study) -> int:
        return 3

    def check(self, study: Study) -> None:
        selections = self.members.selections
        if not all(each.validation and not each.batch for each in selections) or len(
            {each.inner for each in selections}
        ) < len(selections):
            raise ValueError("it is for each inner fold once")

    def shape(self, study: Study) -> tuple[int, ...]:
        folds = len(self.members.selections)
        return folds, _TOTALS + (1 + 2 * folds) ** 2

    @staticmethod
    def split(answer: Floats) -> tuple[Totals, Floats]:
        """Totals shaped (folds, linear weights, network weights); and each fold's Σ v·vᵀ.

        v is 1, the linear score without each fold, and then each network's score.
        """
        folds, tried = len(answer), len(STACKING_WEIGHTS)
        totals = np.moveaxis(answer[:, :_TOTALS].reshape(folds, tried, tried, -1), -1, 0)
        return Totals(*totals), answer[:, _TOTALS:].reshape(folds, 1 + 2 * folds, -1)

    def compute(self, site: Workspace) -> Floats:
        answer, members = np.zeros(self.shape(site.study)), list(self.scorers(self.members))
        linear = torch.zeros(len(members), len(site.rows.patient), dtype=torch.float64, device=site.device)
        if self.linear:
            designs = [self.linear.design(site, fold) for fold in range(len(members))]
            linear = torch.stack([features.scores(weights) for features, weights in designs])
        for fold, (_, selection, shifts) in enumerate(members):
            if len(site.selected_rows(selection)):
                (rows, *_), networks = zip(*(_outputs(site, scorer, selection) for scorer, *_ in members), strict=True)
                scores = torch.vstack([linear.new_ones(len(rows)), linear[:, rows], *(each[:, 0] for each in networks)])
                totals = self._totals(site, rows, linear[fold], networks[fold], shifts)
                answer[fold] = torch.cat([totals, (scores @ scores.T).flatten()]).cpu().numpy()
        return answer

    def _totals(self, site: Workspace, rows: Tensor, linear: Tensor, network: Tensor, shifts: Floats) -> Tensor:
        objective, (targets, events), totals = objective_on(site.study, self.baseline), self.targets(site, rows), []
        # Each part has the offsets that go with it alone.
        linear = (linear + self.offsets(site, linear))[rows]
        network[:, 0] += self.network_offsets(site)[rows]
        for on_linear, on_network in product(STACKING_WEIGHTS.tolist(), repeat=2):
            shift = network.new_tensor(on_network * shifts).requires_grad_()
            outputs = with_linear_score(on_network * network, on_linear * linear)
            loss = objective.validation_loss(outputs.requires_grad_(), targets, shift)
            (by_shift,) = torch.autograd.grad(loss, shift, materialize_grads=True)
            totals += [loss.detach(), by_shift.sum(), events]
        return torch.stack(totals)


@torch.no_grad()
def _outputs(site: Workspace, scorer: ModelScorer, selection: Selection) -> tuple[Tensor, ...]:
    """The rows, and the network's outputs for them."""
    scorer.parameters(site, 0)
    return tuple(torch.cat(parts) for parts in zip(*scorer.outputs(site, selection), strict=True))
