"""The sums behind hazard ratios. Unless `min_cell` is 1, every one of them is over the whole cohort."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.features.covariates import causes_of
from surlon.features.workspace import Workspace
from surlon.questions.analysis_counts import RUNS, ForHazardRatios, has_hazard_ratios
from surlon.study.schema import Study
from surlon.survival.event_times import EventTimes
from surlon.survival.outcome import Cause
from surlon.survival.partial_likelihood import CoxRows, Derivatives, TiedRiskSets

MOST_STEPS, MOST_EXACT_STEPS = 14, 30
_SMALL_RISK_SET = 100
"""No patient can outweigh their own risk set. If one does, and it is not small, its smooth curve is wrong."""


class CoxPoint(Bundle):
    """Where one model's derivatives are taken."""

    cause: Cause
    stratified: bool
    """Whether each site compares its patients only with each other."""
    beta: Array
    used: Array
    """(terms,) those in which derivatives are given."""
    timed: Array
    """(terms,) those whose events are many enough to be summed by their times."""
    withheld: Array
    """(terms, terms) the pairs whose products would be a few patients': see `estimation.cross_cells`."""
    degree: int = Field(0, ge=0)
    risk_sets: Array
    """The pooled `CoxRows.moments`; if `min_cell` is above 1, (curves, 1 + terms) on `EventTimes.basis`."""
    robust: bool = False
    """Whether to give the middle of the sandwich."""
    over_time: bool = False
    """Whether to give matrices weighted by time too."""


class _AtPoints(ForHazardRatios):
    wide: ClassVar[bool] = True

    times: dict[Cause, EventTimes]
    points: tuple[CoxPoint, ...] = Field(min_length=1)

    def check(self, study: Study) -> None:
        super().check(study)
        models, min_cell = [(point.cause, point.stratified) for point in self.points], study.privacy.min_cell
        if len(set(models)) < len(models) or not {cause for cause, _ in models} <= {*self.times} & {*causes_of(study)}:
            raise ValueError("it is for one model of each cause and baseline")
        for point in self.points:
            times = self.times[point.cause]
            if len(times.events) != len(study.prediction.landmarks):
                raise ValueError("its landmarks are not the study's")
            if {point.beta.shape, point.used.shape, point.timed.shape} != {
                (len(self.analysis.covariates.terms(study)),)
            }:
                raise ValueError("its terms are not the study's")
            if point.withheld.shape != point.beta.shape * 2 or (point.withheld != point.withheld.T).any():
                raise ValueError("it must withhold pairs of the study's terms")
            if min_cell > 1 and not point.stratified:
                if point.degree > times.highest_degree(min_cell):
                    raise ValueError("it asks for sums that are finer in time than min_cell allows")
                if point.risk_sets.shape != (times.basis(point.degree, min_cell).shape[1], 1 + len(point.beta)):
                    raise ValueError("its hazard is not a smooth curve")

    def rows(self, site: Workspace) -> Iterator[tuple[CoxPoint, CoxRows]]:
        rows, x = self.analysis.design(site)
        for point in self.points:
            times, event = self.times[point.cause], rows.outcome.of(point.cause).event_by(self.edges[-1])

            def place(times: EventTimes = times) -> list[Any]:
                start = rows.landmark * len(times.intervals)
                slot = np.searchsorted(times.intervals, np.arange(len(self.edges) + 1))
                return [start + slot[each] for each in rows.on_grid(self.edges)]

            key = self.analysis.contents(), self.edges.tobytes(), times.intervals.tobytes()
            first, stop = site.keep(("slots", point.cause), key, place)
            yield point, CoxRows(x, first, stop, event & (first < stop), rows.patient, times.events.size)


class RiskSetMoments(_AtPoints):
    reveals: ClassVar[str] = (
        "the total risk and the mean inputs of those at risk, and of those with an event, at every single time: "
        "these show single patients' inputs"
    )

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return has_hazard_ratios(study) and study.privacy.min_cell == 1

    @classmethod
    def quota(cls, study: Study) -> int:
        return RUNS * MOST_EXACT_STEPS

    def shapes(self, study: Study) -> dict[Any, tuple[int, ...]]:
        return {point.cause: (2, self.times[point.cause].events.size, 1 + len(point.beta)) for point in self.points}

    def parts(self, site: Workspace) -> dict[Any, Any]:
        return {point.cause: rows.moments(rows.risk(point.beta)) for point, rows in self.rows(site)}


