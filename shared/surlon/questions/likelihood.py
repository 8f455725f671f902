"""The pooled Cox likelihood of a federation: two round trips give its value and its gradient."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.features.cells import Cells, NullModel
from surlon.features.question import Ask
from surlon.questions.cox import CoxGradient, RiskSums
from surlon.questions.scorers import ModelScorer, Scorer
from surlon.questions.separable_loss import SeparableLoss
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.cox import CoxFit, RiskSets

Floats = NDArray[np.float64]


class PooledLikelihood:
    """One likelihood for each of several selections of patients, all answered in the same trips."""

    def __init__(self, ask: Ask, selections: Sequence[Selection], risk_sets: Sequence[RiskSets]) -> None:
        self._ask = ask
        self.selections = tuple(selections)
        self.risk_sets = tuple(risk_sets)
        self.cells = tuple(
            Cells(selection=selection, edges=sets.cell_edges, landmarks_used=sets.landmarks_used)
            for selection, sets in zip(selections, risk_sets, strict=True)
        )
        self._terms = np.array([max(sets.event_terms, 1) for sets in risk_sets])

    @classmethod
    def from_counts(
        cls,
        ask: Ask,
        study: Study,
        edges: NDArray[np.float64],
        selections: Sequence[Selection],
        counts: NDArray[np.float64],
        *,
        min_cell: int | None = None,
    ) -> Self:
        starts, min_cell = study.prediction.starts, min_cell or study.privacy.min_cell
        return cls(ask, selections, [RiskSets(edges, table, starts, min_cell) for table in counts])

    def only(self, *which: int) -> Self:
        return type(self)(self._ask, [self.selections[i] for i in which], [self.risk_sets[i] for i in which])

    def null_model(self, index: int) -> NullModel:
        return NullModel(cells=self.cells[index], hazard=self.risk_sets[index].null_hazard)

    def fits(self, scorer: Scorer, *, gradient_follows: bool = False) -> list[CoxFit]:
        sums = self._ask(RiskSums(scorer=scorer, cells=self.cells, gradient_follows=gradient_follows))
        fits = []
        for sets, (exp_sums, event_scores) in zip(self.risk_sets, RiskSums.split(sums, self.cells), strict=True):
            fits.append(sets.fit(exp_sums, event_scores))
        return fits

    def loss(self, scorer: Scorer) -> NDArray[np.float64]:
        """(selections, members) the negative log partial likelihood for each event."""
        return self._per_event(self.fits(scorer))

    def loss_and_gradient(self, scorer: Scorer) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """`loss`, and its gradient (selections, members, weights) for each selection that is not for validation."""
        fits = self.fits(scorer, gradient_follows=True)
        trained = [i for i, selection in enumerate(self.selections) if not selection.validation]
        question = CoxGradient(
            scorer=scorer,
            cells=tuple(self.cells[i] for i in trained),
            cell_hazards=tuple(fits[i].cell_hazard for i in trained),
        )
        return self._per_event(fits), self._ask(question) / self._terms[trained, None, None]

    def _per_event(self, fits: list[CoxFit]) -> NDArray[np.float64]:
        return np.stack([fit.negative_log_likelihood for fit in fits]) / self._terms[:, None]


class _SeparableLikelihood(PooledLikelihood):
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
        return self._ask(SeparableLoss(scorer=scorer, baseline=self._baseline, cells=self.cells, gradient=gradient))


def on_baseline(likelihood: PooledLikelihood, baseline: Baseline | None) -> PooledLikelihood:
    """What a network descends: the partial likelihood or, given a baseline, the study's separable objective."""
    return likelihood if baseline is None else _SeparableLikelihood(likelihood, baseline)
