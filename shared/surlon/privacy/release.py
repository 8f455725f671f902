"""How a site's per-patient terms become an answer: exactly, or clipped and noised."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.bundle import Bundle
from surlon.privacy.noise import clipped_sum, poisson_sample, with_noise, within_range

Floats = NDArray[np.float64]


class Release(Protocol):
    @property
    def noise(self) -> float:
        """The standard deviation that one site adds to each number."""

    @property
    def steps_in_answer(self) -> int: ...

    def sample(self, patients: int) -> NDArray[np.bool_]:
        """Who takes part in one step."""

    def total(self, terms: Sequence[Tensor]) -> Floats:
        """The sum over patients of their vectors, which come in pieces shaped (patients, n)."""

    def noised(self, total: Floats) -> Floats:
        """What may leave the site."""


class Exact:
    """Every patient counts in full, and nothing is added."""

    noise = 0.0
    steps_in_answer = 1

    def sample(self, patients: int) -> NDArray[np.bool_]:
        return np.ones(patients, bool)

    def total(self, terms: Sequence[Tensor]) -> Floats:
        return torch.cat([part.sum(0, dtype=torch.float64) for part in terms]).cpu().numpy()

    def noised(self, total: Floats) -> Floats:
        return total


class Gaussian(Bundle):
    """A sum that each site sends `steps` times, each with Gaussian noise of `noise_multiplier` × `sensitivity`."""

    name: str
    roles: tuple[str, ...]
    """The disjoint groups of patients that it touches."""
    sensitivity: float
    """The most that one patient moves the sum, in L2 norm."""
    noise_multiplier: float
    sample_rate: float = 1
    """Each patient's own chance of being in a step."""
    steps: int = 1
    steps_in_answer: int = 1
    """More than 1 where a site takes several noisy steps before it answers."""

    @property
    def noise(self) -> float:
        return self.sensitivity * self.noise_multiplier

    @property
    def answers(self) -> int:
        return self.steps // self.steps_in_answer

    def sample(self, patients: int) -> NDArray[np.bool_]:
        return poisson_sample(patients, self.sample_rate)

    def total(self, terms: Sequence[Tensor]) -> Floats:
        return clipped_sum(terms, self.sensitivity)

    def noised(self, total: Floats) -> Floats:
        return within_range(with_noise(total, self.noise))
