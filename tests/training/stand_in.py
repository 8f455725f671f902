"""A second device that computes on the CPU and keeps CUDA's rules about what may meet what."""

import atexit
import os
import sys
from collections import Counter
from functools import partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from surlon.core import devices

DEVICE = "standin"
waits = Counter()
"""Calls for which a GPU's host would wait until the work that it has queued is done."""

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.equal}


class OnDevice(torch.Tensor):
    """Its values hang on its storage, so that they follow an assignment to `.data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{DEVICE}:0")
        tensor.untyped_storage().values = values.untyped_storage()
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return _compute(operator, *arguments, **options or {})

    def __repr__(self):
        return f"OnDevice({_on_cpu(self)})"


def _on_cpu(value):
    if type(value) in (list, tuple):
        return [_on_cpu(part) for part in value]
    if isinstance(value, OnDevice):
        layout = value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().values, *layout)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _on_device(value):
    if type(value) in (list, tuple):
        return type(value)(map(_on_device, value))
    return OnDevice(value) if isinstance(value, torch.Tensor) else value


def _compute(operator, *arguments, **options):
    name, given = operator.overloadpacket, []
    for value in (*arguments, *options.values()):
        given += value if type(value) in (list, tuple) else [value]
    indices = arguments[1] if name in _INDEXING else []
    strays = [value for value in given if isinstance(value, torch.Tensor) and not isinstance(value, OnDevice)]
    for stray in strays if name is not aten.copy_ else []:
        is_index = any(stray is index for index in indices)
        if not is_index and (stray.ndim or (stray is arguments[0] and operator._schema.is_mutable)):
            raise RuntimeError(f"{operator} expected all tensors to be on the same device")
    if any(isinstance(value, torch.Generator) for value in given):
        raise RuntimeError(f"{operator} expected a generator of the device")

    leaves = options.get("device") == torch.device("cpu")
    unhurried = name is aten.copy_ and arguments[2:] == (True,)
    copies = any(stray.ndim for stray in strays) and not unhurried
    masks = any(index is not None and index.dtype == torch.bool for index in indices)
    if leaves or copies or masks or name in _WAITING:
        waits[name.__name__] += 1

    result = operator(*_on_cpu(arguments), **{key: _on_cpu(value) for key, value in options.items()})
    if operator._schema.is_mutable:
        changed = options.get("out", arguments[0])
        if changed.shape != result.shape:
            changed.data = OnDevice(result)
        return changed
    return result if leaves else _on_device(result)


def install():
    """In a process of its own, because torch cannot forget a backend. Surlon then takes it for a GPU."""
    _setup_privateuseone_for_python_backend(DEVICE)
    torch.get_device_module(DEVICE).set_device = lambda device: None
    torch.autograd.set_multithreading_enabled(False)
    for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
        _library.impl(factory, partial(_compute, factory), "PrivateUse1")
    _library.impl("_copy_from", lambda source, to, *_: _compute(aten.copy_.default, to, source), "PrivateUse1")
    torch.Tensor.pin_memory = torch.Tensor.clone
    devices._usable_floats = lambda device: 2**28
    atexit.register(os._exit, 0)  # Unloading torch takes seconds.


def run(use, *arguments):
    """`use(DEVICE, *arguments)`, which must reach the device."""
    for name, module in list(sys.modules.items()):
        if name.startswith("surlon") and "resolve_device" in vars(module):
            module.resolve_device = str
    waits.clear()
    result = use(DEVICE, *arguments)
    assert waits, "nothing came back from the device"
    return result
