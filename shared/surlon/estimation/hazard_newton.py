"""Unpenalised Cox models, all in the same round trips.

With `min_cell = 1` these are Newton's steps on the exact risk sets. Otherwise the information is asked for twice, with
quasi-Newton steps between, and a pooled model's risk sets are smooth curves that are fitted along with it.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.estimation.cross_cells import CrossCells
from surlon.features.covariates import AnalysisSet
from surlon.features.question import Ask
from surlon.questions.hazard_sums import CoxPoint, HazardInformation, HazardScores, RiskSetMoments
from surlon.study.schema import Study
from surlon.survival.event_times import EventTimes
from surlon.survival.hazard_ratios import Asymptotic, inverse, time_trends
from surlon.survival.outcome import Cause

_NEAR, _NEAR_IF_EXACT, _SETTLED = 0.25, 1e-3, 1.0
"""Squared lengths of a step, in standard errors. The last trip's own step is taken too."""
_LONGEST_JUMP, _LARGEST_SPREAD = 2.0, 4.0
_LARGEST_RATIO = 40
_GROWING = 0.6
"""Towards an infinite estimate, each of Newton's steps adds about 1 to a level's log hazard ratio."""


@dataclass(eq=False)
class CoxSearch:
    """One model on its way to the optimum."""

    point: CoxPoint
    """The last trip asks for all that this does, and the others for less."""
    times: EventTimes
    basis: Floats
    """(slots, curves), with none unless the risk sets are smooth."""
    jump: Floats
    """(terms,) the distance between the values of a standardised term that has two, and otherwise 0."""
    extent: Floats
    """(terms,) about the largest standardised value, where that is far out, and otherwise 0."""
    approximate: bool
    cells: CrossCells | None
    """If any pair of terms is withheld."""
    distance: float = np.inf
    _reach: float = 1.0
    _sums: dict[str, Floats] = field(default_factory=dict)
    _spread: Floats | None = None
    _curvature: Floats | None = None
    _last: tuple[Floats, Floats] | None = None

    def learn(self, sums: dict[str, Floats]) -> None:
        """Take in a trip's sums, and step unless nothing is known of the curvature yet."""
        if self.cells and "information" in sums:
            sums = self.cells.filled(sums)
        self._sums = sums = self._profiled(sums) if self.basis.size else sums
        score, events = sums["score"], self.times.events.sum()
        if self._last is not None:
            step, before = self._last
            self._reach = min(self._reach * (0.5 if score @ step < -0.7 * before @ step else 1.5), 1)
            self._secant(step, before - score)
        if "information" in sums:
            self._curvature = sums["information"][0]
            self._spread = self._curvature / events if self._spread is None else self._spread
        if self._curvature is None or self._spread is None:
            return
        self._newton = step = inverse(self._curvature)[0] @ score
        self.distance = float(step @ score)
        spans = np.where(self.jump, self.jump, self.extent / 2)
        length = max(np.sqrt(abs(step @ self._spread @ step)), np.abs(step * spans).max() / _LONGEST_JUMP)
        step = step / max(length / self._reach, 1)
        curves, tilt = self.point.risk_sets.copy(), self._curvature @ step / events
        if self.basis.size:
            curves[:, 0] += curves[:, 1:] @ step
            curves[0] += np.append(step @ tilt / 2, tilt)
        self.point, self._last = self.point.replace(beta=self.point.beta + step, risk_sets=curves), (step, score)

    def _secant(self, step: Floats, fall: Floats) -> None:
        assert self._curvature is not None
        predicted = self._curvature @ step
        if step @ fall > 0.1 * step @ predicted > 0:
            change = np.outer(fall, fall) / (step @ fall) - np.outer(predicted, predicted) / (step @ predicted)
            self._curvature = self._curvature + change

    def _profiled(self, sums: dict[str, Floats]) -> dict[str, Floats]:
        """Move the curves to where they fit best, and give the sums that would have been found there."""
        events = self.times.events.ravel()
        scale = events.sum() / sums["expected"][0, 0]
        expected, offset = scale * sums["expected"], scale * sums["offset"]
        excess = self.basis.T @ events - expected[0]
        change = inverse(expected)[0] @ np.column_stack([-excess, offset])
        sums = sums | {"score": sums["score"] + (1 - scale) * sums["offset"][0] - excess @ change[:, 1:]}
        if "information" in sums:
            sums["information"] = scale * sums["information"]
            sums["information"][0] -= offset.T @ change[:, 1:]
        # Far from the optimum, Newton's step on an exponential overshoots.
        change[:, 0] /= max(np.abs(self.basis @ change[:, 0])[events > 0].max() / _LONGEST_JUMP, 1)
        change[0, 0] -= np.log(scale)
        self.point = self.point.replace(risk_sets=self.point.risk_sets + change)
        return sums

    @property
    def runaway(self) -> int | None:
        """The term that leads, if the scores spread without bound: the inputs all but give the order of the events."""
        if self._spread is None:
            return None
        beta = self.point.beta * (self.jump == 0)
        parts = beta * (self._spread @ beta)
        return int(parts.argmax()) if parts.sum() > _LARGEST_SPREAD**2 else None

    @property
    def settled(self) -> bool:
        return self.distance < _SETTLED and self.runaway is None and not self.outweighed

    @property
    def outweighed(self) -> bool:
        return bool(self._sums["outliers"] > 0.5)

    @property
    def growing(self) -> NDArray[np.bool_]:
        """Smooth risk sets and a grid of times both give a finite ratio where the true one is not."""
        beyond = np.abs(self.point.beta * self.jump) > np.log(_LARGEST_RATIO)
        return (np.abs(self._newton * self.jump) > _GROWING) | (beyond & self.point.used & self.approximate)

    @property
    def collinear(self) -> NDArray[np.bool_]:
        return inverse(self._sums["information"][0])[1] & self.point.used

    @property
    def estimates(self) -> Asymptotic:
        bread, products = inverse(self._sums["information"][0])[0], self._sums["products"]
        robust = bread @ products[: len(bread), : len(bread)] @ bread if products.size else None
        return Asymptotic(self.point.beta, bread, robust)

    @property
    def trends(self) -> Asymptotic:
        sums, variance = self._sums, np.average(self.times.kaplan_meier**2, weights=self.times.events.ravel())
        products = sums["products"] if sums["products"].size else None
        return time_trends(np.append(sums["score"], sums["time score"]), sums["information"], products, variance)


