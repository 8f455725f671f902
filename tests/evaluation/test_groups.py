import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surlon.protocol.fixed_point import encoded_size
from surlon.protocol.messages import MAX_BYTES
from surlon.survival.grid import MAX_INTERVALS
from surlon.survival.metrics.groups import MAX_GROUPS, find_cuts, group_size


def search(scores, size, wanted=()):
    asked = []

    def count(cuts):
        asked.append(cuts[0])
        return [np.bincount(np.searchsorted(cuts[0], scores), minlength=len(cuts[0]) + 1).astype(float)]

    ((cuts, *_),) = find_cuts(count, [len(scores)], [size], [np.array(wanted)], size)
    return np.bincount(np.searchsorted(cuts, scores), minlength=len(cuts) + 1), asked


@given(st.lists(st.floats(-20, 20), min_size=12, max_size=300), st.integers(1, 12), st.lists(st.floats(-20, 20)))
def test_no_group_is_smaller_than_asked(scores, size, wanted):
    assert search(np.array(scores), size, wanted)[0].min() >= size


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (0, 1e-4), (-14, 0.01), (0, 6)])
def test_groups_are_fine_at_any_scale(centre, spread):
    scores = np.random.default_rng(0).normal(centre, spread, 200).clip(-20, 20)
    assert len(search(scores, 1)[0]) >= 198
    assert len(search(scores, 10)[0]) >= 13


def test_a_large_cohort_gets_at_most_1024_groups():
    scores = np.random.default_rng(0).normal(size=100_000)
    sizes, _ = search(scores, group_size(len(scores), 100, min_cell=1))
    assert MAX_GROUPS * 0.7 < len(sizes) <= MAX_GROUPS


def test_a_cohort_too_small_for_two_groups_is_asked_nothing():
    assert search(np.arange(19.0), 10)[1] == []


def test_an_outlying_score_is_not_located():
    scores = np.append(np.random.default_rng(0).normal(size=100), 9.0)
    assert min(np.abs(cuts - 9).min() for cuts in search(scores, 10)[1]) > 0.1


@pytest.mark.parametrize(("intervals", "columns"), [(100, 2), (4000, 4), (MAX_INTERVALS, 4)])
def test_a_table_fits_in_a_message(intervals, columns):
    groups = 10**6 // group_size(10**6, intervals, 1, columns)
    assert encoded_size(groups * intervals * columns, False) < 0.6 * MAX_BYTES
