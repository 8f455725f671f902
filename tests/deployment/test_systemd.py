"""The units, as systemd reads them. None is started."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deployment.cohort import write_cohort
from surlon.core.errors import UserError
from surlon_sim.loopback import LoopbackFederation

UNITS = Path(__file__).parents[2] / "deploy" / "systemd"
SERVICES = [f"surlon-{name}.service" for name in ("site", "server", "backup@site", "backup@server")]

pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")


@pytest.fixture
def analyse(tmp_path):
    """On a machine that has systemd's own units, ours, and the program that they name."""
    shutil.copytree("/lib/systemd/system", tmp_path / "usr/lib/systemd/system", symlinks=True)
    shutil.copytree(UNITS, tmp_path / "etc/systemd/system")
    (tmp_path / "opt/surlon/bin").mkdir(parents=True)
    (tmp_path / "opt/surlon/bin/surlon").touch(0o755)

    def run(*arguments):
        command = ["systemd-analyze", f"--root={tmp_path}", *arguments]
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        # A key that systemd does not know is only a warning.
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
        return done.stdout

    return run


def test_systemd_accepts_every_unit(analyse):
    analyse("verify", *SERVICES, "surlon-backup@site.timer", "surlon-backup@server.timer")


@pytest.mark.parametrize("service", SERVICES)
def test_each_service_is_confined(analyse, service):
    # The exposure runs from 0 to 100.
    findings = json.loads(analyse("security", "--offline=true", "--threshold=20", "--json=short", service))
    met = {finding["json_field"] for finding in findings if finding["set"]}
    assert {"UserOrDynamicUser", "NoNewPrivileges", "ProtectSystem", "ProtectHome", "PrivateTmp"} <= met


@pytest.mark.parametrize("role", ["site", "server"])
def test_a_service_is_restarted_unless_a_person_is_needed(role):
    lines = (UNITS / f"surlon-{role}.service").read_text().splitlines()
    assert {"Restart=always", f"RestartPreventExitStatus={UserError.exit_code}"} <= set(lines)


@pytest.mark.parametrize("role", ["site", "server"])
def test_the_timer_s_command_backs_up_the_folder_that_the_service_runs(role, tmp_path):
    def settings(name):
        text = (UNITS / f"surlon-{name}.service").read_text().replace("%i", role).replace("/var/lib", str(tmp_path))
        return dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))

    service, backup = settings(role), settings("backup@")
    assert service["User"] == backup["User"]
    for name in backup["StateDirectory"].split():
        (tmp_path / name).mkdir()
    federation = LoopbackFederation(tmp_path, write_cohort(tmp_path, patients=3))
    folder = federation.server if role == "server" else federation.sites["north"]
    folder.path.rename(Path(service["WorkingDirectory"], service["ExecStart"].split()[-1]))
    command = [sys.executable, "-m", "surlon", *backup["ExecStart"].split()[1:]]
    subprocess.run(command, cwd=backup["WorkingDirectory"], check=True)
    assert (tmp_path / f"surlon-{role}-backups" / f"{role}.backup").exists()
