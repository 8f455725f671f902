"""Choosing a device, and how much to put on it at once."""

import torch

from surlon.errors import UserError

_CPU_CHUNK_FLOATS = 2**23
_CPU_KEPT_FLOATS = 2**27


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
    return _CPU_CHUNK_FLOATS if device == "cpu" else _free_floats(device) // 16


def kept_floats(device: str) -> int:
    """The memory that a process may spend on prepared chunks, and again on activations between two trips."""
    return _CPU_KEPT_FLOATS if device == "cpu" else torch.cuda.get_device_properties(device).total_memory // 16


def _free_floats(device: str) -> int:
    unused_reserve = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + unused_reserve) // 4
