"""Choosing a device, and how much to put on it at once."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from surlon.errors import RunError, UserError

Result = TypeVar("Result")

_CPU_CHUNK_FLOATS = 2**23
_CPU_KEPT_FLOATS = 2**28
_MOST_HALVINGS = 16
_halvings: Counter[str] = Counter()
_kept: Counter[str] = Counter()


def resolve_device(name: str) -> str:
    """`auto` is CUDA where there is one. Otherwise `cpu`, `cuda` or `cuda:N`, checked to exist."""
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    found = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if name == "cuda" else name) not in found:
        raise UserError(f"There is no device '{name}' here. Use auto, or one of: {', '.join(found)}.")
    return name


def chunk_floats(device: str) -> int:
    """The memory for one chunk of patients. On a CPU, small chunks stay in the processor's cache."""
    return (_CPU_CHUNK_FLOATS if device == "cpu" else _usable_floats(device) // 32) >> _halvings[device]


def may_keep(holder: object, floats: int, device: str) -> bool:
    """Whether `floats` more can stay in memory between questions. If so they count until `holder` is dropped.

    Simulated sites share a process, and so they share one allowance.
    """
    allowance = (_CPU_KEPT_FLOATS if device == "cpu" else _usable_floats(device) // 2) >> _halvings[device]
    if _kept[device] + floats > allowance:
        return False
    _kept[device] += floats
    weakref.finalize(holder, _kept.subtract, {device: floats})
    return True


def within_memory(job: Callable[[], Result], device: str, forget: Callable[[], None] = lambda: None) -> Result:
    """`job()`. If the GPU runs out of memory: `forget()` what is cached, halve the chunks, and do it again."""
    while True:
        try:
            return job()
        except torch.OutOfMemoryError as error:
            if _halvings[device] >= _MOST_HALVINGS:
                raise RunError(f"{device} has too little free memory. Use smaller scans, or the CPU.") from error
        # Outside the handler, whose traceback holds on to the failed pass's tensors.
        _halvings[device] += 1
        forget()


def to_device(values: Tensor, device: str) -> Tensor:
    """From pinned memory, a copy to a GPU overlaps the work that is already queued there."""
    return values if device == "cpu" else values.pin_memory().to(device, non_blocking=True)


def prefetched(items: Iterator[Result], device: str) -> Iterator[Result]:
    """For a GPU, a thread prepares each item while the one before it is in use. A CPU has no cores to spare."""
    if device == "cpu":
        yield from items
        return
    with ThreadPoolExecutor(1) as worker:
        upcoming = worker.submit(list, islice(items, 1))
        while ready := upcoming.result():
            upcoming = worker.submit(list, islice(items, 1))
            yield ready[0]


@cache
def _usable_floats(device: str) -> int:
    """What was free at first use."""
    return torch.cuda.mem_get_info(device)[0] // 4
