from benchmarks.privacy_audit import audit


def test_canaries_are_found_no_better_than_epsilon_allows():
    bound = audit(epsilon=8, runs=3)
    assert bound.any_mechanism < 8
    assert 2 < bound.gaussian < 8


def test_the_audit_catches_a_run_without_noise():
    assert audit(epsilon=1, runs=1, noise_factor=0).any_mechanism > 1
