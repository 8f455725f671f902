"""A study is approved for the kinds of sum that its run asks for, and no others."""

import pytest

from surlon.questions.catalogue import questions_of
from surlon.questions.evaluation import RankedOutcomes, SubgroupCounts
from surlon.questions.within_sites import WithinSiteSums
from surlon_sim import simulate
from surlon_sim.in_process import SimulatedSite
from training import small

PRIVATE = {"epsilon": 8, "expected_patients": 250, "bounds": {"a": [-4, 4], "b": [-4, 4]}}


@pytest.mark.parametrize(
    ("study_of", "model", "strategy", "privacy"),
    [
        (small.study, {"kind": "cox"}, "fedprox", {}),
        (small.study, {"kind": "cox", "baseline": "site"}, "exact", {}),
        (small.study, {"kind": "promise", "preset": "paper"}, "exact", {}),
        (small.scan_study, {"kind": "surlonformer", "smoothness": 0}, "fedavg", {}),
        (small.scan_study, {"kind": "cnn-lstm"}, "exact", {}),
        (small.scan_study, {"kind": "fpca-cox"}, "exact", {}),
        (small.study, {"kind": "surlonformer"}, "exact", PRIVATE),
        (small.study, {"kind": "surlonformer", "preset": "paper"}, "exact", PRIVATE),
        (small.study, {"kind": "cox"}, "fedavg", PRIVATE),
    ],
)
def test_a_run_asks_for_exactly_the_sums_that_apply(study_of, model, strategy, privacy, monkeypatch):
    asked = set()
    monkeypatch.setattr(SimulatedSite, "notice", lambda self, header, question: asked.add(type(question)))
    training = {"strategy": strategy, "max_steps": 5, "local_epochs": 1, "penalizer": 0.1}
    study = study_of(model=model, training=training, privacy=privacy, simulation={"sites": 1})
    table = small.table(400 if study.model.changes and study.scan_channels else 250)
    simulate(study, data=small.with_scans(study, table) if study.scan_channels else table)
    assert asked == set(questions_of(study).values()) - {WithinSiteSums}  # That takes a second site.


def test_a_table_under_an_l1_penalty_needs_no_information():
    study = small.study(model={"kind": "cox"}, training={"l1_ratio": 0.5})
    assert "Information" not in questions_of(study) and "QuadraticLoss" in questions_of(study)


def test_subgroups_and_exact_ranks_are_needed_only_where_they_are_asked(monkeypatch):
    asked = set()
    monkeypatch.setattr(SimulatedSite, "notice", lambda self, header, question: asked.add(type(question)))
    plain = small.study(model={"kind": "cox"}, data={"categorical": {"arm": [0, 1]}}, simulation={"sites": 1})
    study, table = plain.with_settings(evaluation={"subgroups": ["arm"]}, privacy={"min_cell": 1}), small.table(150)
    simulate(study, data=table.assign(arm=table.index % 2))
    for question in (SubgroupCounts, RankedOutcomes):
        assert question in asked and question in questions_of(study).values()
        assert question not in questions_of(plain).values()
