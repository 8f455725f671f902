"""Scans cut into patches, and the cosine basis within a patch."""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.data.cohort.records import Records
from surlon.study.schema import Study

Pattern = NDArray[np.float32] | None
"""(patches, channels, pixels) a fine pattern for each patch, whose strength is then one more summary."""

_PIXELS_IN_A_BLOCK = 2**21
_MOST_MAPPED_BYTES = 2**28


@dataclass(frozen=True)
class Patching:
    channels: int
    size: tuple[int, ...]
    patch: tuple[int, ...]
    grid: tuple[int, ...]

    @classmethod
    def of(cls, study: Study) -> Self:
        size = study.scans.shape
        patch = tuple(-(-side // study.model.patches) for side in size)
        grid = tuple(-(-side // length) for side, length in zip(size, patch, strict=True))
        return cls(study.scan_channels, size, patch, grid)

    @property
    def patches(self) -> int:
        return prod(self.grid)

    @property
    def pixels(self) -> int:
        """In one channel of one patch."""
        return prod(self.patch)

    def bands(self, pattern: Pattern = None) -> tuple[str, ...]:
        """What each of a patch's summaries measures."""
        gradients = (f"gradient {axis + 1}" for axis in range(len(self.size)))
        return "mean", *gradients, *["pattern"] * (pattern is not None), "roughness"

    def each_summary(self, by_channel: NDArray[np.float64], pattern: Pattern) -> NDArray[np.float64]:
        return np.tile(np.repeat(by_channel, len(self.bands(pattern))), self.patches)

    def cut(self, scans: Tensor) -> Tensor:
        """(scans, channels, *size) → (scans, patches, channels, pixels). The edge is repeated to fill a last patch."""
        axes = len(self.size)
        spare = [count * length - side for count, length, side in zip(self.grid, self.patch, self.size, strict=True)]
        if any(spare):
            scans = torch.nn.functional.pad(scans, [pad for n in reversed(spare) for pad in (0, n)], mode="replicate")
        tiled = scans.reshape(
            len(scans), self.channels, *(n for pair in zip(self.grid, self.patch, strict=True) for n in pair)
        )
        order = (0, *range(2, 2 + 2 * axes, 2), 1, *range(3, 3 + 2 * axes, 2))
        return tiled.permute(order).reshape(len(scans), self.patches, self.channels, self.pixels)

    def join(self, patches: Tensor) -> Tensor:
        """(scans, patches, channels · pixels) → (scans, channels, *size): the inverse of `cut`."""
        axes = len(self.size)
        tiled = patches.reshape(len(patches), *self.grid, self.channels, *self.patch)
        order = (0, 1 + axes, *(n for axis in range(axes) for n in (1 + axis, 2 + axes + axis)))
        whole = tiled.permute(order).reshape(len(patches), self.channels, *np.multiply(self.grid, self.patch))
        return whole[tuple(map(slice, (None, None, *self.size)))]

    def spread(self, means: NDArray[np.float64]) -> NDArray[np.float32]:
        """(patches, channels) → (channels, *size) a scan in which each patch is flat."""
        flat = torch.tensor(means, dtype=torch.float32).reshape(1, self.patches, self.channels, 1)
        return self.join(flat.expand(-1, -1, -1, self.pixels).flatten(2))[0].contiguous().numpy()

    def squared_frequency(self) -> Tensor:
        """(pixels,) of each cosine component."""
        return torch.stack(torch.meshgrid(*map(torch.arange, self.patch), indexing="ij")).square().sum(0).flatten()

    def from_cosines(self, components: Tensor) -> Tensor:
        """(…, pixels) cosine components → the same as pixels. The basis is orthonormal."""
        return self.transformed(components, _cosines)

    def to_cosines(self, pixels: Tensor) -> Tensor:
        return self.transformed(pixels, lambda *given: _cosines(*given).T)

    def transformed(self, values: Tensor, matrix: Callable[[int, torch.dtype, torch.device], Tensor]) -> Tensor:
        """(…, pixels) with each axis of the patch multiplied by the square `matrix` for its length."""
        boxes = values.reshape(-1, *self.patch)
        for length in self.patch:
            # Without the copy, each row would be a product of its own.
            boxes = boxes.movedim(1, -1).contiguous() @ matrix(length, values.dtype, values.device)
        return boxes.reshape(values.shape)

    def summarise(self, scans: Tensor, pattern: Pattern = None) -> Tensor:
        """(scans, patches · channels · bands): each patch's mean, its gradients, its pattern, and what is left."""
        patches = self.cut(scans).double()
        signed = patches @ _smooth_basis(self).T
        if pattern is not None:
            signed = torch.cat([signed, (patches * torch.tensor(pattern)).sum(-1, keepdim=True)], dim=-1)
        rest = torch.linalg.vector_norm(patches, dim=-1, keepdim=True).square() - signed.square().sum(-1, keepdim=True)
        return torch.cat([signed, rest.clamp_min(0).sqrt()], dim=-1).flatten(1) / self.pixels**0.5

    def with_summaries(self, scans: Tensor, summaries: Tensor, pattern: Pattern = None) -> Tensor:
        """The nearest scans that `summarise` to `summaries`. A patch that is smooth has no roughness to stretch."""
        patches = self.cut(scans).double()
        basis = _smooth_basis(self).expand(self.patches, self.channels, -1, -1)
        if pattern is not None:
            basis = torch.cat([basis, torch.tensor(pattern)[:, :, None]], dim=2)
        wanted = summaries.view(*patches.shape[:3], 1, -1) * self.pixels**0.5
        rest = patches - (patches[..., None, :] @ basis.mT @ basis)[..., 0, :]
        rough = rest.norm(dim=-1, keepdim=True)
        is_rough = rough > 1e-5 * patches.norm(dim=-1, keepdim=True)
        stretch = torch.where(is_rough, wanted[..., -1].clamp_min(0) / rough, 1)
        return self.join(((wanted[..., :-1] @ basis)[..., 0, :] + stretch * rest).flatten(2)).float()


@cache
def _cosines(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    index = np.arange(length)
    basis = np.cos(np.pi * index[:, None] * (index + 0.5) / length)
    return torch.tensor(basis / np.linalg.norm(basis, axis=1, keepdims=True), dtype=dtype, device=device)


@cache
def _smooth_basis(patching: Patching) -> Tensor:
    components = torch.zeros(1 + len(patching.patch), patching.pixels, dtype=torch.float64)
    components[0, 0] = 1
    for axis, length in enumerate(patching.patch):
        if length > 1:
            components[1 + axis, prod(patching.patch[axis + 1 :])] = 1
    return patching.from_cosines(components)


def read_scans(records: Records, visits: NDArray[np.int64]) -> Tensor:
    """(len(visits), channels, *size) a copy of these visits' scans."""
    assert records.scans is not None
    scans = np.asarray(records.scans[records.scan_index[visits]])
    if isinstance(mapping := records.scans.base, mmap.mmap) and len(mapping) > _MOST_MAPPED_BYTES:
        # The pages stay in the system's file cache, but no longer pile up in this process.
        mapping.madvise(mmap.MADV_DONTNEED)
    return torch.from_numpy(scans)


def in_blocks(study: Study, visits: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    """`visits` in pieces whose scans take a few megabytes."""
    step = max(1, _PIXELS_IN_A_BLOCK // (study.scan_channels * prod(study.scans.shape)))
    return (visits[start : start + step] for start in range(0, len(visits), step))


def scan_summaries(study: Study, records: Records, pattern: Pattern = None) -> NDArray[np.float32]:
    """(visits, summaries), zero for a visit without a scan."""
    patching = Patching.of(study)
    summaries = np.zeros(
        (len(records.visit_time), patching.patches * patching.channels * len(patching.bands(pattern))), np.float32
    )
    if patching.channels:
        for visits in in_blocks(study, np.flatnonzero(records.scan_index >= 0)):
            summaries[visits] = patching.summarise(read_scans(records, visits), pattern)
    return summaries
