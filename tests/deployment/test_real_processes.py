"""One federation of real processes on loopback: nginx, the SuperLink and three nodes, with TLS and masks."""

import json
import os
import re
import secrets
import signal
import socket
import ssl
import time
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto.fleet_pb2 import PullMessagesRequest, PullMessagesResponse

import surlon
import surlon_sim
from benchmarks.relay import Relay
from deployment.cohort import MARKER, SITES, needs_nginx, write_cohort, write_study
from surlon.core.errors import UserError
from surlon.data.cohort.roles import Selection
from surlon.protocol.codes import Code
from surlon.protocol.messages import MAX_BYTES, MAX_HTTP_BYTES, RECORD, Header, Reply, Request, Terms
from surlon.protocol.roster import roster_hash
from surlon.questions.follow_up import FollowUpCounts, FollowUpReach
from surlon.service.monitoring import Endpoints, is_healthy
from surlon.study.hashing import study_hash
from surlon_client import approve, diagnose, init_site, join, open_offers, site_status
from surlon_client.fleet import Fleet, LinkProblem, Stage
from surlon_client.folder import SiteFolder
from surlon_server import certificates, enrol, offer, renew, revoke, run_deployed, server_status
from surlon_server.link.grid import LinkGrid
from surlon_sim.loopback import SERVER, LoopbackFederation, edit_toml, wait_until

pytestmark = needs_nginx
DEPLOY = Path(__file__).parents[2] / "deploy"
QUICK = {"model": {"kind": "cox", "linear_path": True}, "name": "quick"}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """West reaches the coordinator through a proxy, and keeps its times in days and a column under another name."""
    root = tmp_path_factory.mktemp("live") / "a b?%20$c;"
    root.mkdir()
    tables = write_cohort(root)
    west = pd.read_csv(tables["west"]).rename(columns={"age": "Alter"})
    west[["month", "followup"]] *= 365.25 / 12
    west.to_csv(tables["west"], index=False)
    with pytest.MonkeyPatch.context() as patch, closing(LoopbackFederation(root, tables)) as federation:
        patch.setenv("OMP_NUM_THREADS", "1")
        with closing(Relay(federation.port)) as federation.relay:
            own = {"main": {"path": str(tables["west"]), "time_unit": "days", "columns": {"age": "Alter"}}}
            edit_toml(federation.sites["west"].settings_file, data=own, network={"proxy": federation.relay.url})
            for site in federation.sites.values():
                edit_toml(site.settings_file, policy={"share_metrics": True})
            federation.tables, federation.study = tables, write_study(root / "study.toml")
            federation.approve(federation.study)
            federation.start()
            yield federation


@pytest.fixture(scope="module")
def undisturbed(live):
    """The run folder, and every reply that came to the coordinator."""
    replies, pull = [], LinkGrid.pull_messages

    def recording(grid, message_ids):
        messages = pull(grid, message_ids)
        replies.extend(Reply.parse(message.content[RECORD]) for message in messages)
        return messages

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LinkGrid, "pull_messages", recording)
        run_deployed(live.server.path, live.study, live.root / "undisturbed")
    return live.root / "undisturbed", replies


def predictions(live, model):
    frame = surlon.predict(model, live.root / "everyone.csv", landmark=6, horizons=[12, 24])
    assert frame["risk_score"].std() > 0.1
    return frame[["risk_score", "survival"]].to_numpy(float)


def audited_questions(site):
    entries = map(json.loads, site.audit.path.read_text().split("\n")[:-1])
    return [entry for entry in entries if entry.get("kind") == "question"]


def scrape(folder):
    return httpx.get(Endpoints.read(folder.endpoints).metrics, trust_env=False, timeout=60).text


