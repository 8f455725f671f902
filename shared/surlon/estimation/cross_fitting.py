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
from surlon.models.objectives.base import SeparableObjective, objective_of
from surlon.models.objectives.full_likelihood import FittedLikelihood
from surlon.models.predictor import Predictor
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.out_of_fold import StackingLoss
from surlon.questions.scorers import LinearScorer
from surlon.study.schema import Study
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


class Networks(NamedTuple):
    loss: EnsembleLoss
    descent: Descent
    stopped: str | None


def trains_alongside(study: Study) -> bool:
    """Whether the networks start from the counts' baseline, and do not wait for the linear score's.

    They must then learn more of its shape through their shifts. A table's linear score takes too few trips to repay it.
    """
    learns_shifts = study.training.strategy == "exact" and not issubclass(objective_of(study), SeparableObjective)
    return bool(study.scan_channels and study.kind.network is not None and study.model.linear_path and learns_shifts)


def train_networks(
    job: Job, everyone: PooledLikelihood, folds: InnerFolds | None, scaling: Scaling, baseline: Baseline
) -> Networks:
    """One without each of `folds`. Without any, one network trains briefly on everyone."""
    study, (sets,) = job.study, everyone.risk_sets

    def parts(wanted: float, events: float) -> int:
        """No more than leave each part, on average, `min_cell` of those events."""
        return int(np.clip(min(ceil(wanted), events // study.privacy.min_cell), 1, MOST_BATCHES))

    wanted, training, validation = sets.exits.max(axis=0).sum() / study.training.batch_size, everyone, []
    if folds:
        fewest = min(own.distinct_events for own in folds.validation.risk_sets)
        batches = parts(wanted / _BATCHES_TO_VALIDATE_ON, fewest / _CELLS_OF_EVENTS_TO_VALIDATE_ON)
        training, validation = folds.training, [each.replace(batches=batches) for each in folds.validation.selections]
    loss = EnsembleLoss(
        job,
        Predictor.untrained(study, scaling),
        baseline,
        training.selections,
        tuple(validation),
        # Two members differ by one fold of a batch.
        batches=parts(wanted, sets.distinct_events / INNER_FOLDS),
        event_terms=training.terms,
        events=float(np.mean([own.distinct_events for own in training.risk_sets])),
    )
    most = study.training.max_steps
    return Networks(loss, *train_ensemble(loss, most if folds else min(_STEPS_WITHOUT_VALIDATION, most)))


@dataclass(frozen=True, eq=False)
class CrossFitting:
    job: Job
    everyone: PooledLikelihood
    folds: InnerFolds | None
    """One for each member."""
    linear: Predictor
    baseline: Baseline
    """The linear score's, on which the two are weighed."""
    search: LinearSearch | None

    def stacked(self, networks: Networks) -> Stacked:
        job, has_linear, (loss, descent, stopped) = self.job, self.job.study.model.linear_path, networks
        rows = descent.validated_weights if self.folds or stopped else descent.weights
        members, found = loss.members(rows, loss.validation or loss.training), Stack.of_one(has_linear=has_linear)
        # On the counts' baseline, networks with nothing to learn never improve. The linear score is still weighed.
        alongside = loss.baseline is not self.baseline
        if descent.best_step or (alongside and not stopped):
            if alongside and descent.best_step:
                trained_on = FittedLikelihood(job.study, loss.baseline)
                members = members.replace(shifts=trained_on.shifts_on(self.baseline, members.shifts))
            question = StackingLoss(
                predictor=loss.predictor, baseline=self.baseline, linear=self.without_folds, members=members
            )
            job.begin("weighing the network")
            answer, sets = job.remember("weighing the network", lambda: job.ask(question)), self.everyone.risk_sets[0]
            found = stack(answer, sets.event_terms / sets.distinct_events, has_linear=has_linear)
        predictor = loss.predictor.replace(linear=found.linear * self.linear.linear, network_weight=found.network)
        if not found.network:
            return Stacked(predictor, found, 1, descent, stopped)
        return Stacked(predictor.replace(network=members.weights.ravel()), found, len(rows), descent, stopped)

    def without_first_fold(self, stacked: Stacked | None) -> Predictor:
        """The same model, made of the parts that have not trained on the first inner fold."""
        predictor, weight = self.linear, 1.0
        if stacked:
            predictor, found, members, *_ = stacked
            assert predictor.network is not None
            predictor, weight = predictor.replace(network=np.split(predictor.network, members)[0]), found.linear
        if linear := self.without_folds:
            return predictor.replace(scaling=linear.scalings[0], linear=weight * linear.weights[0, 0])
        return predictor

    @cached_property
    def without_folds(self) -> LinearScorer | None:
        if not (self.search and self.folds):
            return None
        (scalings, choice), folds = self.search, self.folds.training
        return fit_without_folds(self.job, folds, scalings[: len(folds.selections)], choice, self.baseline)
