"""Sharing a cluster's processors out among workers, and sites among those."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from surlon.core.devices import resolve_device
from surlon.core.errors import UserError


@dataclass(frozen=True)
class Allocation:
    workers: int
    cpus: int
    """Each worker's, as are `gpus` and `device`."""
    gpus: float
    device: str

    def claim_device(self) -> str:
        """In a worker: keep to its cores, and find its device."""
        torch.set_num_threads(min(torch.get_num_threads(), self.cpus))
        return resolve_device(self.device)


def allocate(nodes: Sequence[Mapping[str, float]], jobs: int, workers: int | None, device: str) -> Allocation:
    """For `jobs` that could all run at once, on nodes with these Ray resources.

    As many workers as fit, up to `workers`, and then as many cores for each as still fit.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f"--device is '{device}', but Ray hands out the GPUs itself. Use auto, cpu or cuda.")
    usable = [(int(node["CPU"]), int(node.get("GPU", 0))) for node in nodes if node.get("CPU", 0) >= 1]
    if not usable:
        raise UserError("No node of the Ray cluster has a core to work with. Start one with --num-cpus of 1 or more.")
    gpus = 0 if device == "cpu" else sum(count for _, count in usable)
    if device == "cuda" and not gpus:
        raise UserError("--device is cuda, but no node of the Ray cluster has a GPU. Use auto or cpu.")
    wanted = min(jobs, workers or gpus or jobs)
    sharing = math.ceil(wanted / gpus) if gpus else 0

    def fitting(cpus: int) -> int:
        return sum(min(cores // cpus, count * sharing) if gpus else cores // cpus for cores, count in usable)

    count = min(wanted, fitting(1))
    cpus = max(cpus for cpus in range(1, max(usable)[0] + 1) if fitting(cpus) >= count)
    # Ray counts resources in ten-thousandths, and a share that it rounded up would not fit.
    return Allocation(count, cpus, 10_000 // sharing / 10_000, device) if gpus else Allocation(count, cpus, 0, "cpu")


def balance(sizes: Sequence[int], workers: int) -> list[int]:
    """The worker of each site: from the largest site down, whichever has least so far."""
    loads, worker_of = [0] * workers, [0] * len(sizes)
    for site in sorted(range(len(sizes)), key=lambda site: -sizes[site]):
        worker_of[site] = loads.index(min(loads))
        loads[worker_of[site]] += sizes[site]
    return worker_of
