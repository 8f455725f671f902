"""The elastic net's share of L1: its defaults, and that training takes them from the study."""

import numpy as np
import pytest

import surlon
from privacy import made_up
from surlon.estimation.fit import fit_model
from surlon.models.optimisers import ElasticNet
from surlon.study.schema import Study
from surlon_sim import simulate
from training import small

MARKED = {"linear score": (0.25,), "network": (0.75,)}
"""No default, so a share that was written down anywhere else shows."""


@pytest.mark.parametrize(
    ("make", "penalizer", "linear", "network"),
    [
        (small.study, None, (0,), (0.5,)),
        (small.study, 0.1, (0,), (0.5,)),
        (small.scan_study, None, (0, 0.9), (0.5,)),
        (small.scan_study, 0.1, (0.5,), (0.5,)),
        (made_up.table_study, None, (0,), (0,)),
        (made_up.scan_study, None, (0,), (0,)),
        (made_up.scan_study, 0.1, (0,), (0,)),
    ],
)
def test_each_default_gives_way_to_the_studys_own(make, penalizer, linear, network):
    study = make(training={"penalizer": penalizer})
    assert (study.l1_ratios("linear score"), study.l1_ratios("network")) == (linear, network)
    for own in (0, 0.3):
        given = study.with_settings(training={"l1_ratio": own})
        assert given.l1_ratios("linear score") == given.l1_ratios("network") == (own,)


@pytest.fixture
def marked(monkeypatch):
    monkeypatch.setattr(Study, "l1_ratios", lambda _, of: MARKED[of])


@pytest.fixture
def applied(monkeypatch):
    """Each penalty whose proximal step was taken, at the coordinator or at a site."""
    penalties, shrink = [], ElasticNet.shrink
    monkeypatch.setattr(ElasticNet, "shrink", lambda self, *given: penalties.append(self) or shrink(self, *given))
    return penalties


def shares(penalty):
    total = penalty.l1 + penalty.l2
    return set((penalty.l1[total > 0] / total[total > 0]).round(9))


@pytest.mark.parametrize("penalizer", [None, 0.1])
def test_the_linear_score_uses_it(penalizer, monkeypatch):
    study = small.study(model={"kind": "cox"}, training={"penalizer": penalizer})
    records = surlon.read_records(study, small.table())
    default, given = (
        fit_model(small.job_of(study.with_settings(training={"l1_ratio": ratio}), records)) for ratio in (None, 0.25)
    )
    monkeypatch.setattr(Study, "l1_ratios", lambda _, of: MARKED[of])
    found = fit_model(small.job_of(study, records))
    assert (default.chosen["l1_ratio"], found.chosen["l1_ratio"]) == ("0", "0.25")
    assert np.array_equal(found.model.predictor.linear, given.model.predictor.linear)
    assert not np.allclose(found.model.predictor.linear, default.model.predictor.linear)


@pytest.mark.parametrize("strategy", ["exact", "fedavg"])
def test_the_network_uses_it(strategy, marked, applied):
    training = {"strategy": strategy, "max_steps": 1, "local_epochs": 1, "penalizer": 0.1}
    study = small.study(model={"linear_path": False}, training=training)
    fit_model(small.job_of(study, surlon.read_records(study, small.table())))
    assert set().union(*map(shares, applied)) == {0.75}


def test_private_training_uses_it(marked, applied):
    study = made_up.scan_study(training={"max_steps": 1, "penalizer": 0.1}, simulation={"sites": 1})
    simulate(study, data=made_up.records_of(made_up.ordinary_patients(40)))
    linear, network = applied[0], applied[-1]
    # The linear score's features are scaled, which weighs L1 by the scale and L2 by its square.
    used = linear.l2 > 0
    assert used.any() and linear.l1[used] ** 2 / linear.l2[used] == pytest.approx(0.1 * 0.25**2 / 0.75)
    assert shares(network) == {0.75}