class HazardScores(_AtPoints):
    """For each point its score; and for a smooth hazard with basis φ, Σ expected·φφᵀ and Σ expected·φ(x − x̄)ᵀ."""

    reveals: ClassVar[str] = (
        "for hazard ratios: how each input is associated with the outcome, overall and within sites, and the smooth "
        "course of its mean over time"
    )

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return has_hazard_ratios(study) and study.privacy.min_cell > 1

    @classmethod
    def quota(cls, study: Study) -> int:
        return RUNS * MOST_STEPS

    def shapes(self, study: Study) -> dict[Any, tuple[int, ...]]:
        return {
            (at, name): shape for at, own in enumerate(self.points) for name, shape in self._shapes(study, own).items()
        }

    def parts(self, site: Workspace) -> dict[Any, Any]:
        parts: dict[Any, Any] = {}
        min_cell = site.study.privacy.min_cell
        for at, (point, rows) in enumerate(self.rows(site)):
            times, sets, basis = self.times[point.cause], None, np.zeros((rows.slots, 0))
            if not point.stratified:
                moments = point.risk_sets
                if min_cell > 1:
                    basis = times.basis(point.degree, min_cell)
                    moments = times.moments(basis @ point.risk_sets)
                sets = TiedRiskSets.of(times.events.ravel(), moments)
            sums = self._sums(point, Derivatives(rows, point.beta, sets), basis)
            parts |= {(at, name): value for name, value in sums.items()}
        return parts

    def _shapes(self, study: Study, point: CoxPoint) -> dict[str, tuple[int, ...]]:
        terms, curves = len(point.beta), len(point.risk_sets) * (study.privacy.min_cell > 1 and not point.stratified)
        return {"outliers": (), "score": (terms,), "expected": (curves, curves), "offset": (curves, terms)}

    def _sums(self, point: CoxPoint, derivatives: Derivatives, basis: Floats) -> dict[str, Floats]:
        used, most = point.used != 0, np.full(len(basis), np.inf)
        if basis.size:
            at_risk = np.maximum(self.times[point.cause].at_risk.ravel(), _SMALL_RISK_SET)
            most = at_risk * np.exp((basis @ point.risk_sets[:, 0]).clip(max=30))
        return {
            "outliers": np.minimum(derivatives.outweighing(most), 1.0),
            "score": derivatives.score(np.ones(len(basis))) * used,
            "expected": basis.T * derivatives.expected @ basis,
            "offset": basis.T @ derivatives.offset * used,
        }


class HazardInformation(HazardScores):
    """`HazardScores`, and what errors and the test of proportional hazards need.

    That is the score in g·x, where g is the time; the information weighted by 1, g and g²; and the sandwich's middle.
    `margins` are for the terms of withheld pairs.
    """

    reveals: ClassVar[str] = (
        "for hazard ratios: how the table's inputs vary together, overall and within sites, if there are far more "
        "patients than inputs"
    )

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return has_hazard_ratios(study)

    @classmethod
    def quota(cls, study: Study) -> int:
        return RUNS * (2 if study.privacy.min_cell > 1 else MOST_EXACT_STEPS)

    def _shapes(self, study: Study, point: CoxPoint) -> dict[str, tuple[int, ...]]:
        terms, weights = len(point.beta), 1 + point.over_time
        products = (weights * terms * point.robust,) * 2
        own = {"time score": (terms,), "information": (2 * weights - 1, terms, terms), "products": products}
        return super()._shapes(study, point) | own | {"margins": (2 * weights - 1, 1 + terms)}

    def _sums(self, point: CoxPoint, derivatives: Derivatives, basis: Floats) -> dict[str, Floats]:
        time, used, weights = self.times[point.cause].kaplan_meier, point.used != 0, 1 + point.over_time
        timed = used & (point.timed != 0)
        both = np.append(used, timed)[: weights * len(used)]
        withheld, powers = point.withheld != 0, [time**power for power in range(2 * weights - 1)]
        information = np.stack([derivatives.information(weight, withheld) for weight in powers])
        margins = np.stack([derivatives.margins(weight) for weight in powers])
        margins *= np.append(withheld.any(), used & withheld.any(axis=0))
        products = np.zeros(0)
        if point.robust:
            products = derivatives.score_products(powers[:weights]) * np.outer(both, both)
            products[np.tile(withheld & ~np.eye(len(used), dtype=bool), (weights, weights))] = 0
        own = {"time score": derivatives.score(time) * timed, "information": information * np.outer(used, used)}
        return super()._sums(point, derivatives, basis) | own | {"products": products, "margins": margins}
