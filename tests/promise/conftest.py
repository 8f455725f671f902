import numpy as np
import pytest

from surlon_sim.simulation import simulate
from training import small


@pytest.fixture(scope="session")
def curved():
    """Risk rises at both ends of `a`, which a linear score without summaries cannot say."""
    table = small.table(1100, risk=lambda a, b: 2 * np.abs(a) - 1.5 + b / 2)
    study = small.study(model={"kind": "promise", "summaries": False}, training={"max_steps": 30, "penalizer": 0.1})
    return study.with_settings(simulation={"sites": 2}), table


@pytest.fixture(scope="session")
def run(curved, tmp_path_factory):
    study, table = curved
    folder = tmp_path_factory.mktemp("promise") / "run"
    return simulate(study, folder, data=table), folder