def test_three_sites_give_the_simulation_s_results_and_each_keeps_the_model(live, undisturbed):
    out, simulated = undisturbed[0], live.root / "simulated"
    surlon_sim.simulate(live.study, simulated)
    np.testing.assert_allclose(predictions(live, out / "model"), predictions(live, simulated / "model"), atol=1e-3)
    assert {file.name for file in out.iterdir()} == {file.name for file in simulated.iterdir()} | {"deployment.json"}
    pd.testing.assert_frame_equal(pd.read_csv(out / "metrics.csv"), pd.read_csv(simulated / "metrics.csv"), atol=1e-3)
    terms = json.loads((out / "deployment.json").read_text())["terms"]
    for site in live.sites.values():
        results = site.result_folder(terms["study"], terms["run"])
        np.testing.assert_array_equal(predictions(live, results / "model"), predictions(live, out / "model"))
        assert (results / "report.html").exists()
        assert str(results) in site_status(site.path)


def test_the_sites_validate_a_trained_model_as_a_simulation_does(live, undisturbed):
    out, options = live.root / "validation", {"evaluate": undisturbed[0] / "model", "recalibrate": True}
    found = run_deployed(live.server.path, live.study, out, **options)
    pd.testing.assert_frame_equal(found.metrics, surlon_sim.simulate(live.study, **options).metrics, atol=1e-3)
    assert run_deployed(live.server.path, live.study, out, **options) is None
    with pytest.raises(UserError, match="another --evaluate"):
        run_deployed(live.server.path, live.study, out)


def test_a_study_outlasts_every_fault_in_mid_training_and_ends_the_same(live, undisturbed):
    out, east = live.root / "disturbed", live.sites["east"]

    def begin():
        return live.spawn("run", "server", "run", live.server.path, live.study, "--out", out)

    def train_a_little():
        def gradients():
            assert run.poll() is None, live.output("run")
            return [entry["question"] for entry in audited_questions(east)].count("SeparableLoss")

        target = gradients() + 5
        wait_until(lambda: gradients() >= target, "five more training steps")

    run = begin()
    train_a_little()
    live.processes["north"].kill()
    live.processes["north"].wait()
    wait_until(lambda: "north (not connected)" in live.output("run"), "the missing site to be named")
    wait_until(lambda: "waiting for north" in server_status(live.server.path), "the status to name it too")
    live.start_site("north")

    train_a_little()
    os.kill(live.child("The SuperLink"), signal.SIGKILL)

    train_a_little()
    live.relay.cut()
    wait_until(lambda: not is_healthy(live.sites["west"].endpoints), "west to notice")
    live.relay.mend()

    train_a_little()
    live.processes[SERVER].kill()
    live.processes[SERVER].wait()
    wait_until(lambda: not diagnose(east.path)[1].passed, "nginx to follow its parent")
    live.spawn(SERVER, "server", "start", live.server.path)

    train_a_little()
    run.kill()
    run.wait()
    assert not (out / "model").exists()
    assert begin().wait(300) == 0, live.output("run")

    np.testing.assert_array_equal(predictions(live, out / "model"), predictions(live, undisturbed[0] / "model"))
    asked = [entry for entry in audited_questions(east) if entry["run"] == audited_questions(east)[-1]["run"]]
    numbers = {entry["number"] for entry in asked}
    assert len(numbers) == len({(entry["number"], entry["reply_sha256"]) for entry in asked if entry["code"] == "ok"})
    assert len(asked) < len(numbers) + 15
    assert run_deployed(live.server.path, live.study, out) is None


def test_an_unapproved_or_altered_study_is_refused_and_no_run_is_overwritten(live, undisturbed):
    altered = write_study(live.root / "altered.toml", training={"penalizer": 0.051})
    with pytest.raises(UserError, match=r"\(not_approved\): this study is not approved there"):
        run_deployed(live.server.path, altered, live.root / "altered")
    with pytest.raises(UserError, match="holds a run of another study"):
        run_deployed(live.server.path, altered, undisturbed[0])


def test_a_study_is_offered_over_the_link_and_runs_nowhere_until_it_is_approved(live):
    study = write_study(live.root / "offered.toml", name="offered")
    assert offer(live.server.path, study) == dict.fromkeys(SITES, False)
    (file,) = open_offers(west := live.sites["west"].path)
    approve(west, file, lambda _: True, trust_coordinator=True)
    assert offer(live.server.path, study) == {"east": False, "north": False, "west": True}
    with pytest.raises(UserError, match=r"(east|north) \(not_approved\)"):
        run_deployed(live.server.path, study, live.root / "offered")


