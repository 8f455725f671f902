import pytest

from benchmarks.privacy_audit import COLLUDING, SITES, audit, canary_study
from surlon.questions.allocation import worst_epsilon


def test_canaries_are_found_no_better_than_epsilon_allows():
    bound = audit(epsilon=8, runs=3)
    assert bound.any_mechanism < 8
    assert 2 < bound.gaussian < 8


def test_the_audit_catches_a_run_without_noise():
    assert audit(epsilon=1, runs=1, noise_factor=0).any_mechanism > 1


def test_shared_noise_keeps_epsilon_against_those_whom_it_allows_for_and_the_worst_case_against_all():
    assert 2 < audit(epsilon=8, runs=3, colluders=COLLUDING).gaussian < 8
    worst = worst_epsilon(canary_study(3, shared=True), SITES)
    assert 3 < audit(epsilon=3, runs=20, colluders=SITES - 1).gaussian < worst


@pytest.mark.parametrize("colluders", [None, COLLUDING], ids=["whole", "shared"])
def test_the_audit_catches_halved_noise(colluders):
    assert audit(epsilon=3, runs=8, noise_factor=0.5, colluders=colluders).gaussian > 3
