"""Derivatives of the Cox partial likelihood with Efron's handling of ties, as sums over one site's rows.

A slot is one time in one stratum. Every sum is taken about the risk sets' means x̄, which may be those of all sites.
It then adds up over sites, and an error in x̄ or in the hazard moves it to second order only.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from surlon.core.arrays import Floats, Integers
from surlon.core.blocks import by_patient, first_rows, patient_blocks, row_blocks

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

    @cached_property
    def ending(self) -> Integers:
        """(rows,) 2·stop + event: the row's place in a table shaped (slots + 1, 2)."""
        return 2 * self.stop + self.event

    @cached_property
    def events(self) -> Integers:
        return np.bincount(self.ending, minlength=2 * self.slots + 2)[3::2]

    @cached_property
    def enter_late(self) -> bool:
        return bool(self.first.any())

    def risk(self, beta: Floats) -> Floats:
        return np.exp((self.x @ beta).clip(-_LARGEST_SCORE, _LARGEST_SCORE))

    def moments(self, risk: Floats) -> Floats:
        """(2, slots, 1 + columns) Σ risk·(1, x) over each slot's risk set, and over its events."""

        def by(group: Integers, groups: int) -> Floats:
            members = csc_array((risk, group, np.arange(len(group) + 1)), (groups, len(group)))
            return np.column_stack([np.bincount(group, risk, groups), members @ self.x])

        ending = by(self.ending, 2 * self.slots + 2)
        leaving = ending[2::2] + ending[3::2] - (by(self.first, self.slots + 1)[1:] if self.enter_late else 0)
        return np.stack([leaving[::-1].cumsum(0)[::-1], ending[3::2]])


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
        (at_risk, failing), starts, some = moments[..., 0], events.cumsum() - events, events > 0
        share = (np.arange(events.sum()) - starts.repeat(events)) / events.repeat(events)
        # Rounding in a running sum must not leave a risk set smaller than its own events.
        at_risk = np.where(some, np.maximum(at_risk, failing), 1)
        inverse = 1 / (at_risk.repeat(events) - share * failing.repeat(events))
        tilt, mean = share * inverse, moments[0, :, 1:] / at_risk[:, None] * some[:, None]
        drift = failing[:, None] * mean - moments[1, :, 1:]

        def total(terms: Floats) -> Floats:
            sums = np.zeros((len(events), 1))
            sums[some, 0] = np.add.reduceat(terms, starts[some])
            return sums

        # As t = f / R, a factor f turns tᵐ / R into tᵐ⁺¹.
        powers = tilt, (squared := tilt * tilt), squared * tilt
        hazard = np.stack([total(inverse), *(total(each * inverse) for each in powers[:2])])
        relief = np.stack([total(each) for each in powers])
        return cls(hazard, relief, mean, drift, mean + relief[0] / np.maximum(events, 1)[:, None] * drift)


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
        return _at_events(weight)[rows.ending] @ rows.x - weight @ (of_events + self.offset)

    def margins(self, weight: Floats) -> Floats:
        """Σ w·expected·(1, x)"""
        return weight @ np.hstack([self._expected[0], self._first_moments[0]])

    def information(self, weight: Floats, withheld: NDArray[np.bool_]) -> Floats:
        """Σ w·expected·(x − x̄)(x − x̄)ᵀ, less Σ w·expected·x xᵀ in the `withheld` entries."""
        rows, sets, expected = self._rows, self._sets, self._expected
        exposure = self._exposure(slice(None), *self._clock(weight[:, None], sets.hazard[0], sets.relief[0]))
        half = np.zeros((rows.x.shape[1],) * 2)
        for block in row_blocks(*rows.x.shape):
            half += (rows.x[block] * exposure[block]).T @ rows.x[block] / 2
        half[withheld] = 0
        for power, about in enumerate((sets.mean, sets.drift)):
            own = self._first_moments[power] - (expected[power] * sets.mean + expected[power + 1] * sets.drift) / 2
            half -= (weight[:, None] * own).T @ about
        return half + half.T

    def score_products(self, weights: list[Floats]) -> Floats:
        """Σ U·Uᵀ over patients, where U is a patient's part in the `score` of each weight: the sandwich's middle."""
        rows, sets, by_slot = self._rows, self._sets, np.stack(weights, axis=1)
        # U = x·(observed − expected) + expected·x̄ − observed·x̄, in which each x̄ comes from a table of the slots.
        means = (terms[0] * sets.mean + terms[1] * sets.drift for terms in (sets.hazard, sets.relief))
        clock = self._clock(by_slot[:, :, None], *(mean[:, None] for mean in means))
        of_events = _at_events(by_slot[:, :, None] * sets.expected_of_an_event[:, None])
        expected = self._exposure(slice(None), *self._clock(by_slot, sets.hazard[0], sets.relief[0]))
        residual = _at_events(by_slot)[rows.ending] - expected
        total = np.zeros((len(weights) * rows.x.shape[1],) * 2)
        for block, firsts in patient_blocks(first_rows(rows.patient), len(rows.x), 2 * len(total)):
            parts = self._exposure(block, *clock)
            parts -= of_events.take(rows.ending[block], axis=0)
            parts += residual[block, :, None] * rows.x[block, None]
            own = by_patient(np.add, parts.reshape(len(parts), -1), firsts)
            total += own.T @ own
        return total

    @staticmethod
    def _clock(weight: Floats, hazard: Floats, relief: Floats) -> tuple[Floats, Floats]:
        """The weighted cumulative hazard at each `first`, and at each `ending`."""
        steps = weight * hazard
        cumulative = np.concatenate([np.zeros((1, *steps.shape[1:])), steps.cumsum(0)])
        return cumulative, cumulative.repeat(2, axis=0) - _at_events(weight * relief)

    def _exposure(self, block: slice, entering: Floats, ending: Floats) -> Floats:
        exposure = ending.take(self._rows.ending[block], axis=0)
        if self._rows.enter_late:
            exposure -= entering.take(self._rows.first[block], axis=0)
        exposure *= self._risk[block].reshape(-1, *[1] * (exposure.ndim - 1))
        return exposure


def _at_events(by_slot: Floats) -> Floats:
    """A table by `CoxRows.ending`: the slot's entry for a row with an event, and 0 for any other."""
    table = np.zeros((2 * len(by_slot) + 2, *by_slot.shape[1:]))
    table[3::2] = by_slot
    return table
