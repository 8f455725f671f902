"""The linear score and the network, each fitted without each inner fold, and then weighed on that fold."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from surlon.data.cohort.roles import INNER_FOLDS, MOST_BATCHES
from surlon.estimation.descent import Descent
from surlon.estimation.ensemble import EnsembleLoss, train_ensemble
from surlon.estimation.job import Job
from surlon.estimation.linear import fit_without_folds
from surlon.estimation.penalty import Choice, InnerFolds
from surlon.estimation.stacking import Stack, stack
from surlon.features.scaling import Scaling
from surlon.models.predictor import Predictor
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.out_of_fold import StackingLoss
from surlon.questions.scorers import LinearScorer
from surlon.survival.baseline import Baseline

_STEPS_WITHOUT_VALIDATION = 10
_BATCHES_TO_VALIDATE_ON = 10
"""Over all the folds. A larger cohort validates on a sample."""
_CELLS_OF_EVENTS_TO_VALIDATE_ON = 3


class LinearSearch(NamedTuple):
    """What the linear score was fitted under."""

    fold_scalings: tuple[Scaling, ...]
    choice: Choice


class Stacked(NamedTuple):
    predictor: Predictor
    stack: Stack
    members: int
    descent: Descent
    stopped: str | None


@dataclass(frozen=True, eq=False)
class CrossFitting:
    job: Job
    everyone: PooledLikelihood
    folds: InnerFolds | None
    """One for each member. Without any, one network trains briefly on everyone."""
    linear: Predictor
    baseline: Baseline
    """The linear score's, on which everything here trains."""
    search: LinearSearch | None

    @cached_property
    def stacked(self) -> Stacked:
        job, has_linear, loss = self.job, self.job.study.model.linear_path, self._loss()
        most = job.study.training.max_steps
        descent, stopped = train_ensemble(loss, most if self.folds else min(_STEPS_WITHOUT_VALIDATION, most))
        rows = descent.validated_weights if self.folds or stopped else descent.weights
        members, found = loss.members(rows, loss.validation or loss.training), Stack.of_one(has_linear=has_linear)
        if descent.best_step:
            question = StackingLoss(
                predictor=loss.predictor, baseline=self.baseline, linear=self._without_folds, members=members
            )
            job.begin("weighing the network")
            answer, sets = job.remember("weighing the network", lambda: job.ask(question)), self.everyone.risk_sets[0]
            found = stack(answer, sets.event_terms / sets.distinct_events, has_linear=has_linear)
        predictor = loss.predictor.replace(linear=found.linear * self.linear.linear, network_weight=found.network)
        if not found.network:
            return Stacked(predictor, found, 1, descent, stopped)
        return Stacked(predictor.replace(network=members.weights.ravel()), found, len(rows), descent, stopped)

    def without_first_fold(self) -> Predictor:
        """The same model, made of the parts that have not trained on the first inner fold."""
        predictor, weight = self.linear, 1.0
        if self.job.study.kind.network is not None:
            predictor, found, members, *_ = self.stacked
            assert predictor.network is not None
            predictor, weight = predictor.replace(network=np.split(predictor.network, members)[0]), found.linear
        if linear := self._without_folds:
            return predictor.replace(scaling=linear.scalings[0], linear=weight * linear.weights[0, 0])
        return predictor

    @cached_property
    def _without_folds(self) -> LinearScorer | None:
        if not (self.search and self.folds):
            return None
        (scalings, choice), folds = self.search, self.folds.training
        return fit_without_folds(self.job, folds, scalings[: len(folds.selections)], choice, self.baseline)

    def _loss(self) -> EnsembleLoss:
        study, (sets,) = self.job.study, self.everyone.risk_sets
        wanted, training, validation = sets.exits.max(axis=0).sum() / study.training.batch_size, self.everyone, []
        if self.folds:
            fewest = min(own.distinct_events for own in self.folds.validation.risk_sets)
            parts = self._parts(wanted / _BATCHES_TO_VALIDATE_ON, fewest / _CELLS_OF_EVENTS_TO_VALIDATE_ON)
            training = self.folds.training
            validation = [each.replace(batches=parts) for each in self.folds.validation.selections]
        return EnsembleLoss(
            self.job,
            Predictor.untrained(study, self.linear.scaling),
            self.baseline,
            training.selections,
            tuple(validation),
            # Two members differ by one fold of a batch.
            batches=self._parts(wanted, sets.distinct_events / INNER_FOLDS),
            event_terms=training.terms,
            events=float(np.mean([own.distinct_events for own in training.risk_sets])),
        )

    def _parts(self, wanted: float, events: float) -> int:
        """No more than leave each part, on average, `min_cell` of those events."""
        return int(np.clip(min(ceil(wanted), events // self.job.study.privacy.min_cell), 1, MOST_BATCHES))
