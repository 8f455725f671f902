"""What every stage of one model's training needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.core.terminal import Watcher
from surlon.data.cohort.roles import INNER_FOLDS, Selection
from surlon.estimation.baseline import breslow_baseline
from surlon.estimation.checkpoint import Checkpoint
from surlon.models.kinds import kind_of
from surlon.models.predictor import Predictor
from surlon.questions.base import Ask
from surlon.questions.likelihood import PooledLikelihood
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.follow_up import count


class Stored(Bundle):
    """One array in a checkpoint."""

    array: Array


@dataclass(frozen=True)
class Job:
    study: Study
    ask: Ask
    checkpoint: Checkpoint
    watch: Watcher
    edges: NDArray[np.float64]
    training: Selection
    name: str
    """Tells this model's stages from those of the study's other folds."""

    def stage(self, what: str) -> str:
        return f"{self.name}: {what}"

    def remember(self, what: str, compute: Callable[[], NDArray[np.float64]]) -> NDArray[np.float64]:
        return self.checkpoint.remember(self.stage(what), Stored, lambda: Stored(array=compute())).array

    def likelihood(self, what: str, selections: Sequence[Selection]) -> PooledLikelihood:
        counts = self.remember(f"counts for {what}", lambda: count(self.ask, self.edges, selections))
        return PooledLikelihood.from_counts(self.ask, self.study, self.edges, selections, counts)

    def baseline(self, predictor: Predictor, selection: Selection) -> Baseline:
        """The Breslow baseline of the model's score. A mixture stands on that of the linear score alone."""
        scored = predictor.replace(network=None) if kind_of(self.study).mixture else predictor
        stage = self.stage("baseline" if selection.inner is None else "baseline without validation")
        return self.checkpoint.remember(
            stage, Baseline, lambda: breslow_baseline(self.ask, self.study, scored, selection, self.edges)
        )

    def inner_folds(self, *, validation: bool) -> PooledLikelihood:
        selections = [self.training.replace(inner=inner, validation=validation) for inner in range(INNER_FOLDS)]
        return self.likelihood("validation folds" if validation else "training folds", selections)
