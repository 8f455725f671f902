"""The loss of a separable objective. It is a sum over patients, so its value and its gradient take one trip."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.core.devices import chunk_floats, to_device
from surlon.data.cohort.roles import INNER_FOLDS, Selection
from surlon.features.chunks import narrowed, pass_floats, prepared_chunks
from surlon.features.question import Question
from surlon.features.scanners import scanners_of
from surlon.features.workspace import Workspace
from surlon.models.network import bound_score, with_linear_score
from surlon.models.objectives.base import Targets
from surlon.models.objectives.full_likelihood import objective_on
from surlon.models.predictor import Predictor
from surlon.models.stacked import stacked_outputs
from surlon.questions.cox import fits_in_memory
from surlon.questions.scorers import ModelScorer, Scored, back_propagate
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline

_PRIOR_EVENTS = 2
"""Added to a scanner's observed and expected events, so that a few patients' offset does not absorb their risks."""
_MOST_STACKED_CHUNKS = 2
"""Of memory, for all members together. Beyond it, a pass's fixed cost no longer matters."""


class Totals(NamedTuple):
    """Over the rows of a selection. Each field may hold those of several."""

    loss: Floats
    excess: Floats
    """The loss's derivative in the baseline's level: expected less observed events, or 0 if that level is fixed."""
    events: Floats

    @property
    def profiled(self) -> Floats:
        """The loss at the level that suits the rows best, so that a constant in the scores is ignored."""
        expected = np.maximum(self.events + self.excess, 1e-300)
        return self.loss - self.excess + self.events * np.log(expected / np.maximum(self.events, 1))

    @property
    def mean_loss(self) -> float:
        """For each event, over all the selections."""
        return float(self.profiled.sum() / max(self.events.sum(), 1))


class _Loss(NamedTuple):
    totals: Tensor
    by_output: Tensor
    by_shift: Tensor


class Member(NamedTuple):
    scorer: ModelScorer
    selection: Selection
    shifts: Floats


class Members(Bundle):
    """An ensemble's networks, and the patients that each one scores."""

    weights: Array
    """(members, weights)"""
    shifts: Array
    """(members, the objective's shifts) added to the log of the baseline."""
    selections: tuple[Selection, ...] = Field(min_length=1, max_length=INNER_FOLDS)

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if not len(self.weights) == len(self.shifts) == len(self.selections):
            raise ValueError("the weights do not match the selections")
        return self


class OnABaseline(Question):
    """A question about networks that train without a linear score, on a fitted baseline."""

    wide: ClassVar[bool] = True
    batched: ClassVar[bool] = True

    predictor: Predictor
    """Its weights are not used."""
    baseline: Baseline

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.kind.network is not None

    @property
    @abstractmethod
    def patients(self) -> Selection:
        """All of the model's training patients, with the cause that it is for."""

    def scorers(self, members: Members, seed: int | None = None) -> Iterator[Member]:
        for number, (weights, selection) in enumerate(zip(members.weights, members.selections, strict=True)):
            own = None if seed is None else seed + (number << 20)
            scorer = ModelScorer(predictor=self.predictor.replace(network=weights), dropout_seed=own)
            yield Member(scorer, selection, members.shifts[number])

    def targets(self, site: Workspace, rows: Tensor) -> tuple[Targets, Tensor]:
        """Those of `rows`, and their number of events. As in the loss, one after the baseline's end is censored."""

        def build() -> Targets:
            events = torch.tensor(site.rows.events(self.baseline, cause)[1], dtype=torch.float64)
            return events, *objective.targets(site.rows.landmark, site.rows.outcome.of(cause))

        objective, chosen, cause = objective_on(site.study, self.baseline), rows.cpu(), self.patients.cause
        kept = site.keep(("targets", cause), objective.targets_key, build)
        events, *targets = (to_device(part[chosen], site.device) for part in kept)
        return tuple(targets), events.sum()

    def offsets(self, site: Workspace, score: Tensor) -> Tensor:
        """(rows,) the log of observed over expected events at a site with its own baseline, or in each row's scanner.

        The network reads pixels, which are not harmonised. With these it gains nothing by recognising either.
        """
        offsets, groups = np.zeros(len(score)), []
        if site.study.model.baseline == "site":
            groups.append((np.arange(len(score)), site.selected_rows(self.patients)))
        if pooled := self.predictor.scaling.harmonisation:
            groups += [(each.rows, each.training) for each in scanners_of(site, pooled.null.cells.selection)]
        if groups:
            hazard, observed = site.rows.events(self.baseline, self.patients.cause)
            expected = hazard * bound_score(score).exp().cpu().numpy()
            for rows, training in groups:
                events = np.array([observed[training].sum(), expected[training].sum()]) + _PRIOR_EVENTS
                offsets[rows] = np.log(events[0] / events[1])
        return to_device(torch.from_numpy(offsets), site.device)

    def network_offsets(self, site: Workspace) -> Tensor:
        slot = "offsets", self.patients.cause
        key = self.predictor.scaling.contents(), self.baseline.contents(), self.patients
        return site.keep(slot, key, lambda: self.offsets(site, torch.zeros(len(site.rows.patient))))


