"""A federation that release 0.1.0 made and was killed in, upgraded in place by the changelog's steps.

python -m benchmarks.upgrade

It needs a clone with its history, from which it takes that release's code. Every step is a `surlon` command.
"""

import io
import json
import os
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
from benchmarks.small_federation import predictions, private, write_cohort, write_study
from benchmarks.soak_evidence import audited_answers, noisy_answers
from surlon.core.errors import RunError
from surlon_sim.loopback import LoopbackFederation, wait_until

RELEASED = "6b8ab6f"
_CLONE = Path(__file__).parents[1]
_PACKAGES = ("shared", "client", "server", "simulations")
_STEPS = 20

Check = tuple[str, bool]


def has_released_code() -> bool:
    return subprocess.run(["git", "cat-file", "-e", RELEASED], cwd=_CLONE, capture_output=True).returncode == 0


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
    tables, training = write_cohort(root), {"max_steps": _STEPS}
    spent, open_private, too_dear = (
        write_study(root / f"{name}.toml", name=name, training=training, privacy=private(epsilon))
        for name, epsilon in (("spent", 3), ("open-private", 3), ("too-dear", 5))
    )
    open_exact = write_study(root / "open-exact.toml", name="open-exact", training=training)
    with closing(ReleasedFederation(root, tables)) as federation:
        sites = federation.sites.values()
        for study in (spent, open_private, open_exact):
            federation.at_every_site("approve", study, "--yes")
        federation.start()
        federation.command(*federation.run_of(spent))
        _interrupt(federation, (open_private, open_exact))
        yield "0.1.0 wrote the models", _format_of(root / "spent" / "model") == 1
        yield (
            "Both runs were open",
            not any((root / name / "model").exists() for name in ("open-private", "open-exact")),
        )
        logs, noise = [site.audit.path.read_bytes() for site in sites], [noisy_answers(site) for site in sites]
        pinned = [file.read_bytes() for site in sites for file in (site.keys_file, site.federation_file)]

        # The changelog: stop everything, install the new release, and start everything again.
        federation.environment.clear()
        federation.start()
        federation.at_every_site("test")
        for study in (spent, open_private, open_exact):
            federation.command(*federation.run_of(study))
        yield (
            "The new release finished both",
            all(_format_of(root / n / "model") > 1 for n in ("open-private", "open-exact")),
        )
        yield "Every site has the three models", all(len(list(site.results.glob("*/model"))) == 3 for site in sites)
        yield "The 0.1.0 model predicts", bool(np.isfinite(predictions(root, root / "spent" / "model")).all())
        exact, simulated = root / "open-exact" / "model", surlon_sim.simulate(open_exact).model
        yield "The exact model is the simulation's", np.array_equal(*(predictions(root, m) for m in (exact, simulated)))
        yield (
            "No noise was drawn again",
            all(then.items() < noisy_answers(site).items() for site, then in zip(sites, noise, strict=True)),
        )
        yield (
            "The audit logs only grew",
            all(site.audit.path.read_bytes().startswith(then) for site, then in zip(sites, logs, strict=True)),
        )
        yield (
            "No key changed",
            pinned == [file.read_bytes() for site in sites for file in (site.keys_file, site.federation_file)],
        )
        yield from _budget_and_log(federation, too_dear, "After the upgrade")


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


def _budget_and_log(federation: ReleasedFederation, too_dear: Path, when: str) -> Iterator[Check]:
    statuses = federation.at_every_site("status")
    yield f"{when}, ε = 6 of 10 is spent", all("left: ε = 4 of 10" in status for status in statuses)
    yield f"{when}, the audit logs verify", all("chain intact" in status for status in statuses)
    refusals = federation.at_every_site("approve", too_dear, "--yes", status=2)
    yield f"{when}, ε = 5 more is refused", all("of which 6 is spent" in refusal for refusal in refusals)


def _format_of(model: Path) -> int:
    return json.loads((model / "model.json").read_text(encoding="utf-8"))["format_version"]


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
