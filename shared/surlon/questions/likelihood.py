"""The pooled Cox likelihood of a federation: two round trips give its value and its gradient."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.features.cells import Cells, NullModel
from surlon.features.question import Ask
from surlon.questions.cox import CoxGradient, RiskSums
from surlon.questions.scorers import LinearScorer, Scorer
from surlon.study.schema import Study
from surlon.survival.cox import CoxFit, RiskSets, risk_sets


class PooledLikelihood:
    """One likelihood for each of several selections of patients, all answered in the same trips."""

    def __init__(self, ask: Ask, selections: Sequence[Selection], sets: Sequence[RiskSets]) -> None:
        self._ask = ask
        self.selections = tuple(selections)
        self.risk_sets = tuple(sets)
        self.cells = tuple(map(Cells.of, selections, sets))
        self.terms = np.array([max(own.event_terms, 1) for own in sets])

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
        return cls(ask, selections, [risk_sets(edges, table, starts, min_cell) for table in counts])

    def only(self, *which: int) -> Self:
        return type(self)(self._ask, [self.selections[i] for i in which], [self.risk_sets[i] for i in which])

    @cached_property
    def nulls(self) -> tuple[NullModel, ...]:
        return tuple(
            NullModel(cells=own, hazard=sets.null_hazard) for own, sets in zip(self.cells, self.risk_sets, strict=True)
        )

    def fits(self, scorer: Scorer, *, gradient_follows: bool = False) -> list[CoxFit]:
        if isinstance(scorer, LinearScorer) and scorer.shape[0] == 1 and not scorer.weights.any():
            return [sets.null_fit for sets in self.risk_sets]
        sums = self._ask(RiskSums(scorer=scorer, cells=self.cells, gradient_follows=gradient_follows))
        fits = []
        for sets, (exp_sums, event_scores) in zip(self.risk_sets, RiskSums.split(sums, self.cells), strict=True):
            fits.append(sets.fit(exp_sums, event_scores))
        return fits

    def loss(self, scorer: Scorer) -> NDArray[np.float64]:
        """(selections, members) the negative log partial likelihood for each event."""
        return self._per_event(self.fits(scorer, gradient_follows=True))

    def loss_and_gradient(self, scorer: Scorer) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """`loss`, and its gradient (selections, members, weights)."""
        fits = self.fits(scorer, gradient_follows=True)
        question = CoxGradient(scorer=scorer, cells=self.cells, cell_hazards=tuple(fit.cell_hazard for fit in fits))
        return self._per_event(fits), self._ask(question) / self.terms[:, None, None]

    def _per_event(self, fits: list[CoxFit]) -> NDArray[np.float64]:
        return np.stack([fit.negative_log_likelihood for fit in fits]) / self.terms[:, None]
