"""Every feature's time: in Python at a usual size and at ten times that, and as a whole command at the larger one.

python -m benchmarks.features [--patients 2000] [--only outcomes|models|files|WORD] [--no-commands] [--cpu]

A growth above 10 is faster than the input's. Studies are `cox` unless they say otherwise, and write their report.
"""

import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import typer

from benchmarks.feature_jobs import JOBS, PARTS, Job, registry
from benchmarks.processes import run_surlon
from surlon.core.terminal import print_table


@contextmanager
def _prepared(job: Job, patients: int) -> Iterator[Path]:
    with TemporaryDirectory() as folder, chdir(folder):
        os.environ["SURLON_CACHE"] = f"{folder}/cache"
        job.prepare(registry(patients))
        yield Path(folder)


def _in_python(job: Job, patients: int, cpu: bool) -> float:
    clock = process_time if cpu else perf_counter
    with _prepared(job, patients):
        began = clock()
        job.call()
        return clock() - began


def _as_a_command(job: Job, patients: int, cpu: bool) -> str:
    if job.command is None:
        return ""
    with _prepared(job, patients) as folder:
        cost = run_surlon(folder, job.command)
    return f"{cost.cpu_seconds if cpu else cost.seconds:.1f}"


def main(patients: int = 2000, only: str = "", commands: bool = True, cpu: bool = False) -> None:
    rows = []
    _in_python(JOBS[0], 500, cpu)  # The first call also imports.
    for job in PARTS.get(only) or (job for job in JOBS if only in job.name):
        usual = round(patients * job.share)
        small, large = (_in_python(job, size, cpu) for size in (usual, 10 * usual))
        command = _as_a_command(job, 10 * usual, cpu) if commands else ""
        rows.append([job.name, f"{usual:,}", f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}×", command])
    header = ["Feature", "Patients", "Python", "At 10×", "Growth", "Command at 10×"]
    print_table("CPU seconds" if cpu else "Seconds", header, rows)


if __name__ == "__main__":
    typer.run(main)
