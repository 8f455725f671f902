"""Health, metrics and membership, on the real processes of one site and its coordinator."""

import os
import re
import signal
import ssl
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from deployment.cohort import needs_nginx
from federation import toy
from surlon.protocol.codes import Code
from surlon.protocol.messages import Header, Reply, Request, Terms
from surlon.service.monitoring import Endpoints, is_healthy, report_of
from surlon_client import approve, diagnose, join
from surlon_client.membership import leave, renew_keys
from surlon_server import certificates, enrol, renew, server_status
from surlon_server.progress import ProgressFile
from surlon_sim.loopback import SERVER, LoopbackFederation, edit_toml, wait_until

pytestmark = needs_nginx
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    root = tmp_path_factory.mktemp("health")
    with closing(LoopbackFederation(root, {"east": toy.write_table(root / "table.csv")})) as federation:
        federation.site = federation.sites["east"]
        edit_toml(federation.site.settings_file, policy={"require_secure_aggregation": False})
        approve(federation.site.path, toy.study(), bool, trust_coordinator=True, expires="90d")
        federation.start()
        yield federation


def eventually(condition, what):
    wait_until(lambda: time.sleep(0.1) or condition(), what, 60)


def scrape(folder):
    return httpx.get(Endpoints.read(folder.endpoints).metrics, trust_env=False, timeout=60).text


def test_a_connected_site_whose_data_are_gone_is_not_healthy_and_says_why(live):
    (live.root / "table.csv").rename(live.root / "moved.csv")
    try:
        eventually(lambda: not is_healthy(live.site.endpoints), "the site to notice")
        assert live.spawn("health", "site", "health", live.site.path).wait(120) == 1
        assert re.search(r"cannot be answered.*table\.csv", live.output("health"), re.S)
        assert 'surlon_check_failing{check="data"} 1.0' in scrape(live.site)
        assert "east: connected" in server_status(live.server.path)
    finally:
        (live.root / "moved.csv").rename(live.root / "table.csv")
    live.await_healthy("east")


def test_a_coordinator_whose_nginx_is_frozen_is_not_healthy(live):
    nginx = int(re.findall(r"nginx runs as process (\d+)", live.output(SERVER))[-1])
    os.killpg(nginx, signal.SIGSTOP)
    try:
        eventually(lambda: not is_healthy(live.server.endpoints), "the coordinator to notice")
        assert "PROBLEM: nginx does not answer" in server_status(live.server.path)
    finally:
        os.killpg(nginx, signal.SIGCONT)
    live.await_healthy(SERVER)


def test_a_coordinator_that_serves_a_certificate_which_sites_refuse_is_not_healthy(live):
    live.server.identity.write_text(certificates.issue(live.server.authority.read_text(), "other.example"))
    try:
        eventually(lambda: "sites refuse the certificate" in str(report_of(live.server.endpoints)), "the refusal")
    finally:
        renew(live.server.path)
    live.await_healthy(SERVER)


def test_every_metric_in_the_alerts_the_dashboard_and_the_manual_is_served(live):
    progress = ProgressFile(live.server, "0" * 32, "study", live.root)
    progress.note_step("fitting", 1, 0.5)
    request = Request(Header(terms=Terms(study="0" * 64, roster="0" * 64, run="0" * 32), kind="close"))
    progress.note_trip([request], {"east": [Reply(Code.POLICY)]}, 1)
    progress.note(at_once=True)
    files = *(ROOT / "deploy" / "monitoring").iterdir(), ROOT / "docs" / "monitoring.md"
    named = set(re.findall(r"\bsurlon_(?!client|server)\w+", "".join(file.read_text() for file in files)))

    def served():
        families = list(text_string_to_metric_families(scrape(live.server) + scrape(live.site)))
        whole = {family.name + "_total" * (family.type == "counter") for family in families}
        return whole | {sample.name for family in families for sample in family.samples}

    eventually(lambda: "surlon_node_certificate_expiry_timestamp_seconds" in served(), "the certificate to be seen")
    assert len(named) > 30
    assert named - served() == set()


def test_a_running_node_goes_through_a_new_authority_new_keys_leaving_and_joining(live):
    def certificate():
        return ssl.get_server_certificate(("127.0.0.1", live.port), timeout=60)

    def reconnected_by(step):
        before = live.output("east").count("Connected to")
        step()
        eventually(lambda: live.output("east").count("Connected to") > before, "the node to connect anew")
        assert diagnose(live.site.path)[-1].passed

    def joining():
        join(live.site.path, live.server.federation_file, bool)

    earlier = certificate()
    renew(live.server.path, authority=True)
    eventually(lambda: certificate() != earlier, "the new certificate")
    reconnected_by(lambda: renew_keys(live.site.path))
    reconnected_by(lambda: enrol(live.server.path, [live.site.request_file]))
    leave(live.site.path, bool)
    eventually(lambda: "east: not connected" in server_status(live.server.path), "the site to hang up")
    reconnected_by(joining)
    live.await_healthy("east")
    assert not live.site.keys().earlier