class SeparableLoss(OnABaseline):
    """For each member, the `Totals` in training and in validation, then the former's gradient in weights and shift."""

    reveals: ClassVar[str] = "each network's loss, and its gradient in the network's weights, summed over patients"

    training: Members | None = None
    validation: Members | None = None
    dropout_seed: int | None = Field(None, ge=0)

    @property
    def patients(self) -> Selection:
        return next(each for each in (self.training, self.validation) if each).selections[0].whole

    @classmethod
    def quota(cls, study: Study) -> int:
        return 3 * (study.training.max_steps + 1)

    def check(self, study: Study) -> None:
        if len({len(each.weights) for each in (self.training, self.validation) if each}) != 1:
            raise ValueError("it names no ensemble, or two")
        if self.training and study.training.strategy != "exact":
            raise ValueError("under this strategy the sites train by themselves")

    def shape(self, study: Study) -> tuple[int, ...]:
        members = self.training or self.validation
        assert members
        gradient = (members.weights.shape[1] + members.shifts.shape[1]) * bool(self.training)
        return len(members.weights), 2 * len(Totals._fields) + gradient

    @staticmethod
    def split(answer: Floats) -> tuple[Totals, Totals, Floats]:
        """The gradient is for each event."""
        training, validation, gradient = np.hsplit(answer, [len(Totals._fields), 2 * len(Totals._fields)])
        return Totals(*training.T), Totals(*validation.T), gradient / np.maximum(training[:, -1:], 1)

    def compute(self, site: Workspace) -> Floats:
        answer = torch.zeros(self.shape(site.study), dtype=torch.float64, device=site.device)
        training, validation, gradient = answer.hsplit([len(Totals._fields), 2 * len(Totals._fields)])
        if self.training and self._stacks(site, self.training):
            self._train_together(site, self.training, training, gradient)
        elif self.training:
            for at, (scorer, selection, shifts) in self._with_patients(site, self.training):
                self._train(site, scorer, selection, shifts, training[at], gradient[at])
        for at, (scorer, selection, shifts) in self._with_patients(site, self.validation) if self.validation else ():
            scorer.network(site)
            with torch.no_grad():
                passes = list(scorer.outputs(site, selection))
            validation[at] = self._loss(site, passes, shifts, training=False).totals
        return answer.cpu().numpy()

    def _with_patients(self, site: Workspace, members: Members) -> list[tuple[int, Member]]:
        numbered = enumerate(self.scorers(members, self.dropout_seed))
        return [(at, member) for at, member in numbered if len(site.selected_rows(member.selection))]

    def _loss(self, site: Workspace, passes: list[Scored], shifts: Floats, *, training: bool = True) -> _Loss:
        objective = objective_on(site.study, self.baseline)
        shift = torch.tensor(shifts, dtype=torch.float64, device=site.device)
        with torch.no_grad():
            rows, outputs = map(torch.cat, zip(*passes, strict=True))
            outputs[:, 0] += self.network_offsets(site)[rows]
        targets, events = self.targets(site, rows)
        of = objective.site_loss if training else objective.validation_loss
        loss = of(outputs.requires_grad_(), targets, shift.requires_grad_())
        by_output, by_shift = torch.autograd.grad(loss, (outputs, shift), materialize_grads=True)
        return _Loss(torch.stack([loss.detach(), by_shift.sum(), events]), by_output, by_shift)

    def _train(
        self,
        site: Workspace,
        scorer: ModelScorer,
        selection: Selection,
        shifts: Floats,
        totals: Tensor,
        gradient: Tensor,
    ) -> None:
        """Adds to one member's `totals` and `gradient`."""
        parameters, (by_weight, by_shift) = scorer.parameters(site, 0), gradient.hsplit([scorer.shape[1]])

        def add(passes: list[Scored], attached: Iterable[Scored]) -> None:
            loss = self._loss(site, passes, shifts)
            totals.add_(loss.totals)
            by_shift.add_(loss.by_shift)
            for scored, derivative in zip(attached, loss.by_output.split([len(p.rows) for p in passes]), strict=True):
                by_weight.add_(back_propagate(scored, parameters, derivative))

        if not objective_on(site.study, self.baseline).couples_rows:
            # Each chunk goes backward at once, so no site is too large to keep its forward pass.
            for scored in scorer.outputs(site, selection):
                add([scored], [scored])
            return
        keep = fits_in_memory(site, scorer, selection, holder=by_weight)
        with torch.set_grad_enabled(keep):
            passes = list(scorer.outputs(site, selection))
        add(passes, passes if keep else scorer.outputs(site, selection))

    def _stacks(self, site: Workspace, members: Members) -> bool:
        """Whether the members share so few patients that one pass for all of them is the quickest."""
        if len(members.weights) == 1 or any(each.validation for each in members.selections):
            return False
        shared, *others = {each.replace(inner=None) for each in members.selections}
        floats = len(members.weights) * pass_floats(site, shared)
        if others or not 0 < floats <= _MOST_STACKED_CHUNKS * chunk_floats(site.device):
            return False
        return next(self.scorers(members)).scorer.kept_network(site).members[0].stackable

    def _train_together(self, site: Workspace, members: Members, totals: Tensor, gradient: Tensor) -> None:
        """The same as `_train` for each member."""
        if not (present := self._with_patients(site, members)):
            return
        places, (scorers, selections, shifts) = [at for at, _ in present], zip(*dict(present).values(), strict=True)
        network, linear = scorers[0].kept_network(site), scorers[0].linear_score(site)
        weights = torch.tensor(members.weights[places], dtype=torch.float32, device=site.device, requires_grad=True)
        seeds = None if self.dropout_seed is None else [scorer.dropout_seed for scorer in scorers]
        passes: list[list[Scored]] = [[] for _ in places]
        for chunk in prepared_chunks(site, self.predictor.scaling, selections[0].replace(inner=None)):
            outputs = stacked_outputs(network, weights, chunk.batch, seeds)
            for own, selection, added in zip(passes, selections, outputs, strict=True):
                part = narrowed(site, chunk, selection)
                own.append(Scored(part.rows, with_linear_score(added[part.in_cohort], linear[part.rows])))
        losses = (self._loss(site, own, shift) for own, shift in zip(passes, shifts, strict=True))
        found, by_output, by_shift = zip(*losses, strict=True)
        everyone = Scored(*map(torch.cat, zip(*chain(*passes), strict=True)))
        by_weight = back_propagate(everyone, [weights], torch.cat(by_output)).view_as(weights)
        totals[places], gradient[places] = torch.stack(found), torch.hstack([by_weight, torch.stack(by_shift)])