def test_a_changed_roster_needs_approval_and_may_start_from_the_last_checkpoint(live, undisturbed):
    two = write_study(live.root / "two.toml", federation={"sites": ["east", "north"]})
    with pytest.raises(UserError, match=r"\(roster_changed\): it approved this study with other sites"):
        run_deployed(live.server.path, two, live.root / "two")

    two = write_study(two, federation={"sites": ["east", "north"]}, training={"max_steps": 2})
    for name in ("east", "north"):
        edit_toml(live.sites[name].settings_file, policy={"require_secure_aggregation": False})
        assert (
            live.spawn("approve", "site", "approve", live.sites[name].path, two, "--yes", "--trust-coordinator").wait(
                120
            )
            == 0
        )
    assert "the totals of west" in live.output("approve")
    run_deployed(live.server.path, two, live.root / "two")
    run_deployed(live.server.path, two, live.root / "inherited", start_from=undisturbed[0])
    fresh, inherited, earlier = (
        surlon.load_model(live.root / name / "model").predictor.network for name in ("two", "inherited", "undisturbed")
    )
    assert np.abs(inherited - earlier).mean() < np.abs(fresh - earlier).mean()

    for other_split in ({"seed": 1}, {"evaluation": {"folds": 3}}):
        with pytest.raises(UserError, match="held out other patients"):
            run_deployed(live.server.path, write_study(two, **other_split), live.root / "x", start_from=undisturbed[0])


@contextmanager
def asking_north(live):
    """Sends whatever it is given, as a coordinator with a fault or bad intent might."""
    roster = roster_hash(live.server.federation().roster(SITES))
    terms = Terms(study=study_hash(surlon.load_study(live.study)), roster=roster, run=secrets.token_hex(16))

    def send(question, number=0, name=None, message_type="query", **changes):
        header = Header(terms=terms, kind="question", question=name or type(question).__name__, number=number)
        content = RecordDict({RECORD: ConfigRecord(Request(header, *question.pack()).fields() | changes)})
        (reply,) = grid.send_and_receive([Message(content, grid.sites["north"], message_type)], timeout=120)
        assert MARKER not in repr(reply)
        return Reply.parse(reply.content[RECORD]).code

    with closing(LinkGrid(live.server)) as grid:
        yield send


def counts(*edges):
    return FollowUpCounts(edges=np.array(edges), selections=(Selection(role="all"),))


def test_a_site_refuses_bad_questions_and_goes_on(live):
    with asking_north(live) as send:
        assert send(counts(10.0, 90.0)) is Code.OK
        assert send(counts(20.0, 90.0)) is Code.MASK_USED
        assert send(FollowUpReach(), 1, name="EveryRow") is Code.POLICY
        assert send(counts(np.nan), 1) is Code.MALFORMED
        assert send(FollowUpReach(), 1, blob=b"garbage") is Code.MALFORMED
        assert send(FollowUpReach(), 1, message_type="train") is Code.MALFORMED
        assert send(FollowUpReach(), 1, blob=bytes(MAX_BYTES + 1)) is Code.TOO_LARGE
        assert send(FollowUpReach(), 1) is Code.OK


def test_data_that_change_in_mid_study_stop_it_until_they_are_restored(live):
    live.approve(quick := write_study(live.root / "quick.toml", **QUICK))
    table, out = live.tables["north"], live.root / "changed"
    original = table.read_text()

    def lose_a_patient(stage, done, total, loss=None):
        if done == 2:
            table.write_text("".join(original.splitlines(keepends=True)[:-2]))

    try:
        with pytest.raises(UserError, match=r"Site north \(data_changed\): its data have changed since approval"):
            run_deployed(live.server.path, quick, out, watch=lose_a_patient)
    finally:
        table.write_text(original)
    assert 'code="data_changed",run=' in scrape(live.server)
    resumed, simulated = run_deployed(live.server.path, quick, out), surlon_sim.simulate(quick, live.root / "quick")
    np.testing.assert_allclose(predictions(live, resumed.model), predictions(live, simulated.model), atol=1e-3)


