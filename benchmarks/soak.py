"""Many small studies on real processes, with faults in the middle of each: do they end right, and does anything grow?

python -m benchmarks.soak --studies 30 --seed 0
"""

import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import typer

import surlon_sim
from benchmarks.small_federation import predictions, private, write_study
from benchmarks.soak_evidence import Evidence
from benchmarks.soak_faults import FAULTS, is_private, schedule
from benchmarks.soak_federation import TendedFederation
from benchmarks.soak_usage import Usage, disk_rows, memory_rows
from surlon.core.terminal import print_table
from surlon.data.study_file import load_study
from surlon.study.hashing import study_hash
from surlon_client import approve, site_status, withdraw
from surlon_client.ledger import Ledger
from surlon_server import run_deployed
from surlon_sim.loopback import SERVER

_STEPS, _EPSILON = 20, 3
_LONGEST_GAP = 6


@dataclass
class Outcome:
    struck: Counter[str] = field(default_factory=Counter)
    mid_run: Counter[str] = field(default_factory=Counter)
    """The faults that had answers of the same study both before and after them."""
    differences: dict[str, list[float]] = field(default_factory=lambda: {"exact": [], "private": []})
    """The largest of each study's predictions, from those that it should have ended with."""
    usages: list[Usage] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)
    failures: list[str] = field(default_factory=list)


def soak(root: Path, plan: Sequence[Sequence[str]], random: Random, outcome: Outcome) -> Iterator[str]:
    """Run one study for each row of `plan`, which names its faults, and give a line on each."""
    with closing(TendedFederation(root, outcome.evidence, outcome.failures)) as federation:
        federation.start()
        for index, faults in enumerate(plan):
            began, kind = time.monotonic(), "private" if is_private(index) else "exact"
            study = _approved_study(federation, index, kind)
            _run_through(federation, study, faults, random, outcome)
            outcome.differences[kind].append(difference := _difference(federation, study, kind))
            if difference != 0:
                outcome.failures.append(f"{study.stem} ended {difference:g} away from its model.")
            for name, site in federation.sites.items():
                outcome.evidence.gather(name, site)
                withdraw(site.path, study)
            outcome.failures += (f"After {study.stem}, {wrong}" for wrong in _wrong_books(federation, outcome))
            for label in (SERVER, *federation.sites):
                federation.await_healthy(label)
            outcome.usages.append(Usage.of(federation))
            yield f"{study.stem}, {kind}, {time.monotonic() - began:.0f} s, off by {difference:g}: {', '.join(faults)}"


def _approved_study(federation: TendedFederation, index: int, kind: str) -> Path:
    name, privacy = f"study-{index}", {"privacy": private(_EPSILON)} if kind == "private" else {}
    file = federation.root / kind / f"{name}.toml"
    write_study(file, name=name, seed=index, training={"max_steps": _STEPS}, **privacy)
    for site in federation.sites.values():
        approve(site.path, file, lambda _: True, trust_coordinator=kind == "exact", data_set=kind)
    return file


def _run_through(
    federation: TendedFederation, study: Path, faults: Sequence[str], random: Random, outcome: Outcome
) -> None:
    federation.begin(study, study.with_suffix(""))
    struck_at = []
    for name in faults:
        federation.await_answers(random.randint(2, _LONGEST_GAP))
        with FAULTS[name].strike(federation, random):
            struck_at.append((name, federation.answered()))
            federation.tend_for(FAULTS[name].seconds or random.uniform(0.2, 3))
    federation.tend_until(federation.has_finished, f"{study.stem} to finish")
    outcome.struck.update(faults)
    outcome.mid_run.update(name for name, answered in struck_at if 0 < answered < federation.answered())


def _difference(federation: TendedFederation, study: Path, kind: str) -> float:
    """An exact study should give the simulation's model. A private one's noise is secret, so it is run again without
    faults, on the answers that the ledgers hold. Each site's copy of the model is compared too."""
    if kind == "exact":
        expected = surlon_sim.simulate(study).model
    else:
        again = run_deployed(federation.server.path, study, study.with_name(f"{study.stem}-again"))
        assert again is not None
        expected = again.model
    hashed = study_hash(load_study(study))[:12]
    models = [study.with_suffix(""), *(min(site.results.glob(f"{hashed}-*")) for site in federation.sites.values())]
    wanted = predictions(study.parent, expected)
    assert wanted[:, 0].std() > 0, "A model that has learnt nothing would agree with any other."
    return max(float(np.abs(predictions(study.parent, each / "model") - wanted).max()) for each in models)


def _wrong_books(federation: TendedFederation, outcome: Outcome) -> Iterator[str]:
    owed = _EPSILON * len(outcome.differences["private"])
    for name, site in federation.sites.items():
        with closing(Ledger(site.ledger)) as ledger:
            if (spent := ledger.spent(site.settings().policy)[0]) != owed:
                yield f"{name} counts ε = {spent:g} as spent, and not {owed:g}."
        if "chain intact" not in site_status(site.path):
            yield f"the audit log of {name} does not verify."
    if reused := outcome.evidence.masks()[1]:
        yield f"{reused} masks have covered two answers."
    if redrawn := outcome.evidence.steps()[1]:
        yield f"{redrawn} steps of private plans have had their noise drawn twice."


def report(outcome: Outcome) -> None:
    rows = [(name, outcome.struck[name], outcome.mid_run[name]) for name in FAULTS]
    print_table(
        "Faults", ("", "Struck", "In mid-run"), [*rows, ("all", outcome.struck.total(), outcome.mid_run.total())]
    )
    print_table(
        "Models",
        ("", "Studies", "Largest difference"),
        [(kind, len(found), f"{max(found):.1e}") for kind, found in outcome.differences.items() if found],
    )
    print_table(
        "Answers", ("", "All", "Twice"), [("masks", *outcome.evidence.masks()), ("noise", *outcome.evidence.steps())]
    )
    header = "", "Studies", "First MiB", "Last MiB", "MiB a study", "Open files", "Files a study"
    print_table("Processes", header, memory_rows(outcome.usages))
    print_table("Files that change", ("", "Last KiB", "KiB a study"), disk_rows(outcome.usages))
    typer.echo("\n".join(outcome.failures) or "Nothing failed, and no process needed a person.")


def main(studies: int = 30, faults: int = 3, seed: int = 0, keep: Path | None = None) -> None:
    """`faults` are for each study. With `--keep FOLDER`, the federation is made there and stays."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    random, outcome = Random(seed), Outcome()
    with TemporaryDirectory() as scratch:
        root = (keep or Path(scratch)).absolute()
        os.environ["SURLON_CACHE"] = str(root / "cache")
        try:
            for line in soak(root, schedule(studies, faults, random), random, outcome):
                typer.echo(line)
        except BaseException as error:
            outcome.failures.append(f"The soak stopped after {len(outcome.usages)} studies: {error!r}")
            raise
        finally:
            report(outcome)
    sys.exit(bool(outcome.failures))


if __name__ == "__main__":
    typer.run(main)
