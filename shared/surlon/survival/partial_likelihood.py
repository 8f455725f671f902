"""Derivatives of the Cox partial likelihood with Efron's handling of ties, as sums over one site's rows.

A slot is one time in one stratum. Every sum is taken about the risk sets' means x̄, which may be those of all sites.
It then adds up over sites, and an error in x̄ or in the hazard moves it to second order only.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_ROWS_IN_A_BLOCK = 4096
_LARGEST_SCORE = 28


@dataclass(frozen=True, eq=False)
class CoxRows:
    """In the order of their patients. Each is at risk in the slots first … stop − 1, and any event is in the last."""

    x: Floats
    first: Integers
    stop: Integers
    event: NDArray[np.bool_]
    patient: Integers
    slots: int

    @property
    def events(self) -> Integers:
        return np.bincount(self.stop[self.event] - 1, minlength=self.slots)

    def risk(self, beta: Floats) -> Floats:
        return np.exp((self.x @ beta).clip(-_LARGEST_SCORE, _LARGEST_SCORE))

    def moments(self, risk: Floats) -> Floats:
        """(2, slots, 1 + columns) Σ risk·(1, x) over each slot's risk set, and over its events."""

        def by(slot: Integers, weight: Floats) -> Floats:
            members = csc_array((weight, slot, np.arange(len(slot) + 1)), (self.slots + 1, len(slot)))
            return np.column_stack([np.bincount(slot, weight, self.slots + 1), members @ self.x])[1:]

        leaving = by(self.stop, risk) - (by(self.first, risk) if self.first.any() else 0)
        return np.stack([leaving[::-1].cumsum(0)[::-1], by(self.stop, risk * self.event)])

    def blocks(self) -> list[slice]:
        """Cut between patients, so that memory stays flat."""
        ends = np.append(np.searchsorted(self.patient, self.patient[::_ROWS_IN_A_BLOCK]), len(self.patient))
        return [slice(*pair) for pair in pairwise(np.unique(ends))]


@dataclass(frozen=True, eq=False)
class TiedRiskSets:
    """The j-th of a slot's d events has the risk set less f = j/d of those events: a risk R and a mean P + t·Q."""

    hazard: Floats
    """(3, slots, 1) Σ_j tᵐ / R for m = 0, 1, 2."""
    relief: Floats
    """The same with a factor f: what a row that has its event in the slot is spared."""
    mean: Floats
    """(slots, columns) P"""
    drift: Floats
    """(slots, columns) Q"""
    expected_of_an_event: Floats
    """(slots, columns) the mean over j of P + t·Q."""

    @classmethod
    def of(cls, events: Integers, moments: Floats) -> Self:
        """From each slot's number of events, and `CoxRows.moments` of the same patients."""
        (at_risk, failing), slot = moments[..., 0], np.repeat(np.arange(len(events)), events)
        share = (np.arange(len(slot)) - (events.cumsum() - events)[slot]) / events[slot]
        # Rounding in a running sum must not leave a risk set smaller than its own events.
        at_risk = np.where(events > 0, np.maximum(at_risk, failing), 1)
        risk = at_risk[slot] - share * failing[slot]
        tilt, mean = share / risk, moments[0, :, 1:] / at_risk[:, None] * (events > 0)[:, None]
        drift = failing[:, None] * mean - moments[1, :, 1:]

        def total(terms: Floats) -> Floats:
            return np.bincount(slot, terms, len(events)).astype(np.float64)[:, None]

        hazard, relief = (np.stack([total(part * tilt**power / risk) for power in range(3)]) for part in (1, share))
        return cls(hazard, relief, mean, drift, mean + total(tilt / events[slot]) * drift)


