"""A study without ε needs the operator's express trust."""

import shutil
from contextlib import closing

import pytest
import tomli_w
from typer.testing import CliRunner

from privacy.made_up import table
from privacy.test_ledger import FLOW, STUDY, Sites
from surlon.core.errors import UserError
from surlon.study.hashing import study_hash
from surlon_client.approval import approve, withdraw
from surlon_client.commands import app
from surlon_client.status import site_status
from surlon_sim.loopback import edit_toml

EXACT = STUDY.with_settings(privacy={"epsilon": None})


@pytest.fixture
def site(tmp_path):
    with closing(Sites(tmp_path, ["north"])) as one:
        yield one


def files_of(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}


def refused(site, match, **arguments):
    site.close()
    before = files_of(site.north)
    with pytest.raises(UserError, match=match):
        approve(site.north.path, EXACT, pytest.fail, **arguments)
    assert files_of(site.north) == before


def test_yes_alone_is_refused_and_the_flag_says_what_it_means(site, tmp_path):
    refused(site, "work out single patients' records.*\n.*--trust-coordinator")
    (file := tmp_path / "study.toml").write_text(tomli_w.dumps(EXACT.model_dump(mode="json", exclude_none=True)))
    command = ["approve", str(site.north.path), str(file), "--yes"]
    assert CliRunner().invoke(app, command).exit_code
    assert study_hash(EXACT)[:12] not in site_status(site.north.path)
    assert "No noise is added" in CliRunner().invoke(app, [*command, "--trust-coordinator"]).output
    assert study_hash(EXACT)[:12] in site_status(site.north.path)


def test_the_flag_does_not_override_the_policy(site):
    edit_toml(site.north.settings_file, policy={"require_privacy": True})
    refused(site, "require_privacy is true", trust_coordinator=True)


def test_charged_data_are_refused_under_any_name_and_other_data_are_not(site, tmp_path):
    site.ask(FLOW)
    withdraw(site.north.path, STUDY)
    refused(site, "has been charged for the private study", trust_coordinator=True)
    table(50, 9).to_csv(tmp_path / "other.csv", index=False)
    paths = {"alias": site.tables["north"], "other": tmp_path / "other.csv"}
    edit_toml(site.north.settings_file, data={name: {"path": str(path)} for name, path in paths.items()})
    refused(site, "has been charged", trust_coordinator=True, data_set="alias")
    assert approve(site.north.path, EXACT, lambda _: True, trust_coordinator=True, data_set="other")


def test_charged_data_are_refused_in_a_copy_and_after_the_names_are_swapped(site, tmp_path):
    site.ask(FLOW)
    table(50, 9).to_csv(tmp_path / "other.csv", index=False)
    paths = {"main": tmp_path / "other.csv", "copy": shutil.copy(site.tables["north"], tmp_path / "copy.csv")}
    edit_toml(site.north.settings_file, data={"old": {"path": str(site.tables["north"])}})
    edit_toml(site.north.settings_file, data={name: {"path": str(path)} for name, path in paths.items()})
    refused(site, "has been charged", trust_coordinator=True, data_set="old")
    refused(site, "has been charged", trust_coordinator=True, data_set="copy")