def failure(site):
    last = diagnose(site.path)[-1]
    return None if last.passed else f"{last.stage}: {last.detail}"


def test_a_fourth_hospital_breaks_nothing_and_is_refused_before_enrolment_and_after_revocation(live):
    live.approve(quick := write_study(live.root / "fourth.toml", **QUICK, seed=4))
    south, real = SiteFolder(live.root / "south"), live.server.federation()
    member = init_site(south.path, "south", live.tables["east"])
    real.model_copy(update={"sites": (*real.sites, member)}).write(south.federation_file)
    assert "it is not enrolled" in failure(south)

    enrol(live.server.path, [south.request_file])
    join(south.path, live.server.federation_file, lambda _: True)
    live.spawn("south", "site", "start", south.path)
    notices = []
    assert run_deployed(live.server.path, quick, live.root / "fourth", tell=notices.append)
    assert any(notice.startswith("Not taking part: south.") for notice in notices)

    wait_until(lambda: "south: connected" in server_status(live.server.path), "south to connect")
    revoke(live.server.path, "south")
    assert live.processes["south"].wait(120) == 2
    assert "has been revoked" in live.output("south").splitlines()[-1]
    assert "Traceback" not in live.output("south")


def test_site_test_names_what_is_wrong(live, tmp_path, monkeypatch):
    east, copy = live.sites["east"], SiteFolder(tmp_path)
    copy.state.mkdir()
    for name in ("settings_file", "keys_file", "federation_file"):
        getattr(copy, name).write_bytes(getattr(east, name).read_bytes())
    assert [(finding.stage, finding.passed) for finding in diagnose(copy.path)] == [(stage, True) for stage in Stage]

    class Fast(datetime):
        now = staticmethod(lambda zone: datetime.now(zone) + timedelta(seconds=200))

    def no_such_name(*_, **__):
        raise socket.gaierror

    with monkeypatch.context() as patch:
        patch.setattr("surlon_client.fleet.datetime", Fast)
        assert re.match(r"clock: This machine's clock is \d+ s ahead", failure(copy))
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", no_such_name)
        assert failure(copy).startswith("DNS:")

    true = east.federation()
    type(true).model_validate(true.model_dump() | {"ca": certificates.new_authority()}).write(copy.federation_file)
    assert failure(copy).startswith("TLS: The TLS certificate of 127.0.0.1")
    (tmp_path / "bundle.pem").write_text(true.ca)
    edit_toml(copy.settings_file, network={"ca_bundle": "bundle.pem"})
    assert failure(copy) is None

    with closing(Relay(live.port + 1)) as strict:
        edit_toml(copy.settings_file, network={"proxy": strict.url})
        assert failure(copy).startswith("proxy: The proxy does not connect")
    assert failure(copy).startswith("connection: The connection to the proxy")


def raw_status(live, path, length=0):
    """By hand, because an HTTP client would tidy the path and insist on sending the body."""
    context = ssl.create_default_context(cadata=live.server.federation().ca)
    with (
        socket.create_connection(("127.0.0.1", live.port), 60) as plain,
        context.wrap_socket(plain, server_hostname="127.0.0.1") as connection,
    ):
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/protobuf\r\nContent-Length: {length}"
        connection.sendall(f"{head}\r\n\r\n".encode())
        return int(connection.recv(4096).split()[1])


def test_the_public_port_serves_only_a_site_s_calls(live):
    for path in (
        "/v1/control/start-run",
        "/v1/control/register-node",
        "/v1/runtime/push-messages",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/fleet/register-node",
        "/v1/fleet/get-fab",
        "/docs",
    ):
        assert raw_status(live, path) == 403, path
    assert raw_status(live, "/v1/fleet/pull-messages") == 401
    assert raw_status(live, "/v1/fleet/push-messages", 2**21) == 401
    assert raw_status(live, "/v1/fleet/push-messages", MAX_HTTP_BYTES + 1) == 413


