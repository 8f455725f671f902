"""Choosing a device, and how much to put on it at once."""

import gc
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from surlon.core.errors import RunError, UserError

Result = TypeVar("Result")

_CPU_CHUNK_FLOATS = 2**23
_CPU_KEPT_FLOATS = 2**28
_GPU_CHUNK_FLOATS = 2**28
"""A chunk passes through pinned memory, which is never given back, and some kernels index with 32 bits."""
_MOST_HALVINGS = 16
_OUT_OF_MEMORY = ("CUDA error: out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
"""CUDA, cuBLAS and cuDNN also allocate for themselves, and torch passes their failures on as other errors."""
_forgets: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("forgets", default=())
_halvings: Counter[str] = Counter()
_kept: Counter[str] = Counter()


def resolve_device(name: str) -> str:
    """`auto` is the first GPU that works, or else the CPU. Otherwise `cpu`, `cuda` or `cuda:N`, checked to work."""
    if name == "cpu":
        return name
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        for gpu in ["cuda", *gpus[1:]] if gpus else []:
            if not (fault := _fault(gpu)):
                return gpu
            logging.getLogger("surlon").warning("%s That GPU is not used.", fault)
        return "cpu"
    if ("cuda:0" if name == "cuda" else name) not in gpus:
        raise UserError(f"There is no device '{name}' here. Use auto, or one of: {', '.join(['cpu', *gpus])}.")
    if fault := _fault(name):
        raise UserError(f"{fault} Use cpu, or a driver and a build of PyTorch that fit this GPU.")
    return name


def _fault(gpu: str) -> str | None:
    """torch also counts a GPU that its build has no kernels for, that is full, or that another program has reserved."""
    try:
        square = torch.ones(2, 2, device=gpu)
        (square @ square).sum().item()
    except Exception as error:  # CUDA's failures to start have no narrower class in common.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"PyTorch {torch.__version__} cannot use {gpu}: {cause}."
    return None


def chunk_floats(device: str) -> int:
    """The memory for one chunk of patients. On a CPU, small chunks stay in the processor's cache."""
    floats = _CPU_CHUNK_FLOATS if device == "cpu" else min(_usable_floats(device) // 32, _GPU_CHUNK_FLOATS)
    return max(floats >> _halvings[device], 1)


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


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


def within_memory(job: Callable[[], Result], device: str, forget: Callable[[], None] = lambda: None) -> Result:
    """`job()`. If the GPU runs out of memory: `forget()` what is cached, halve the chunks, and do it again.

    A job inside another also forgets what that one has cached.
    """
    before, outer = _halvings[device], _forgets.set((*_forgets.get(), forget))
    try:
        while True:
            try:
                with nullcontext() if device == "cpu" else _float32_convolutions():
                    return job()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if _halvings[device] >= _MOST_HALVINGS:
                    # Small chunks did not help, and a site lives on to answer other questions.
                    _halvings[device] = before
                    forget()
                    raise RunError(f"{device} has too little free memory. Use smaller scans, or the CPU.") from error
            # Outside the handler, whose traceback holds on to the failed pass's tensors.
            _halvings[device] += 1
            for each in _forgets.get():
                each()
            gc.collect()  # An error from the prefetching thread leaves that traceback in a cycle.
            torch.cuda.empty_cache()
    finally:
        _forgets.reset(outer)


@contextmanager
def _float32_convolutions() -> Iterator[None]:
    """By default cuDNN rounds to TF32's 10 bits, in kernels that it picks by the number of patients."""
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """torch's random numbers follow `seed` within the block, and go on as before after it."""
    gpus = [torch.empty(0, device=device).device] if torch.device(device).type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)):
            generator.manual_seed(seed)
        yield


def to_device(values: Tensor, device: str) -> Tensor:
    """From pinned memory, the host need not wait for the work that is already queued on a GPU."""
    return values if device == "cpu" else values.pin_memory().to(device, non_blocking=True)


def prefetched(items: Iterator[Result], device: str) -> Iterator[Result]:
    """For a GPU, a thread prepares each item while the one before it is in use. A CPU has no cores to spare."""
    if device == "cpu":
        yield from items
        return
    # Each thread has its own current GPU, which is what a plain "cuda" means.
    select, current = torch.get_device_module(device).set_device, torch.empty(0, device=device).device
    with ThreadPoolExecutor(1, initializer=select, initargs=(current,)) as worker:
        upcoming = worker.submit(list, islice(items, 1))
        while ready := upcoming.result():
            upcoming = worker.submit(list, islice(items, 1))
            yield ready[0]


@cache
def _usable_floats(device: str) -> int:
    """What was free at first use."""
    return torch.cuda.mem_get_info(device)[0] // 4
