"""Two studies of benchmarks/soak.py, with the faults that test_real_processes.py does not have."""

from random import Random

from benchmarks.soak import Outcome, soak
from benchmarks.soak_faults import FAULTS, is_private, schedule
from deployment.cohort import needs_nginx


@needs_nginx
def test_an_exact_and_a_private_study_outlast_restores_and_a_freeze(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    plan = [
        ["restore a site that lost its folder", "freeze the SuperLink"],
        ["restore a coordinator that lost its folder"],
    ]
    list(soak(tmp_path, plan, Random(0), outcome := Outcome()))
    assert outcome.failures == []
    assert outcome.differences == {"exact": [0], "private": [0]}
    assert outcome.mid_run.total() == 3
    assert outcome.evidence.masks()[0] > outcome.evidence.steps()[0] > 30


def test_a_long_soak_has_every_fault_and_loses_no_ledger_in_a_private_study():
    for seed in range(20):
        plan = schedule(30, 3, Random(seed))
        assert {name for faults in plan for name in faults} == FAULTS.keys()
        assert not any(FAULTS[name].loses_noise and is_private(n) for n, faults in enumerate(plan) for name in faults)
        assert not any(FAULTS[name].restarts_service for faults in plan[15:] for name in faults)
