"""A federation that release 0.1.0 made and was killed in, upgraded in place by the changelog's steps.

python -m benchmarks.upgrade

It needs a clone with its history, from which it takes that release's code. Every step is a `surlon` command.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer

import surlon_sim
from benchmarks.small_federation import MARKER, predictions, private, write_cohort, write_study
from benchmarks.soak_evidence import audited_answers, noisy_answers
from surlon.core.errors import RunError
from surlon_sim.loopback import SERVER, LoopbackFederation, wait_until

RELEASED = "6b8ab6f"
_CLONE = Path(__file__).parents[1]
_PACKAGES = ("shared", "client", "server", "simulations")
_STEPS = 20

Check = tuple[str, bool]


class ReleasedFederation(LoopbackFederation):
    """Its commands run 0.1.0's code, until `environment` is cleared."""

    def _set_up(self, tables: Mapping[str, Path]) -> None:
        code = self.root / "released"
        archive = subprocess.check_output(["git", "archive", RELEASED, *_PACKAGES], cwd=_CLONE)
        with tarfile.open(fileobj=io.BytesIO(archive)) as packed:
            packed.extractall(code, filter="data")
        self.environment["PYTHONPATH"] = os.pathsep.join(str(code / package) for package in _PACKAGES)
        self.command("server", "init", self.server.path, "--host", "127.0.0.1", "--port", self.port)
        for name, site in self.sites.items():
            self.command("site", "init", site.path, "--name", name, "--data", tables[name])
        self.command("server", "enrol", self.server.path, *(site.request_file for site in self.sites.values()))
        self.at_every_site("join", self.server.federation_file, "--yes")

    def await_healthy(self, name: str) -> None:
        """By the command, because one release cannot ask the other."""
        kind, folder = ("server", self.server) if name == SERVER else ("site", self.sites[name])
        wait_until(lambda: self.spawn("health", kind, "health", folder.path).wait() == 0, f"{name} to be healthy")

    def at_every_site(self, verb: str, *arguments: object, status: int = 0) -> list[str]:
        return [self.command("site", verb, site.path, *arguments, status=status) for site in self.sites.values()]

    def run_of(self, study: Path) -> tuple[object, ...]:
        return "server", "run", self.server.path, study, "--out", study.with_suffix("")

    def answered(self, study: Path) -> int:
        if not (record := study.with_suffix("") / "deployment.json").exists():
            return 0
        run = json.loads(record.read_text(encoding="utf-8"))["terms"]["run"]
        return sum(entry["run"] == run for entry in audited_answers(self.sites["east"].audit.path.read_bytes()))


def upgrade(root: Path) -> Iterator[Check]:
    """Each thing that must hold afterwards, and whether it does. A command that fails raises `RunError`."""
    tables = write_cohort(root)
    spent, open_private, open_exact = _study(root, "spent", 3), _study(root, "private", 3), _study(root, "exact")
    with closing(ReleasedFederation(root, tables)) as federation:
        sites, models = federation.sites.values(), [root / name / "model" for name in ("spent", "private", "exact")]
        for study in (spent, open_private, open_exact):
            federation.at_every_site("approve", study, "--yes")
        federation.start()
        federation.command(*federation.run_of(spent))
        _interrupt(federation, (open_private, open_exact))
        yield "0.1.0 has finished one run, and left two open", list(map(_format_of, models)) == [1, None, None]
        logs, noise = {site: site.audit.path.read_bytes() for site in sites}, {s: noisy_answers(s) for s in sites}
        pinned = {file: file.read_bytes() for site in sites for file in (site.keys_file, site.federation_file)}

        # The changelog: stop everything, install the new release, and start everything again.
        federation.environment.clear()
        federation.start()
        federation.at_every_site("test")
        for study in (spent, open_private, open_exact):
            federation.command(*federation.run_of(study))
        yield "This release finishes both", list(map(_format_of, models)) == [1, 2, 2]
        yield "Every site has the three models", all(len(list(site.results.glob("*/model"))) == 3 for site in sites)
        yield "Each model predicts", all(np.isfinite(predictions(root, model)).all() for model in models)
        simulated = predictions(root, surlon_sim.simulate(open_exact).model)
        yield "The exact model is the simulation's", np.array_equal(predictions(root, models[2]), simulated)
        yield "No noise is drawn again", all(noise[site].items() < noisy_answers(site).items() for site in sites)
        yield "The audit logs only grow", all(site.audit.path.read_bytes().startswith(logs[site]) for site in sites)
        yield "No key changes", all(file.read_bytes() == then for file, then in pinned.items())
        yield from _books(federation, "After the upgrade")
        yield from _new_commands(federation)


