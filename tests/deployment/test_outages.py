"""Whatever befalls the link, a node comes back by itself. The coordinator's processes are real."""

import errno
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime, timedelta

import pytest
from flwr.app import Message, RecordDict

from deployment.cohort import needs_nginx
from deployment.nodes import echo, serving
from federation import toy
from surlon.core.errors import UserError
from surlon_client.fleet import Fleet, LinkProblem, Stage
from surlon_client.folder import SiteFolder, init_site
from surlon_client.membership import join
from surlon_server import certificates
from surlon_server.enrolment import enrol, revoke
from surlon_server.link.grid import LinkGrid
from surlon_sim.loopback import SERVER, LoopbackFederation, wait_until

pytestmark = needs_nginx


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    root = tmp_path_factory.mktemp("outages")
    with closing(LoopbackFederation(root, {"first": toy.write_table(root / "table.csv")})) as federation:
        federation.spawn(SERVER, "server", "start", federation.server.path)
        federation.await_healthy(SERVER)
        yield federation


@pytest.fixture
def site(live, tmp_path):
    init_site(tmp_path, tmp_path.name, live.root / "table.csv")
    enrol(live.server.path, [tmp_path / "request.json"])
    join(tmp_path, live.server.federation_file, lambda _: True)
    return SiteFolder(tmp_path)


@contextmanager
def frozen_superlink(live):
    process = int(re.findall(r"The SuperLink runs as process (\d+)", live.output(SERVER))[-1])
    os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process, signal.SIGCONT)


def shift_clock(patch, shift):
    class Shifted(datetime):
        now = staticmethod(lambda zone: datetime.now(zone) + timedelta(seconds=shift()))

    patch.setattr("surlon_client.fleet.datetime", Shifted)


def test_calls_to_connect_that_piled_up_during_a_freeze_are_all_accepted(live, site):
    """A node tries anew every 20 s, so a long freeze leaves several of its calls in the queue."""
    with closing(Fleet(site)) as fleet, ThreadPoolExecutor(6) as pool:
        fleet.connect()
        with frozen_superlink(live):
            calls = [pool.submit(fleet.connect) for _ in range(6)]
            time.sleep(1)
        assert [call.exception() for call in calls] == [None] * 6


def test_a_signature_that_went_stale_on_its_way_is_not_blamed_on_the_clock(site, monkeypatch):
    shifts = iter([-400])
    shift_clock(monkeypatch, lambda: next(shifts, 0))
    with closing(Fleet(site)) as fleet, pytest.raises(LinkProblem, match="status 401") as caught:
        fleet.connect()
    assert caught.value.stage is Stage.SUPERLINK


def test_a_node_that_froze_in_mid_call_does_not_think_its_clock_fast(site, monkeypatch):
    shifts = iter([0])
    shift_clock(monkeypatch, lambda: next(shifts, 70))
    with closing(Fleet(site)) as fleet:
        fleet.probe()
        assert abs(fleet.clock_ahead) < 2


def test_a_node_waits_for_a_coordinator_that_has_forgotten_it(live, site):
    now = live.server.federation()
    with serving(site) as node:
        node.await_connection()
        now.model_copy(update={"sites": now.sites[:-1]}).write(live.server.federation_file)
        node.await_error(Stage.ENROLMENT)
        enrol(live.server.path, [site.request_file])
        node.await_connection()


def test_a_node_that_starts_with_a_wrong_clock_waits_until_it_is_set(site, monkeypatch):
    shift = [200]
    shift_clock(monkeypatch, lambda: shift[0])
    with serving(site) as node:
        node.await_error(Stage.CLOCK)
        shift[0] = 0
        node.await_connection()


def test_a_node_that_starts_with_a_wrong_certificate_waits_for_the_right_one(site):
    true = site.federation()
    type(true).model_validate(true.model_dump() | {"ca": certificates.new_authority()}).write(site.federation_file)
    with serving(site) as node:
        node.await_error(Stage.TLS)
        true.write(site.federation_file)
        node.await_connection()


def test_a_node_that_cannot_audit_a_reply_sends_none_and_goes_on(live, site):
    failures = [OSError(errno.ENOSPC, "No space left on device")]

    def full_once(message, context):
        if failures:
            raise failures.pop()
        return echo(message, context)

    with serving(site, full_once) as node, closing(LinkGrid(live.server)) as grid:
        node.await_connection()
        address = grid.sites[site.settings().name]
        lost = grid.push_messages([Message(RecordDict(), address, "query")])
        wait_until(lambda: not failures, "the node to fail")
        assert grid.send_and_receive([Message(RecordDict(), address, "query")], timeout=60)
        assert grid.pull_messages(lost) == []


def test_a_node_outlasts_the_loss_of_the_superlink_s_database(live, site):
    with serving(site) as node:
        node.await_connection()
        for file in live.server.state.glob(f"{live.server.link_database.name}*"):
            file.unlink()
        with closing(LinkGrid(live.server)) as grid:
            question = Message(RecordDict(), grid.sites[site.settings().name], "query")
            assert grid.send_and_receive([question], timeout=90)


def test_only_revocation_ends_a_node(live, site):
    with serving(site) as node:
        node.await_connection()
        revoke(live.server.path, site.settings().name)
        with pytest.raises(UserError, match="has been revoked"):
            node.result(60)
