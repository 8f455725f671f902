"""What a network descends: the pooled Cox likelihood or, given a baseline, the loss of a mixture of hazards on it."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.mixture import MixtureLoss
from surlon.questions.scorers import ModelScorer, Scorer
from surlon.survival.baseline import Baseline

Floats = NDArray[np.float64]


class _SummedLoss(PooledLikelihood):
    """The same selections, landmarks and unit, for a loss that each site can compute by itself."""

    def __init__(self, likelihood: PooledLikelihood, baseline: Baseline) -> None:
        super().__init__(likelihood._ask, likelihood.selections, likelihood.risk_sets)
        self._likelihood, self._baseline = likelihood, baseline

    def only(self, *which: int) -> Self:
        return type(self)(self._likelihood.only(*which), self._baseline)

    def loss(self, scorer: Scorer) -> Floats:
        return (self._sums(scorer, gradient=False) / self._terms)[:, None]

    def loss_and_gradient(self, scorer: Scorer) -> tuple[Floats, Floats]:
        losses, gradients = np.split(self._sums(scorer, gradient=True), [len(self.selections)])
        trained = self._terms[[not selection.validation for selection in self.selections]]
        return (losses / self._terms)[:, None], gradients.reshape(len(trained), 1, -1) / trained[:, None, None]

    def _sums(self, scorer: Scorer, *, gradient: bool) -> Floats:
        assert isinstance(scorer, ModelScorer)
        return self._ask(MixtureLoss(scorer=scorer, baseline=self._baseline, strata=self.strata, gradient=gradient))


def objective(likelihood: PooledLikelihood, baseline: Baseline | None) -> PooledLikelihood:
    return likelihood if baseline is None else _SummedLoss(likelihood, baseline)