def _new_commands(federation: ReleasedFederation) -> Iterator[Check]:
    """West and the coordinator lose their folders, and a patient of north withdraws. Then one more study runs."""
    root, north = federation.root, federation.sites["north"]
    (root / "backups").mkdir()
    lost = {"site": federation.sites["west"].path, "server": federation.server.path}
    for kind, folder in lost.items():
        federation.command(kind, "backup", folder, root / "backups" / kind)
    federation.close()
    for kind, folder in lost.items():
        shutil.rmtree(folder)
        federation.command(kind, "restore", root / "backups" / kind, folder)
    federation.start()
    yield from _books(federation, "After the restores")

    def patients_in_copies() -> list[int]:
        return [len(np.load(copy)["keys"]) for copy in sorted(north.snapshot("").glob("*/records.npz"))]

    before = patients_in_copies()
    federation.command("site", "exclude", north.path, f"{MARKER}1", "--yes")
    yield "An excluded patient leaves both of 0.1.0's copies", patients_in_copies() == [before[0] - 1] * 2
    federation.command("server", "renew", federation.server.path)
    federation.at_every_site("approve", later := _study(root, "later", 4), "--yes")
    federation.command(*federation.run_of(later))
    yield "A new study runs on the rest of the budget", _format_of(root / "later" / "model") == 2


def _study(root: Path, name: str, epsilon: float | None = None) -> Path:
    privacy = {} if epsilon is None else {"privacy": private(epsilon)}
    return write_study(root / f"{name}.toml", name=name, training={"max_steps": _STEPS}, **privacy)


def _interrupt(federation: ReleasedFederation, studies: tuple[Path, ...]) -> None:
    """Begin each run and kill it in training. Then kill everything else, which leaves SQLite's side files behind."""
    for study in studies:
        run = federation.spawn("run", *federation.run_of(study))
        wait_until(lambda: federation.answered(study) >= _STEPS - 4 or run.poll() is not None, "training")  # noqa: B023
        if run.poll() is not None:
            raise RunError(f"{study.name} ended before it could be interrupted:\n{federation.output('run')}")
        run.kill()
    for process in federation.processes.values():
        process.kill()
        process.wait()


def _books(federation: ReleasedFederation, when: str) -> Iterator[Check]:
    statuses = federation.at_every_site("status")
    yield f"{when}, ε = 6 of 10 is spent", all("left: ε = 4 of 10" in status for status in statuses)
    yield f"{when}, the audit logs verify", all("chain intact" in status for status in statuses)
    refusals = federation.at_every_site("approve", _study(federation.root, "too dear", 5), "--yes", status=2)
    yield f"{when}, ε = 5 more is refused", all("of which 6 is spent" in refusal for refusal in refusals)


def _format_of(model: Path) -> int | None:
    return json.loads((model / "model.json").read_text(encoding="utf-8"))["format_version"] if model.exists() else None


def main(keep: Path | None = None) -> None:
    """With `--keep FOLDER`, the federation is made there and stays."""
    with TemporaryDirectory() as scratch:
        root, passed = (keep or Path(scratch)).absolute(), True
        os.environ["SURLON_CACHE"] = str(root / "cache")
        for what, holds in upgrade(root):
            typer.echo(f"{'ok    ' if holds else 'FAILED'}  {what}")
            passed &= holds
    sys.exit(not passed)


if __name__ == "__main__":
    typer.run(main)
