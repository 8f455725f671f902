"""What every stage of one model's training needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.core.lockstep import is_leading
from surlon.core.terminal import Watcher
from surlon.data.cohort.roles import EVERYONE, INNER_FOLDS, Selection
from surlon.estimation.checkpoint import Checkpoint
from surlon.features.question import Ask
from surlon.questions.allocation import Stage, whole_noises
from surlon.questions.follow_up import count, shared_grid
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.plan import Plan, plan_of
from surlon.study.schema import Study
from surlon.survival.cox import censored_after, risk_sets


class Stored(Bundle):
    """One array in a checkpoint."""

    array: Array


@dataclass(frozen=True)
class Job:
    study: Study
    ask: Ask
    sites: int
    checkpoint: Checkpoint
    watch: Watcher
    training: Selection = EVERYONE
    first_method: bool = False
    """A private study that 0.1.0 began is finished by that release's method, to which its stored answers belong."""
    intervals: int | None = None
    """If given, training sees follow-up only so far along the grid: see `intervals_hiding_the_censored`."""
    scores_competing: bool = True
    """Whether a competing event's model may sum inputs over its events."""

    @cached_property
    def plan(self) -> Plan:
        return plan_of(self.study)

    @cached_property
    def edges(self) -> NDArray[np.float64]:
        """The time grid, which all of a study's models share."""
        return self.checkpoint.remember(
            "time grid", Stored, lambda: Stored(array=shared_grid(self.ask, self.study))
        ).array

    @property
    def training_edges(self) -> NDArray[np.float64]:
        return self.edges[: self.intervals]

    def stage(self, what: str) -> str:
        return self.plan.label(what, self.training)

    def begin(self, what: str, done: int = 0, total: int = 1, loss: float | None = None) -> str:
        """Show the progress, and give the stage's name."""
        stage = self.stage(what)
        if is_leading():
            self.watch(stage[0].upper() + stage[1:], done, total, loss)
        return stage

    def noise(self, stage: Stage, selection: Selection | None = None) -> float:
        """The standard deviation of the noise in one step's sum over the sites."""
        release = self.plan.release(stage, selection or self.training)
        return release.noise * sqrt(whole_noises(self.study, self.sites, stage))

    def remember(self, what: str, compute: Callable[[], NDArray[np.float64]]) -> NDArray[np.float64]:
        return self.checkpoint.remember(self.stage(what), Stored, lambda: Stored(array=compute())).array

    def likelihood(self, what: str, selections: Sequence[Selection]) -> PooledLikelihood:
        return self._of_counts(selections, self._counts(what, selections))

    def inner_folds(self, *, validation: bool) -> PooledLikelihood:
        """The counts outside a fold are everyone's less the fold's, so only the latter are asked for."""
        folds = [self.training.replace(inner=inner, validation=True) for inner in range(INNER_FOLDS)]
        counts = self._counts("validation folds", folds)
        if validation:
            return self._of_counts(folds, counts)
        return self._of_counts([fold.replace(validation=False) for fold in folds], counts.sum(axis=0) - counts)

    def _counts(self, what: str, selections: Sequence[Selection]) -> NDArray[np.float64]:
        edges = self.edges
        return self.remember(f"counts for {what}", lambda: count(self.ask, edges, selections))

    def _of_counts(self, selections: Sequence[Selection], counts: NDArray[np.float64]) -> PooledLikelihood:
        whole = PooledLikelihood.from_counts(self.ask, self.study, self.edges, selections, counts)
        if self.intervals is None:
            return whole
        cells = self.study.prediction.starts, self.study.privacy.min_cell, 1
        sets = [
            risk_sets(self.training_edges, censored_after(own.counts, self.intervals), *cells, own.cell_edges)
            for own in whole.risk_sets
        ]
        return PooledLikelihood(self.ask, selections, sets)
