"""A real federation on this machine: nginx, the SuperLink and one process for each site, all on loopback."""

import os
import re
import socket
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from surlon.core.errors import RunError
from surlon.core.files import write_atomically
from surlon.data.study_file import StudySource
from surlon.service.monitoring import is_healthy
from surlon_client.approval import approve
from surlon_client.folder import SiteFolder, init_site
from surlon_client.membership import join
from surlon_server.enrolment import enrol, init_server
from surlon_server.folder import ServerFolder
from surlon_sim.cohorts.synthetic import SyntheticCohort

SERVER = "server"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition: Callable[[], object], what: str, seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise RunError(f"Waited {seconds:g} s in vain for {what}.")
        time.sleep(0.02)


def edit_toml(path: Path, **tables: Mapping[str, Any]) -> None:
    settings = tomllib.loads(path.read_text(encoding="utf-8"))
    changed = {name: settings.get(name, {}) | dict(table) for name, table in tables.items()}
    write_atomically(path, tomli_w.dumps(settings | changed))


def write_three_hospitals(cohort: SyntheticCohort, root: Path) -> dict[str, Path]:
    """The paper's hospitals, with the two smallest as one, each in a folder of its own. Returns their tables."""
    tables = {}
    for name, parts in {"a": ["A"], "b": ["B"], "c": ["C", "D"]}.items():
        own = cohort.visits["hospital"].isin(parts).to_numpy()
        replace(cohort, visits=cohort.visits[own], scans=cohort.scans[own]).write(root / f"data-{name}")
        tables[name] = root / f"data-{name}" / "visits.csv"
    return tables


class LoopbackFederation:
    def __init__(self, root: Path, tables: Mapping[str, Path]) -> None:
        """Make the folders under `root`, with one site for each table, enrolled and joined. Nothing runs yet."""
        self.root, self.port = root, free_port()
        self.server = ServerFolder(root / "coordinator")
        self.sites = {name: SiteFolder(root / f"site-{index}") for index, name in enumerate(tables)}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.environment: dict[str, str] = {}
        """What the processes get beside this one's environment."""
        self._set_up(tables)

    def _set_up(self, tables: Mapping[str, Path]) -> None:
        init_server(self.server.path, "127.0.0.1", self.port)
        for name, site in self.sites.items():
            init_site(site.path, name, tables[name])
        enrol(self.server.path, [site.request_file for site in self.sites.values()])
        for site in self.sites.values():
            join(site.path, self.server.federation_file, lambda _: True)

    def approve(self, study: StudySource) -> None:
        for site in self.sites.values():
            approve(site.path, study, lambda _: True, trust_coordinator=True)

    def start(self) -> None:
        """Start the coordinator and every site, and wait until all are connected."""
        self.start_server()
        for name in self.sites:
            self.start_site(name)
        for name in (SERVER, *self.sites):
            self.await_healthy(name)

    def start_server(self) -> None:
        self.spawn(SERVER, "server", "start", self.server.path)

    def start_site(self, name: str) -> None:
        self.spawn(name, "site", "start", self.sites[name].path)

    def await_healthy(self, name: str) -> None:
        endpoints = (self.server if name == SERVER else self.sites[name]).endpoints

        def healthy() -> bool:
            if self.processes[name].poll() is not None:
                raise RunError(f"{name} has stopped:\n{self.output(name)}")
            time.sleep(0.1)
            return is_healthy(endpoints)

        wait_until(healthy, f"{name} to be healthy")

    def spawn(self, label: str, *arguments: object) -> subprocess.Popen[bytes]:
        """Run a `surlon` command, whose output is kept under `label`."""
        with self._output_file(label).open("ab") as output:
            command = [sys.executable, "-m", "surlon", *map(str, arguments)]
            self.processes[label] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=os.environ | self.environment
            )
        return self.processes[label]

    def command(self, *arguments: object, status: int = 0) -> str:
        """What a `surlon` command prints. It must end with `status`."""
        self._output_file("command").unlink(missing_ok=True)
        if (found := self.spawn("command", *arguments).wait(600)) != status:
            raise RunError(f"`surlon {' '.join(map(str, arguments))}` ended with {found}:\n{self.output('command')}")
        return self.output("command")

    def child(self, name: str) -> int:
        """The process id of "nginx" or "The SuperLink", as the coordinator last logged it."""
        return int(re.findall(rf"{name} runs as process (\d+)", self.output(SERVER))[-1])

    def output(self, label: str) -> str:
        return self._output_file(label).read_text(encoding="utf-8")

    def close(self) -> None:
        for process in reversed(self.processes.values()):
            process.terminate()
        for process in self.processes.values():
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _output_file(self, label: str) -> Path:
        return self.root / f"{label}.out"