def test_a_site_cannot_speak_for_another_or_for_the_coordinator(live):
    with closing(LinkGrid(live.server)) as grid, closing(Fleet(live.sites["east"])) as east:
        east.node = grid.sites["east"]
        question = Message(RecordDict(), grid.sites["north"], "query")
        question.metadata.__dict__["_message_id"] = "0" * 64
        for forged in (question, Message(RecordDict(), reply_to=question)):
            with pytest.raises(LinkProblem, match="status 403"):
                east.push(forged)


def test_a_site_that_hangs_up_counts_as_gone_without_waiting_for_its_lease(live, monkeypatch):
    init_site(folder := live.root / "brief", "brief", live.tables["east"])
    enrol(live.server.path, [folder / "request.json"])
    join(folder, live.server.federation_file, lambda _: True)
    monkeypatch.setattr("surlon_client.fleet.HEARTBEAT_MIN_INTERVAL", 1800)
    with closing(Fleet(SiteFolder(folder))) as fleet:
        fleet.connect()
        assert "brief: connected" in server_status(live.server.path)
        with pytest.raises(LinkProblem):
            fleet._call("pull-messages", PullMessagesRequest(node={"node_id": fleet.node}), PullMessagesResponse, 2)
    wait_until(lambda: "brief: not connected" in server_status(live.server.path), "the lease to end", 60)
    revoke(live.server.path, "brief")


def test_a_renewed_certificate_is_served_without_a_restart(live):
    def served():
        return ssl.get_server_certificate(("127.0.0.1", live.port), timeout=60)

    before = served()
    renew(live.server.path)
    wait_until(lambda: time.sleep(0.1) or served() != before, "the new certificate")
    assert failure(live.sites["east"]) is None


def test_the_alerts_and_the_dashboard_use_only_metrics_that_exist(live, undisturbed):
    scraped = scrape(live.server) + scrape(live.sites["east"])
    used = set(re.findall(r"surlon_\w+", "".join(file.read_text() for file in (DEPLOY / "monitoring").iterdir())))
    assert len(used) > 10
    assert [name for name in used if f" {re.sub('_(sum|count)$', '', name)} " not in scraped] == []
    assert re.search(r'surlon_run_trip_seconds_count\{run="\w+",study="small"\} [1-9]\d+', scraped)
    assert 'surlon_site_up{site="east"} 1.0' in scraped
    assert Endpoints.read(live.server.endpoints).metrics.startswith("http://127.0.0.1:")


def test_no_marker_leaves_a_site_even_after_its_errors(live, undisturbed):
    north, table = live.sites["north"], live.tables["north"]
    rows, settings = table.read_text(), north.settings_file.read_text()
    with asking_north(live) as send:
        try:
            table.write_text(rows.replace(".npy", ".gone", 1))
            assert send(FollowUpReach()) is Code.DATA_CHANGED
            table.write_text(rows)
            # New settings make the site connect anew. That can lose a reply, and `send` does not ask twice.
            before = live.output("north").count("Connected to")
            north.settings_file.write_text(settings.replace('"auto"', f'"{MARKER}-device"'))
            wait_until(lambda: live.output("north").count("Connected to") > before, "north to connect anew")
            assert send(FollowUpReach()) is Code.SITE_ERROR
        finally:
            table.write_text(rows)
            north.settings_file.write_text(settings)
    assert re.search(f"{MARKER}.*gone", north.log_file.read_text())
    assert f"{MARKER}-device" in north.log_file.read_text()

    out, replies = undisturbed
    assert len(replies) > 100
    outside = {file: file.read_bytes() for top in (live.server.path, out) for file in top.rglob("*") if file.is_file()}
    outside |= {file: file.read_bytes() for file in live.root.glob("*.out") if file.stem in (SERVER, "run")}
    outside |= {folder.path: scrape(folder).encode() for folder in (live.server, *live.sites.values())}
    outside["replies"] = b"".join(reply.description.encode() + reply.blob for reply in replies)
    assert [place for place, content in outside.items() if MARKER.encode() in content] == []