def fit_together(
    ask: Ask, study: Study, analysis: AnalysisSet, edges: Floats, searches: list[CoxSearch], steps: int
) -> None:
    exact = study.privacy.min_cell == 1
    times: dict[Cause, EventTimes] = {search.point.cause: search.times for search in searches}

    def sums(kind: type[HazardScores | RiskSetMoments], points: list[CoxPoint]) -> dict[Any, Floats]:
        question = kind(analysis=analysis, edges=edges, times=times, points=tuple(points))
        return question.split(study, ask(question))

    for step in range(steps):
        if not (searches := [search for search in searches if search.runaway is None]):
            return
        last = step == steps - 1 or all(search.distance < (_NEAR_IF_EXACT if exact else _NEAR) for search in searches)
        points = [search.point for search in searches]
        if not last:
            points = [own.replace(robust=False, over_time=False, timed=own.timed & False) for own in points]
        if exact and (pooled := [point for point in points if not point.stratified]):
            moments = sums(RiskSetMoments, pooled)
            points = [point if point.stratified else point.replace(risk_sets=moments[point.cause]) for point in points]
        # The first trip fits the curves alone, so that the information is taken at a sound hazard.
        found = sums(HazardInformation if exact or last or step == 1 else HazardScores, points)
        for at, search in enumerate(searches):
            search.learn({name: value for (own, name), value in found.items() if own == at})
        if last:
            return
