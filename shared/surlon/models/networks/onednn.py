"""A vision encoder's large layers on oneDNN's matrix products, for AMD processors with AVX-512.

PyTorch multiplies matrices with MKL, which leaves those instructions unused on AMD's processors. oneDNN uses them, and
is twice as fast. PyTorch turns to it when products are allowed to round to bfloat16, but oneDNN does round only on
Intel's matrix units. So the result stays in full float32, which `is_faster` checks.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from math import log
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

_LEAST_PRODUCT = 2**22
"""Multiplications in one projection, below which oneDNN's cost for each call outweighs its speed."""
_FEWEST_TOKENS = 256
"""Below this, attention's scores are few enough to keep for the backward pass."""
_SCORES_FOR_A_THREAD = 2**19
_PRECISION = "bf16"


@contextmanager
def _switched_on() -> Iterator[None]:
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, _PRECISION
    try:
        yield
    finally:
        settings.fp32_precision = before


@cache
def is_faster() -> bool:
    """Whether this is such a processor, and its products lose no digit."""
    with suppress(OSError):
        if torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
            fine = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
            with _switched_on():
                return torch.equal(fine @ torch.eye(256).to(fine), fine)
    return False


def gains(tokens: Tensor) -> bool:
    """Whether oneDNN is the quicker way through an encoder layer for `tokens` (n, t, width)."""
    large = tokens.numel() * tokens.shape[2] >= _LEAST_PRODUCT
    suited = large and tokens.is_cpu and tokens.dtype == torch.float32
    return suited and bool(torch.backends.mkldnn.enabled) and is_faster()


def computed(run: Callable[[], Tensor], weights: Iterable[Tensor]) -> Tensor:
    """`run()`, with oneDNN in its backward pass too. It may depend on no trained value but `weights`.

    The switch is on for nothing else, because it slows small products.
    """
    with _switched_on():
        return _BothPasses.apply(run, *weights) if torch.is_grad_enabled() else run()


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """In place of torch's fused attention, whose tiles are so small that oneDNN would take ten times as long."""
    if queries.shape[2] < _FEWEST_TOKENS:
        return ((queries * queries.shape[3] ** -0.5) @ keys.mT).softmax(3) @ values
    return _Attention.apply(queries, keys, values)


class _BothPasses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[[], Tensor], *weights: Tensor) -> Tensor:
        with torch.enable_grad():
            output = run()
        context.save_for_backward(output, *weights)
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, derivative: Tensor) -> tuple[Tensor | None, ...]:
        output, *weights = context.saved_tensors
        with _switched_on(), torch.enable_grad():
            return None, *torch.autograd.grad((output * derivative).sum(), weights)


class _Attention(torch.autograd.Function):
    """softmax(q kᵀ / √d) v for (n, heads, t, d), a few heads at a time, so that their scores stay in the cache.

    Like the fused kernel, it keeps no scores for the backward pass. It works in base 2, whose powers are quicker.
    """

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        shape, context.scale = queries.shape, queries.shape[-1] ** -0.5
        queries, keys, values = (part.flatten(0, 1).contiguous() for part in (queries, keys, values))
        queries = queries * (context.scale / log(2))
        output, (highest, total) = torch.empty_like(queries), queries.new_empty(2, *queries.shape[:2], 1)
        for scores, _, query, key, value, own, top, mass in _blocks(queries, keys.mT, values, output, highest, total):
            torch.bmm(query, key, out=scores)
            scores.sub_(torch.amax(scores, 2, keepdim=True, out=top)).exp2_()
            torch.sum(scores, 2, keepdim=True, out=mass)
            torch.bmm(scores, value, out=own)
        context.save_for_backward(queries, keys, values, output.div_(total), highest, total)
        return output.view(shape)

    @staticmethod
    def backward(context: Any, derivative: Tensor) -> tuple[Tensor, ...]:
        queries, keys, values, output, highest, total = context.saved_tensors
        by_output = (derivative.flatten(0, 1) / total).contiguous()
        # One more column in a product subtracts a number from each of its rows, which saves a pass over the scores.
        to_scores = torch.cat([queries, highest], dim=2), pad(keys, (0, 1), value=-1).mT
        mean = (by_output * output).sum(2, keepdim=True)
        to_by_shares = torch.cat([by_output, mean], dim=2), pad(values, (0, 1), value=-1).mT
        by_queries, (by_keys, by_values) = torch.empty_like(output), output.new_empty(2, *output.mT.shape)
        for shares, by_scores, *factors, query, key, by, by_query, by_key, by_value in _blocks(
            *to_scores, *to_by_shares, queries.mT, keys, by_output.mT, by_queries, by_keys, by_values
        ):
            torch.bmm(*factors[:2], out=shares).exp2_()
            torch.bmm(by, shares, out=by_value)
            torch.bmm(*factors[2:], out=by_scores).mul_(shares)
            torch.bmm(by_scores, key, out=by_query)
            torch.bmm(query, by_scores, out=by_key)
        found = by_queries.mul_(context.scale), by_keys.mul_(log(2)).mT, by_values.mT
        return tuple(part.view(derivative.shape) for part in found)


def _blocks(*parts: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Two buffers for scores, and then the same heads of each part."""
    length = parts[0].shape[1]
    heads = min(torch.get_num_threads() * max(1, round(_SCORES_FOR_A_THREAD / length**2)), len(parts[0]))
    buffers = parts[0].new_empty(2, heads, length, length).unbind()
    for block in zip(*(part.split(heads) for part in parts), strict=True):
        yield *(buffers if len(block[0]) == heads else (buffer[: len(block[0])] for buffer in buffers)), *block
