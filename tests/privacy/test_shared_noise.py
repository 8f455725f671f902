"""`colluding_sites`: where a share of the noise is enough, and everywhere that it is not."""

import json
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from privacy.made_up import records_of, scan_study, table, table_study
from privacy.one_of_each import questions
from privacy.test_ledger import FLOW, STUDY, Sites
from privacy.test_plan import invoke, study_file
from surlon.core.errors import UserError
from surlon.features.workspace import Workspace
from surlon.privacy import release as releasing
from surlon.protocol.codes import Code, Refusal
from surlon.questions.allocation import budget_of
from surlon.questions.gradients import LocalSteps
from surlon.study.hashing import study_hash
from surlon_client.approval import approve, withdraw
from surlon_client.gate import Admission
from surlon_client.ledger import Ledger
from surlon_client.settings import Policy
from surlon_client.status import site_status
from surlon_client.store import Store
from surlon_sim import FederatedSurvival
from surlon_sim.comparison.variants import Variant
from surlon_sim.loopback import edit_toml
from surlon_sim.simulation import simulate

SHARED = STUDY.with_settings(privacy={"epsilon": 3, "colluding_sites": 1})
WORST = "5.65"
"""At four sites. test_plan.py checks such figures against another accountant."""


@pytest.fixture
def sites(tmp_path, monkeypatch):
    monkeypatch.setattr("surlon.reports.site.write_site_report", lambda *arguments: None)
    with closing(Sites(tmp_path, ["north", "east", "west", "south"])) as four:
        yield four


@pytest.fixture
def drawn(monkeypatch):
    """How often noise of each deviation was added."""
    counts, with_noise = Counter(), releasing.with_noise

    def noted(values, deviation):
        counts[round(deviation, 9)] += 1
        return with_noise(values, deviation)

    monkeypatch.setattr(releasing, "with_noise", noted)
    return counts


def planned(study, whole=()):
    """At four sites, of which three are honest."""
    counts = Counter()
    for release in budget_of(study).releases:
        counts[round(release.noise / (1 if release.name in whole else 3**0.5), 9)] += 4 * release.steps
    return counts


@pytest.mark.parametrize(("strategy", "whole"), [("exact", []), ("fedavg", ["linear score"])])
def test_each_site_adds_its_share_except_in_local_steps(strategy, whole, drawn, tmp_path):
    study = SHARED.with_settings(privacy={"bounds": {}}, training={"strategy": strategy})
    simulate(study, tmp_path, data=table(600))
    assert drawn == planned(study, whole)
    worst = json.loads((tmp_path / "privacy.json").read_text())["worst_case_epsilon"]
    assert f"where all other sites collude, ε = {worst:g}" in (tmp_path / "report.html").read_text()


def test_real_sites_add_the_same_and_show_the_worst_case(sites, drawn):
    shown = []
    sites.folders.approve(SHARED)
    approve(sites.north.path, SHARED, shown.append)
    run = sites.run(SHARED)
    assert drawn == planned(SHARED)
    for text in (shown[0], site_status(sites.north.path)):
        assert f"where all other sites collude, ε = {WORST}" in text
        assert "adding or removing one patient" in text
    assert run.summary.privacy.left["north"] == pytest.approx(10 - float(WORST))


def test_the_plan_shows_the_worst_case(tmp_path):
    shown = " ".join(invoke(study_file(tmp_path, {"epsilon": 3, "colluding_sites": 1})).output.split())
    assert "at most 1 of the 4 sites colludes" in shown and f"collude, ε = {WORST}" in shown


@pytest.mark.parametrize(("believed", "fits"), [(None, False), (2, False), (1, True), (0, True)])
def test_the_worst_case_counts_against_the_cap_unless_the_site_shares_the_assumption(sites, believed, fits):
    policy = {"max_epsilon": 4} | ({} if believed is None else {"colluding_sites": believed})
    edit_toml(sites.north.settings_file, policy=policy)
    if fits:
        approve(sites.north.path, SHARED, lambda _: True)
        assert sites.ask(FLOW, SHARED).code is Code.OK
        assert "left: ε = 1 of 4" in site_status(sites.north.path)
    else:
        with pytest.raises(UserError, match=f"needs {WORST} more. That is its ε if all other sites collude"):
            approve(sites.north.path, SHARED, pytest.fail)


def test_a_stored_share_is_never_given_to_another_roster(sites):
    """Two totals that differ by a site would lay that site's answer bare, with a third of the noise."""
    sites.folders.approve(SHARED)
    assert sites.ask(FLOW, SHARED).code is Code.OK
    with closing(Store(sites.north.database)) as store:
        approval = next(each for each in store.approvals() if each.study == study_hash(SHARED))
    withdraw(sites.north.path, SHARED)
    with pytest.raises(UserError, match="noise shared among other sites"):
        approve(sites.north.path, SHARED.with_settings(federation={"sites": ["north", "east", "west"]}), pytest.fail)
    with closing(Ledger(sites.north.ledger)) as ledger:
        ledger.once(SHARED, approval.data, Policy(), FLOW, pytest.fail, approval.roster)
        with pytest.raises(Refusal, match="noise shared among other sites"):
            ledger.once(SHARED, approval.data, Policy(), FLOW, pytest.fail, approval.roster[:3])
    assert approve(sites.north.path, SHARED, lambda _: True)


def test_a_shared_stage_cannot_be_sent_through_local_steps():
    """A step rule of the coordinator's choosing could shrink the other sites' shares to nothing."""
    study = scan_study(privacy={"colluding_sites": 1}, training={"strategy": "fedavg"})
    local = next(each for each in questions(study) if isinstance(each, LocalSteps))
    local.check(study)
    with pytest.raises(ValueError, match="only training takes local steps"):
        local.replace(gradient=local.gradient.replace(purpose="relevance")).check(study)


def test_a_share_is_never_sent_without_masks():
    with pytest.raises(Refusal, match="only under the masks"):
        Admission(Workspace(SHARED, records_of([]), honest_sites=3), tuple("abcd"), masks=None)


def test_a_total_at_the_end_of_the_range_keeps_its_noise():
    release = budget_of(SHARED).releases[0]
    assert release.noised(np.full(1000, 1e12)).std() == pytest.approx(release.noise, rel=0.1)


def test_too_many_colluding_sites_are_refused_with_the_reason(sites, tmp_path):
    reason = "colluding_sites = 4 leaves no site to add the noise, because the study has 4. Use 0 to 3"
    study = table_study(privacy={"colluding_sites": 4})
    with pytest.raises(UserError, match=reason):
        simulate(study, data=table(40))
    with pytest.raises(UserError, match=reason):
        approve(sites.north.path, study, pytest.fail)
    assert reason in str(invoke(study_file(tmp_path, {"colluding_sites": 4})).exception)


def test_a_comparison_s_single_site_adds_the_whole_noise():
    assert Variant("pooled", pooled=True).applied_to(SHARED).privacy.honest_sites(1) == 1


def test_the_estimator_needs_only_a_budget_and_can_share_the_noise():
    frame = table(600)
    inputs, outcome = frame[["x", "y"]] * 1e4, np.rec.fromarrays([frame.event == 1, frame.time], names="event,time")
    estimator = FederatedSurvival(horizons=6, epsilon=3, expected_patients=600, colluding_sites=1).fit(inputs, outcome)
    assert estimator.model_.study.privacy.colluding_sites == 1
    assert estimator.score(inputs, outcome) > 0.72
