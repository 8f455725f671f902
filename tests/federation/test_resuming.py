"""Runs that outlast a change of the roster, and a site or a coordinator that has forgotten what it did."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from federation.linked import Linked
from privacy.made_up import table_study
from surlon.core.errors import UserError
from surlon.features.workspace import Workspace
from surlon.protocol.codes import Code
from surlon_client.epoch import begin_epoch
from surlon_client.ledger import Ledger
from surlon_server import revoke

NAMES = ("east", "north", "west")
PRIVATE = table_study(privacy={"epsilon": 6})
EXACT = table_study(privacy={"epsilon": None})


@pytest.fixture
def linked(tmp_path, monkeypatch):
    with closing(Linked(tmp_path, NAMES, monkeypatch)) as federation:
        yield federation


def spent(linked):
    found = {}
    for name, site in linked.sites.items():
        with closing(Ledger(site.ledger)) as ledger:
            found[name] = sum(charge.epsilon for charge in ledger.charges())
    return found


def weights(run):
    return run.model.predictor.linear


@pytest.mark.parametrize("out", ["run", "another"])
def test_one_more_hospital_does_not_strand_an_open_private_study(linked, out):
    linked.approve(PRIVATE)
    assert linked.run(PRIVATE, until=6) is None
    linked.enrol("south")
    linked.approve(PRIVATE)
    assert linked.run(PRIVATE, out).summary.sites == NAMES
    assert spent(linked) == {"east": 6, "north": 6, "west": 6, "south": 0}
    with pytest.raises(UserError, match="no site can be added"):
        linked.approve(PRIVATE.with_settings(federation={"sites": [*NAMES, "south"]}), ["east"])


@pytest.mark.parametrize(("until", "revoked"), [(3, True), (-1, False)])
def test_a_private_study_finishes_without_a_site_that_has_left(linked, until, revoked):
    linked.enrol("zoo")
    if until < 0:
        linked.approve(trial := PRIVATE.with_settings(privacy={"epsilon": 4}))
        linked.run(trial, "trial")
        until = max(request.header.number for _, request, _ in linked.exchanged)
    linked.approve(PRIVATE)
    before = spent(linked)
    assert linked.run(PRIVATE, until=until) is None
    rest = PRIVATE.with_settings(federation={"sites": NAMES})
    linked.approve(rest, NAMES)
    if revoked:
        revoke(linked.server.path, "zoo")
    run = linked.run(PRIVATE if revoked else rest)
    assert run.summary.sites == NAMES
    assert any(note.startswith("'zoo' left") for note in run.summary.notes)
    assert spent(linked) == {name: epsilon + 6 for name, epsilon in before.items()}
    assert weights(run)[0] > 0 > weights(run)[1]


@pytest.mark.parametrize("study", [EXACT, PRIVATE.with_settings(privacy={"colluding_sites": 2, "epsilon": 3})])
def test_a_study_whose_totals_would_show_the_missing_site_does_not_go_on_without_it(linked, study):
    linked.enrol("zoo")
    linked.approve(study)
    linked.run(study, until=4)
    with pytest.raises(UserError, match="holds a run with other sites"):
        linked.run(study.with_settings(federation={"sites": NAMES}))


@pytest.fixture
def unsteady(monkeypatch):
    """No two answers are the same to the last bit, as on a GPU."""
    ask, random = Workspace.ask, np.random.default_rng(0)

    def unsteadily(site, question):
        answer = ask(site, question)
        return answer + (answer % 1 != 0) * random.uniform(0, 1e-6, answer.shape)

    monkeypatch.setattr(Workspace, "ask", unsteadily)


@pytest.mark.parametrize("new_epoch", [True, False])
def test_a_site_that_has_forgotten_its_answers_takes_no_mask_twice_in_a_new_epoch(linked, unsteady, new_epoch):
    linked.approve(EXACT)
    east = linked.sites["east"]
    shutil.copytree(east.state, linked.root / "earlier")
    linked.run(EXACT, until=12)
    asked = [request for site, request, _ in linked.exchanged if site == "east" and request.header.kind == "question"]
    linked.stop("east")
    shutil.rmtree(east.state)
    shutil.copytree(linked.root / "earlier", east.state)
    if new_epoch:
        begin_epoch(east)
    codes = {linked.handle("east", request.fields()).code for request in asked}
    assert (codes, bool(linked.masks_used_twice())) == (({Code.RESTORED}, False) if new_epoch else ({Code.OK}, True))


@pytest.mark.parametrize("study", [EXACT, PRIVATE])
def test_a_run_goes_on_by_itself_when_a_site_is_restored_in_the_middle(linked, study):
    def restore(site, request):
        if site == "north" and request.header.number == 7:
            linked.stop("north")
            begin_epoch(linked.sites["north"])

    linked.approve(study)
    linked.before = restore
    disturbed = linked.run(study)
    refused_trips = {asked.header.settled for _, asked, reply in linked.exchanged if reply.code is Code.RESTORED}
    assert len(refused_trips) == 1
    linked.before = lambda site, request: None
    np.testing.assert_array_equal(weights(disturbed), weights(linked.run(study, "undisturbed")))
    assert list(linked.server.runs.glob("*.sqlite*")) == []


@pytest.mark.parametrize(("study", "checkpoint"), [(EXACT, "older"), (EXACT, "none"), (PRIVATE, "older")])
def test_a_coordinator_that_has_forgotten_its_last_steps_repeats_them_under_new_masks(linked, study, checkpoint):
    linked.approve(study)
    linked.run(study, until=4)
    shutil.copytree(linked.server.runs, linked.root / "older")
    (linked.root / "none").mkdir()
    linked.run(study, until=14)
    shutil.rmtree(linked.server.runs)
    shutil.copytree(linked.root / checkpoint, linked.server.runs)
    np.testing.assert_array_equal(weights(linked.run(study)), weights(linked.run(study, "undisturbed")))
