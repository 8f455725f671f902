"""`Outcome` against loops over single patients."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from surlon.survival.outcome import Outcome


class Case:
    """In whole tenths, where the loops are exact. Times tie, fall on edges and between them, and outlast the grid."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        patients = random.integers(25)
        self.tenths, self.event = random.integers(0, 16, patients), random.random(patients) < 0.6
        self.edges = np.sort(random.choice(np.arange(1, 13), random.integers(1, 7), replace=False))
        self.group = random.integers(3, size=patients)
        self.outcome = Outcome(self.tenths / 10, self.event)
        self.patients = list(zip(self.tenths.tolist(), self.event.tolist(), strict=True))

    def interval(self, time):
        """One past the last for a time beyond the grid."""
        return next((at for at, edge in enumerate(self.edges) if time <= edge), len(self.edges))


cases = given(st.integers(0, 2**32).map(Case))


@cases
def test_who_is_at_risk_and_who_has_had_the_event(case):
    for tenths in range(16):
        for at in (tenths / 10, tenths * 0.1, 1.5 - (15 - tenths) * 0.1):
            assert case.outcome.at_risk(at).tolist() == [time > tenths for time, _ in case.patients]
            assert case.outcome.event_by(at).tolist() == [event and time <= tenths for time, event in case.patients]


@cases
def test_a_later_clock_and_a_subset(case):
    starts, rows = case.random.integers(8, size=len(case.patients)), np.flatnonzero(case.group)[::-1]
    time, event = case.outcome.since(starts / 10).take(rows)
    assert time.tolist() == [(case.tenths[row] - starts[row]) / 10 for row in rows]
    assert event.tolist() == [case.event[row] for row in rows]


@cases
def test_the_grid_and_its_tables(case):
    last, edges = len(case.edges) - 1, case.edges / 10
    cells, life = [], np.zeros((4, last + 1, 2))
    for (time, event), group in zip(case.patients, case.group, strict=True):
        interval = case.interval(time)
        seen = int(event and interval <= last)
        cells.append((min(interval, last), seen))
        life[group, min(interval, last), seen] += 1
    assert list(zip(*case.outcome.on_grid(edges), strict=True)) == cells
    assert np.array_equal(case.outcome.life_table(edges, case.group, 4), life)
    assert np.array_equal(case.outcome.life_table(edges), life.sum(0, keepdims=True))


@cases
def test_exposure(case):
    pieces = [0, *case.edges]
    share, ended = case.outcome.exposure(tuple(edge / 10 for edge in pieces))
    assert share.shape == ended.shape == (len(case.patients), len(case.edges))
    for patient, (time, event) in enumerate(case.patients):
        for piece, (begin, end) in enumerate(pairwise(pieces)):
            lived = sum(tenth < time for tenth in range(begin, end))
            assert abs(share[patient, piece] - lived / (end - begin)) < 1e-12
            assert ended[patient, piece] == (event and time in range(begin + 1, end + 1))
