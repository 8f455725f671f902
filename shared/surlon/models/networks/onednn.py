"""A vision encoder's large layers on oneDNN's matrix products, for AMD processors with AVX-512.

PyTorch multiplies matrices with MKL, which leaves those instructions unused on AMD's processors. oneDNN uses them, and
is twice as fast. PyTorch turns to it when products are allowed to round to bfloat16, a leave that oneDNN takes only on
Intel's matrix units. So the result stays in full float32, which `is_faster` checks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from math import log
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad, scaled_dot_product_attention

_LEAST_PRODUCT = 2**23
"""Multiplications in one projection, below which oneDNN's cost for each call outweighs its speed."""
_FEWEST_TOKENS = 256
"""Below this, torch's fused attention on MKL is as fast."""
_SCORES_FOR_A_THREAD = 2**19
_ONEDNN, _MKL = "bf16", "ieee"


@contextmanager
def _products_by(library: str) -> Iterator[None]:
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, library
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
            with _products_by(_ONEDNN):
                return torch.equal(fine @ torch.eye(256).to(fine), fine)
    return False


def gains(values: Tensor, width: int) -> bool:
    """Whether oneDNN is the quicker way to project `values` to `width` features."""
    large = values.numel() * width >= _LEAST_PRODUCT
    return large and values.is_cpu and values.dtype == torch.float32 and torch.backends.mkldnn.enabled and is_faster()


def computed(run: Callable[[], Tensor], weights: Iterable[Tensor]) -> Tensor:
    """`run()`, which may depend on no trained value but `weights`."""
    return _on(_ONEDNN, run, [], *weights)


def through(layers: nn.ModuleList, tokens: Tensor) -> Tensor:
    """`tokens` after self-attention in each of the `EncoderLayer`s."""

    def run(values: Tensor) -> Tensor:
        for layer in layers:
            values = layer(values, values, attend=_attend)
        return values

    return _on(_ONEDNN, run, [tokens], *layers.parameters())


def _attend(*heads: Tensor) -> Tensor:
    """The fused kernel works in tiles so small that oneDNN would take ten times as long."""
    if heads[0].shape[2] < _FEWEST_TOKENS:
        return _on(_MKL, scaled_dot_product_attention, heads)
    return _Attention.apply(*heads)


def _on(library: str, run: Callable[..., Tensor], inputs: Sequence[Tensor], *weights: Tensor) -> Tensor:
    """`run(*inputs)`, which may also read `weights`, with the products of both of its passes by that library."""
    with _products_by(library):
        if torch.is_grad_enabled():
            return _BothPasses.apply(library, run, len(inputs), *inputs, *weights)
        return run(*inputs)


class _BothPasses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, library: str, run: Callable[..., Tensor], count: int, *tensors: Tensor) -> Tensor:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:count]]
        with torch.enable_grad():
            output = run(*inputs)
        context.library = library
        context.save_for_backward(output, *inputs, *tensors[count:])
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, derivative: Tensor) -> tuple[Tensor | None, ...]:
        output, *inputs = context.saved_tensors
        with _products_by(context.library):
            return None, None, None, *torch.autograd.grad(output, inputs, derivative, allow_unused=True)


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
        by_queries, by_keys, by_values = torch.empty_like(output), *output.new_empty(2, *output.mT.shape)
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
