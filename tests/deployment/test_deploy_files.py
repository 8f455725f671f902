"""What can be checked of deploy/ without a container engine."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parents[2] / "deploy"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version", "--short"], capture_output=True, encoding="utf-8")
            if version.returncode == 0 and not version.stdout.startswith("1."):
                return command
    pytest.skip("Docker Compose 2 is not installed")


@pytest.fixture
def promtool():
    return shutil.which("promtool") or pytest.skip("promtool is not installed")


def services_of(compose, *files, **variables):
    options = [part for name in files for part in ("-f", DEPLOY / f"compose.{name}.yaml")]
    environment = os.environ | {"SURLON_INBOX": str(DEPLOY), "SURLON_DATA": str(DEPLOY)} | variables
    return json.loads(run(*compose, *options, "config", "--format", "json", env=environment))["services"]


@pytest.mark.parametrize("files", [["coordinator"], ["site"], ["site", "site.cuda"], ["trial"]], ids="+".join)
def test_containers_are_confined_and_publish_only_the_fleet_port(compose, files):
    services = services_of(compose, *files)
    stages = {text.split()[2]: text for text in (DEPLOY / "Dockerfile").read_text().split("\nFROM ")[1:]}
    for name, service in services.items():
        assert all(port.get("host_ip") == "127.0.0.1" or port["target"] == 8443 for port in service.get("ports", []))
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or Path(volume["source"]).exists()
            assert volume.get("read_only") or volume["target"] in ("/var/lib/surlon", "/backups") or name == "set-up"
        if "build" in service:
            assert service["read_only"]
            assert service["logging"]["driver"] == "local"
            assert "\nUSER 10001\n" in stages[service["build"]["target"]]


def test_each_build_has_its_own_image_which_is_never_pulled(compose):
    found = [
        services_of(compose, "coordinator")["coordinator"],
        services_of(compose, "site")["site"],
        services_of(compose, "site", "site.cuda")["site"],
        services_of(compose, "site", "site.cuda", SURLON_CUDA="cu126")["site"],
    ]
    version = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    assert [(each.get("image"), each["build"].get("args"), each.get("pull_policy")) for each in found] == [
        (f"surlon-coordinator:{version}", None, "never"),
        (f"surlon-site:{version}", None, "never"),
        (f"surlon-site:{version}-cuda", {"SURLON_TORCH": "cuda"}, "never"),
        (f"surlon-site:{version}-cu126", {"SURLON_TORCH": "cu126"}, "never"),
    ]


def test_prometheus_accepts_the_trial_s_settings(promtool):
    run(promtool, "check", "config", DEPLOY / "trial" / "prometheus.yaml")