class Derivatives:
    """At `beta`, in the coefficients of w·x for any weight w on the slots. Without `sets` the rows stand alone."""

    def __init__(self, rows: CoxRows, beta: Floats, sets: TiedRiskSets | None = None) -> None:
        self._rows, self._risk = rows, rows.risk(beta)
        at_risk, failing = moments = rows.moments(self._risk)
        self._sets = sets = sets or TiedRiskSets.of(rows.events, moments)
        weighted = sets.hazard * at_risk - sets.relief * failing
        self._expected, self._first_moments = weighted[..., :1], weighted[..., 1:]

    @property
    def expected(self) -> Floats:
        """(slots,) events."""
        return self._expected[0, :, 0]

    @cached_property
    def offset(self) -> Floats:
        """(slots, columns) Σ expected·(x − x̄)"""
        return self._first_moments[0] - self._expected[0] * self._sets.mean - self._expected[1] * self._sets.drift

    def outweighing(self, most: Floats) -> int:
        """How many rows have a risk above `most`, shaped (slots,), in their last slot."""
        return int(((self._risk > most[self._rows.stop - 1]) & (self._rows.first < self._rows.stop)).sum())

    def score(self, weight: Floats) -> Floats:
        """Σ w·(x − x̄)·(observed − expected)"""
        rows, of_events = self._rows, self._rows.events[:, None] * self._sets.expected_of_an_event
        return (weight[rows.stop - 1] * rows.event) @ rows.x - weight @ (of_events + self.offset)

    def margins(self, weight: Floats) -> Floats:
        """Σ w·expected·(1, x)"""
        return weight @ np.hstack([self._expected[0], self._first_moments[0]])

    def information(self, weight: Floats, withheld: NDArray[np.bool_]) -> Floats:
        """Σ w·expected·(x − x̄)(x − x̄)ᵀ, less Σ w·expected·x xᵀ in the `withheld` entries."""
        rows, sets, expected = self._rows, self._sets, self._expected
        hazard, relief = _cumulative(weight[:, None] * sets.hazard[0]), weight[:, None] * sets.relief[0]
        half = np.zeros((rows.x.shape[1],) * 2)
        for block in rows.blocks():
            half += (rows.x[block] * self._exposure(block, hazard, relief)).T @ rows.x[block] / 2
        half[withheld] = 0
        for power, about in enumerate((sets.mean, sets.drift)):
            own = self._first_moments[power] - (expected[power] * sets.mean + expected[power + 1] * sets.drift) / 2
            half -= (weight[:, None] * own).T @ about
        return half + half.T

    def score_products(self, weights: list[Floats]) -> Floats:
        """Σ U·Uᵀ over patients, where U is a patient's part in the `score` of each weight: the sandwich's middle."""
        rows, sets = self._rows, self._sets
        hazard, relief = (
            np.hstack([terms[0], terms[0] * sets.mean + terms[1] * sets.drift]) for terms in (sets.hazard, sets.relief)
        )
        clocks = [(_cumulative(weight[:, None] * hazard), weight[:, None] * relief) for weight in weights]
        total = np.zeros((len(weights) * rows.x.shape[1],) * 2)
        for block in rows.blocks():
            x, last, parts = rows.x[block], rows.stop[block] - 1, []
            for weight, clock in zip(weights, clocks, strict=True):
                exposure = self._exposure(block, *clock)
                observed = (weight[last] * rows.event[block])[:, None] * (x - sets.expected_of_an_event[last])
                parts.append(observed - exposure[:, :1] * x + exposure[:, 1:])
            own = np.add.reduceat(np.hstack(parts), np.flatnonzero(np.diff(rows.patient[block], prepend=-1)))
            total += own.T @ own
        return total

    def _exposure(self, block: slice, cumulative: Floats, relief: Floats) -> Floats:
        first, stop, event = self._rows.first[block], self._rows.stop[block], self._rows.event[block, None]
        return self._risk[block, None] * (cumulative[stop] - cumulative[first] - event * relief[stop - 1])


def _cumulative(steps: Floats) -> Floats:
    return np.pad(steps.cumsum(0), ((1, 0), (0, 0)))
