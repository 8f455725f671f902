"""The alert rules and the dashboard, under Prometheus's own tool."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
CASES = Path(__file__).with_name("alerts_test.yaml")


def promtool(*arguments):
    program = shutil.which("promtool") or pytest.skip("promtool is not installed")
    done = subprocess.run([program, *arguments], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_alert_fires_for_its_fault_and_none_when_all_is_well():
    assert "SUCCESS" in promtool("test", "rules", CASES)


def test_every_alert_has_a_case_and_is_explained():
    alerts = set(re.findall(r"alert: (\w+)", (MONITORING / "alerts.yaml").read_text()))
    assert alerts == set(re.findall(r'alertname="(\w+)"', CASES.read_text()))
    assert alerts == set(re.findall(r"`(Surlon\w+)`", (MONITORING.parents[1] / "docs" / "monitoring.md").read_text()))


def test_the_dashboard_s_queries_parse(tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel_{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in promtool("check", "rules", tmp_path / "rules.json")
