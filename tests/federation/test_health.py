"""A site is healthy only if it could answer, and says why not."""

import shutil
import sqlite3
from collections import namedtuple
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from federation.linked import Linked
from federation.test_accidents import no_file_beyond
from privacy.made_up import table_study
from surlon.core.files import locked
from surlon.service.health import Health
from surlon.service.monitoring import Endpoints, MonitoringSettings, monitored, report_of
from surlon_client import approve, site_status, withdraw
from surlon_client.health import CHECKS, SiteChecks
from surlon_client.metrics import SiteMetrics
from surlon_client.store import Store
from surlon_server import certificates, renew, revoke, server_status
from surlon_server.metrics import CoordinatorCollector
from surlon_server.progress import ProgressFile, all_progress

PRIVATE = table_study(privacy={"epsilon": 6})
EXACT = table_study(privacy={"epsilon": None})


@pytest.fixture
def linked(tmp_path, monkeypatch):
    with closing(Linked(tmp_path, ("east", "north", "west"), monkeypatch)) as federation:
        yield federation


@pytest.fixture
def east(linked, monkeypatch):
    """Each look is two minutes after the last."""
    site, clock = linked.sites["east"], SimpleNamespace(now=0.0)
    monkeypatch.setattr("surlon_client.health.time", SimpleNamespace(monotonic=lambda: clock.now))
    site.health, site.metrics, site.table = Health(CHECKS, site.state), SiteMetrics(), linked.root / "east.csv"
    site.health.note("link", [])
    site.approve = lambda study, **terms: approve(site.path, study, bool, trust_coordinator=True, **terms)

    def failing(certificate=None):
        clock.now += 120
        checks.run(certificate)
        return {sample.labels["check"] for sample in next(site.health.collect()).samples if sample.value}

    with closing(SiteChecks(site, site.health, site.metrics)) as checks:
        site.failing = failing
        yield site


def replace_by_a_copy(path):
    shutil.copy(path, copy := path.with_name("copy"))
    copy.replace(path)


def replace_by_a_folder(path):
    path.unlink()
    path.mkdir()


def drop_last_line(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))


DAMAGE = {
    "ledger lost": (lambda site: site.ledger.unlink(), "ledger", "ledger.sqlite has been removed"),
    "ledger swapped": (lambda site: replace_by_a_copy(site.ledger), "ledger", "removed or replaced"),
    "ledger emptied": (lambda site: site.ledger.write_bytes(b""), "ledger", "ledger.sqlite is empty"),
    "database garbled": (lambda site: site.database.write_bytes(b"x" * 9999), "database", "not a database"),
    "audit unwritable": (lambda site: replace_by_a_folder(site.audit.path), "audit", "audit.jsonl: Is a directory"),
    "audit cut": (lambda site: drop_last_line(site.audit.path), "audit", "lost its last lines"),
    "settings garbled": (lambda site: site.settings_file.write_text("name = "), "settings", "site.toml"),
    "keys lost": (lambda site: site.keys_file.unlink(), "settings", "keys.json: No such file"),
    "results lost": (lambda site: site.results.rmdir(), "disk", "results: No such file"),
    "table lost": (lambda site: site.table.unlink(), "data", "can no longer be read"),
    "table changed": (lambda site: drop_last_line(site.table), "data", "no longer holds the data"),
    "no such GPU": (
        lambda site: site.settings_file.write_text(site.settings_file.read_text().replace('"auto"', '"cuda:99"')),
        "device",
        "no device 'cuda:99'",
    ),
}


@pytest.mark.parametrize(("damage", "check", "words"), DAMAGE.values(), ids=DAMAGE)
def test_each_fault_fails_its_own_check_with_the_cause(east, damage, check, words):
    east.approve(EXACT)
    assert east.failing() == set()
    damage(east)
    assert east.failing() == {check}
    assert words in east.health.problems[0]


def test_a_full_disk_fails_whether_or_not_it_counts_free_bytes(east, monkeypatch):
    with no_file_beyond(0):
        failing = east.failing()
    assert failing == {"disk"}
    assert east.failing() == set()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Disk", "total free")(2**40, 2**26))
    assert east.failing() == {"disk"}


def test_a_database_that_another_program_holds_fails(east, monkeypatch):
    with closing(sqlite3.connect(east.ledger)) as other:
        other.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr("surlon.service.health._LOCK_PATIENCE", 0)
        assert east.failing() == {"ledger"}
    assert east.failing() == set()


def test_data_pass_again_once_they_are_back_or_the_study_is_withdrawn(east):
    study, rows = east.approve(EXACT), east.table.read_text()
    for mend in (lambda: east.table.write_text(rows), lambda: withdraw(east.path, study)):
        east.table.unlink()
        assert east.failing() == {"data"}
        mend()
        assert east.failing() == set()


def test_unchanged_data_are_not_read_again_and_one_study_is_read_at_a_time(east, monkeypatch):
    east.approve(EXACT)
    east.approve(EXACT.with_settings(seed=1))
    assert [east.failing(), east.failing()] == [{"data"}, set()]
    monkeypatch.delattr("surlon_client.health.ApprovedData")
    assert east.failing() == set()


