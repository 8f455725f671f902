"""The pooled Cox likelihood of a federation: two round trips give its value and its gradient."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.questions.base import Ask
from surlon.questions.cox import CoxGradient, RiskSums, Stratum
from surlon.questions.scorers import Scorer
from surlon.study.schema import Study
from surlon.survival.cox import CoxFit, RiskSets


class PooledLikelihood:
    """One likelihood for each of several selections of patients, all answered in the same trips."""

    def __init__(self, ask: Ask, selections: Sequence[Selection], risk_sets: Sequence[RiskSets]) -> None:
        self._ask = ask
        self.selections = tuple(selections)
        self.risk_sets = tuple(risk_sets)
        self.strata = tuple(
            Stratum(selection=selection, cell_edges=sets.cell_edges, landmarks_used=sets.landmarks_used)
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

    def fits(self, scorer: Scorer, *, gradient_follows: bool = False) -> list[CoxFit]:
        sums = self._ask(RiskSums(scorer=scorer, strata=self.strata, gradient_follows=gradient_follows))
        fits = []
        for sets, (exp_sums, event_scores) in zip(self.risk_sets, RiskSums.split(sums, self.strata), strict=True):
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
            strata=tuple(self.strata[i] for i in trained),
            cell_hazards=tuple(fits[i].cell_hazard for i in trained),
        )
        return self._per_event(fits), self._ask(question) / self._terms[trained, None, None]

    def _per_event(self, fits: list[CoxFit]) -> NDArray[np.float64]:
        return np.stack([fit.negative_log_likelihood for fit in fits]) / self._terms[:, None]
