"""How a site's per-patient terms become an answer: exactly, or clipped and noised."""

from collections.abc import Sequence
from math import sqrt
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.bundle import Bundle
from surlon.privacy.noise import clipped_sum, poisson_sample, with_noise, within_range


class Release(Protocol):
    @property
    def noise(self) -> float:
        """The standard deviation that protects each number."""

    @property
    def steps_in_answer(self) -> int: ...

    def sample(self, patients: int) -> NDArray[np.bool_]:
        """Who takes part in one step."""

    def total(self, terms: Sequence[Tensor]) -> Floats:
        """The sum over patients of their vectors, which come in pieces shaped (patients, n)."""

    def noised(self, total: Floats) -> Floats:
        """What may leave the site."""

    def share(self, honest_sites: int) -> Self:
        """One site's part, where the masks hide it in a total with so many honest sites'."""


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

    def share(self, honest_sites: int) -> Self:
        return self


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
    shared: bool = False
    """Whether the noise is that of the honest sites together, and not of each."""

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
        # With room left, the last step never cuts off noise that another site counts on.
        return within_range(with_noise(within_range(total, room=self.shared), self.noise))

    def share(self, honest_sites: int) -> Self:
        return self.replace(noise_multiplier=self.noise_multiplier / sqrt(honest_sites)) if self.shared else self
