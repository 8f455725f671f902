"""A loopback federation under a service manager, with a link to each site that can be cut."""

import signal
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.relay import Relay
from benchmarks.small_federation import write_cohort
from benchmarks.soak_evidence import Evidence, audited_answers
from surlon_sim.loopback import SERVER, LoopbackFederation, edit_toml, wait_until

RUN = "run"
WITNESS = "east"
"""The site that is never killed or restored, so that its memory and its audit log span every study."""
_DELAY = 0.02
_HUNG_AFTER = 600


class TendedFederation(LoopbackFederation):
    def __init__(self, root: Path, evidence: Evidence, interventions: list[str]) -> None:
        """Exact and private studies have other patients, because a site refuses to mix the two on one table."""
        tables = {kind: write_cohort(root / kind, seed=seed) for seed, kind in enumerate(("exact", "private"))}
        super().__init__(root, tables["exact"])
        self.evidence = evidence
        self.relays = {name: Relay(self.port, _DELAY) for name in self.sites}
        self._interventions = interventions
        """Each time that a process stopped by itself, where a person would have had to step in."""
        self._commands: dict[str, tuple[object, ...]] = {}
        self._log_start = 0
        for name, site in self.sites.items():
            edit_toml(
                site.settings_file,
                data={kind: {"path": str(own[name])} for kind, own in tables.items()},
                network={"proxy": self.relays[name].url},
                policy={"max_epsilon": 1e4, "max_delta": 1e-2},
            )

    def begin(self, study: Path, out: Path) -> None:
        self._log_start = self.sites[WITNESS].audit.path.stat().st_size
        self._commands[RUN] = "server", "run", self.server.path, study, "--out", out
        self.spawn(RUN, *self._commands[RUN])

    def answered(self) -> int:
        """How many different questions the present study has had answered."""
        with self.sites[WITNESS].audit.path.open("rb") as log:
            log.seek(self._log_start)
            return len({entry["request_sha256"] for entry in audited_answers(log.read())})

    def has_finished(self) -> bool:
        return self.processes[RUN].poll() == 0

    def tend_until(self, condition: Callable[[], bool], what: str) -> None:
        def tended() -> bool:
            self._restart_what_has_stopped()
            return condition()

        wait_until(tended, what, _HUNG_AFTER)

    def tend_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.tend_until(lambda: time.monotonic() > end, "the fault to pass")

    def await_answers(self, more: int) -> None:
        target = self.answered() + more
        self.tend_until(lambda: self.has_finished() or self.answered() >= target, "the run to go on")

    def close(self) -> None:
        super().close()
        for relay in self.relays.values():
            relay.close()

    def _restart_what_has_stopped(self) -> None:
        for name in (SERVER, *self.sites, RUN):
            status = self.processes[name].poll()
            if status is None or (name == RUN and status == 0):
                continue
            if status != -signal.SIGKILL:
                self._interventions.append(f"{name} exited with {status}: {self.output(name).splitlines()[-1]}")
                time.sleep(1)
            if name == RUN:
                self.spawn(RUN, *self._commands[RUN])
            elif name == SERVER:
                self.start_server()
            else:
                self.start_site(name)
