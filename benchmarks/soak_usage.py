"""The memory, open files and disk space of a federation, and how fast each grows. Linux only."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks.soak_faults import LINK, NGINX
from benchmarks.soak_federation import WITNESS, TendedFederation
from surlon_sim.loopback import SERVER

_WARM_UP = 4
"""Studies in which a new process is still importing, and filling the caches of both kinds of study."""


@dataclass(frozen=True)
class Process:
    pid: int
    resident: int
    open_files: int


@dataclass(frozen=True)
class Usage:
    processes: dict[str, Process]
    disk: dict[str, int]
    """Bytes, by the kind of file."""

    @classmethod
    def of(cls, federation: TendedFederation) -> "Usage":
        master = federation.child(NGINX)
        (worker,) = Path(f"/proc/{master}/task/{master}/children").read_text().split()
        pids = {f"node {name}": federation.processes[name].pid for name in federation.sites}
        pids |= {"server start": federation.processes[SERVER].pid, LINK: federation.child(LINK), NGINX: int(worker)}
        folders = {"site": federation.sites[WITNESS].path, "coordinator": federation.server.path}
        folders |= {f"site {name}": site.path for name, site in federation.sites.items() if name != WITNESS}
        disk = Counter[str]()
        for label, folder in (folders | {"scan cache": federation.root / "cache"}).items():
            for file in filter(Path.is_file, folder.rglob("*")):
                disk[f"{label}: {_kind(file.relative_to(folder))}"] += file.stat().st_size
        return cls({name: _process(pid) for name, pid in pids.items()}, disk)


def _process(pid: int) -> Process:
    (resident,) = re.findall(r"VmRSS:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return Process(pid, 1024 * int(resident), len(list(Path(f"/proc/{pid}/fd").iterdir())))


def _kind(file: Path) -> str:
    return re.sub(r"[0-9a-f]{12,}[^/.]*(/.*)?", "*", str(file))


def memory_rows(usages: Sequence[Usage]) -> Iterator[tuple[object, ...]]:
    """Over each process's longest life, once it is warm."""
    for name in usages[0].processes if usages else ():
        lives = (list(life) for _, life in groupby((usage.processes[name] for usage in usages), lambda each: each.pid))
        if len(warm := max(lives, key=len)[_WARM_UP:]) > 2:
            resident, files = [each.resident / 2**20 for each in warm], [each.open_files for each in warm]
            ends = f"{resident[0]:.1f}", f"{resident[-1]:.1f}"
            yield (
                name,
                len(warm),
                *ends,
                f"{slope(resident):+.3f}",
                f"{min(files)}–{max(files)}",
                f"{slope(files):+.2f}",
            )


def disk_rows(usages: Sequence[Usage]) -> Iterator[tuple[object, ...]]:
    """Every kind of file whose size changes in the second half of the studies."""
    later = usages[len(usages) // 2 :]
    for kind in sorted({kind for usage in later for kind in usage.disk}):
        if len(set(sizes := [usage.disk.get(kind, 0) / 1024 for usage in later])) > 1:
            yield kind, f"{sizes[-1]:.0f}", f"{slope(sizes):+.1f}"


def slope(values: Sequence[float]) -> float:
    """For each study, by least squares."""
    return float(np.polyfit(np.arange(len(values)), values, 1)[0])
