"""Clipping, sampling and noise."""

import secrets
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from randomgen import ChaCha
from torch import Tensor

_GRID = 2.0**-20
_LARGEST_ANSWER = 2.0**21
_ROUNDING_MARGIN = 0.999


def _secure_generator() -> np.random.Generator:
    """ChaCha20 with a fresh key from the operating system. It is used once, so there is no state to send or save."""
    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))


def poisson_sample(patients: int, rate: float) -> NDArray[np.bool_]:
    """Each patient is chosen on their own, so the size of the sample is itself random."""
    return _secure_generator().random(patients) < rate


def with_noise(values: NDArray[np.float64], deviation: float) -> NDArray[np.float64]:
    """Rounded to a coarse grid, because the gaps between floats near a noisy value can give the true one away."""
    noisy = values + _secure_generator().normal(0, deviation, values.shape)
    return np.rint(noisy / _GRID) * _GRID


def within_range(values: NDArray[np.float64], *, room: bool = False) -> NDArray[np.float64]:
    """Within the range of fixed point, so that not even an overflow depends on the data. `room` is for noise."""
    largest = _LARGEST_ANSWER * (0.75 if room else 1)
    return np.nan_to_num(values).clip(-largest, largest)


def clipped_sum(parts: Sequence[Tensor], bound: float) -> NDArray[np.float64]:
    """The sum over patients of their vectors, each scaled to an L2 norm of at most `bound`, or dropped if not finite.

    `parts`, each (patients, n), are the pieces of those vectors. Joining them first would cost as much as the sum.
    """
    norms = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(part, dim=1) for part in parts]), dim=0)
    if not (finite := norms.isfinite()).all():
        parts, norms = [part[finite] for part in parts], norms[finite]
    factors = (bound * _ROUNDING_MARGIN / norms).clamp(max=1)
    if not factors.is_cpu:
        # An environment variable can make a GPU multiply float32 in 10 bits, which would use up the margin.
        return torch.cat([factors.double() @ part.double() for part in parts]).cpu().numpy()
    return torch.cat([factors @ part for part in parts]).double().numpy()
