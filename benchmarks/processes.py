"""What a whole process costs."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from threading import Timer
from time import perf_counter
from typing import NamedTuple

from surlon.core.errors import RunError

COST_COLUMNS = ("Seconds", "CPU seconds", "Peak GB")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float
    """No less than that of the process that started it."""
    output: str
    finished: bool

    def cells(self) -> list[str]:
        more = "" if self.finished else "> "
        return [f"{more}{self.seconds:.1f}", f"{more}{self.cpu_seconds:.1f}", f"{self.peak_gb:.2f}"]


def run_python(folder: Path, arguments: Sequence[str], limit: float = 3600) -> Cost:
    """In `folder`, with a scan cache of its own. It is stopped after `limit` seconds."""
    environment = os.environ | {"SURLON_CACHE": str(folder / "cache")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with TemporaryFile("w+") as output:
        began = perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=output, stderr=output
        )
        (timer := Timer(limit, process.kill)).start()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = perf_counter() - began
        timer.cancel()
        output.seek(0)
        text = output.read()
    if process.returncode and seconds < limit:
        raise RunError(f"{' '.join(arguments)[:200]} failed:\n{text[-2000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, text, not process.returncode)


def run_surlon(folder: Path, command: str) -> Cost:
    return run_python(folder, ["-m", "surlon", *command.split()])