def test_a_private_study_s_health_follows_its_copy_and_never_the_site_s_files(east):
    study = east.approve(PRIVATE)

    def shown():
        return east.failing(), east.health.warnings, generate_latest(east.metrics.registry)

    before = shown()
    assert before[0] == set()
    for change in (drop_last_line, type(east.table).unlink):
        change(east.table)
        assert shown() == before
    (copy,) = east.snapshot(study).glob("*.npz")
    copy.write_bytes(copy.read_bytes()[:-50])
    assert east.failing() == {"data"}
    assert "is damaged" in east.health.problems[0]


def test_expiries_and_warnings_show_and_leave_no_series_behind(east, caplog):
    study, value = east.approve(EXACT, expires="10d"), east.metrics.registry.get_sample_value
    with closing(Store(east.database)) as store:
        store.warn(study, "units", ["'age' seems to be in months."])
    assert east.failing(datetime.now(UTC) + timedelta(days=29)) == set()
    assert [warning.split(" expires")[0] for warning in east.health.warnings] == [
        f"The approval of {EXACT.name!r} ({study[:12]})",
        "The coordinator's certificate",
    ]
    assert "WARNING: The approval of" in site_status(east.path)
    assert value("surlon_node_study_warned", {"study": study[:12]}) == 1
    assert value("surlon_node_approval_expiry_timestamp_seconds", {"study": study[:12]}) > datetime.now().timestamp()
    withdraw(east.path, study)
    assert east.failing(datetime.now(UTC) + timedelta(days=31)) == set()
    assert east.health.warnings == []
    assert study[:12].encode() not in generate_latest(east.metrics.registry)


def test_both_ends_warn_of_an_expiring_authority_and_the_coordinator_of_its_certificate(linked, monkeypatch):
    server, site = linked.server, linked.sites["east"]
    assert "WARNING" not in server_status(server.path) + site_status(site.path)
    monkeypatch.setattr(certificates, "_AUTHORITY_LIFE", timedelta(days=179))
    monkeypatch.setattr(certificates, "_CERTIFICATE_LIFE", timedelta(days=29))
    renew(server.path, authority=True)
    server.federation().write(site.federation_file)
    assert "WARNING: The certificate expires on" in server_status(server.path)
    assert "WARNING: The authority expires on" in server_status(server.path)
    assert "WARNING: The coordinator's certificate authority expires on" in site_status(site.path)


def test_causes_go_only_to_whoever_can_read_the_folder_and_a_hung_thread_is_one(tmp_path):
    health, file, registry = Health(["data"], tmp_path), tmp_path / "endpoints.json", CollectorRegistry()
    with monitored(MonitoringSettings(), 0, registry, health, file):
        assert report_of(file).problems == ["The process is starting."]
        health.note("data", ["SECRET-Müller " * 9999] * 99)
        assert report_of(file).problems[0].startswith("SECRET-Müller")
        assert b"SECRET" not in generate_latest(registry)
        Endpoints.read(file).model_copy(update={"token": ""}).write(stranger := tmp_path / "stranger.json")
        assert "SECRET" not in str(report_of(stranger))
        health.note("data", [])
        assert report_of(file).problems == []
        health.working_on("one request", -1)
        assert "busy with one request" in report_of(file).problems[0]
    assert "not running" in report_of(file).problems[0]


def test_a_process_that_starts_on_a_full_disk_is_found_once_there_is_room(tmp_path):
    health, file = Health(["disk"], tmp_path), tmp_path / "endpoints.json"
    with ExitStack() as stack:
        with no_file_beyond(0):
            stack.enter_context(monitored(MonitoringSettings(), 0, CollectorRegistry(), health, file))
        health.note("disk", [])
        assert report_of(file).problems == []


def test_an_approval_that_names_a_revoked_site_is_warned_of(east, linked):
    east.approve(EXACT)
    revoke(linked.server.path, "west").write(east.federation_file)
    assert east.failing() == set()
    assert "names revoked keys of west" in east.health.warnings[0]


def test_a_killed_run_shows_as_halted_and_a_year_of_runs_leaves_few_series(linked, tmp_path):
    registry = CollectorRegistry()
    registry.register(CoordinatorCollector(linked.server))
    (out := tmp_path / "out").mkdir()
    with ExitStack() as process:
        process.enter_context(locked(out))
        ProgressFile(linked.server, "killed", "study", out).note(last_trip_at=0, at_once=True)
        assert registry.get_sample_value("surlon_run_halted", {"study": "study", "run": "killed"}) == 0
        ProgressFile(linked.server, "killed", "study", out)
    assert registry.get_sample_value("surlon_run_halted", {"study": "study", "run": "killed"}) == 1

    def after(runs):
        for run in runs:
            ProgressFile(linked.server, str(run), "study", out).note(state="finished", at_once=True)
        return len(all_progress(linked.server)), generate_latest(registry).count(b"\n")

    assert after(range(25)) == after(range(25, 40))
    assert linked.server.progress_file("killed").exists()
