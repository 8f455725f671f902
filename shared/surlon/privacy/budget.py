"""A study's ε and δ, shared out among its releases. A site's ledger stores it with the charge."""

from math import ceil, log10

import numpy as np

from surlon.core.bundle import Bundle
from surlon.privacy.accounting import epsilon_of
from surlon.privacy.release import Gaussian

_SIGNAL_FOR_A_WEIGHT = 36


class Budget(Bundle):
    epsilon: float
    delta: float
    releases: tuple[Gaussian, ...]
    signal: float
    """Expected training patients × the μ of one model: how many times a whole-cohort sum exceeds one site's noise."""
    pieces: tuple[float, ...]
    """The edges of the baseline hazard's pieces, counted from each landmark."""

    @property
    def plenty(self) -> float:
        """0 for a budget that barely pays for a linear score, rising slowly to 1 where noise hardly matters."""
        return round(float(np.clip(log10(self.signal / 1000) / 2, 0, 1)), 2)

    def affordable_weights(self, noises: float) -> float:
        """Noise in a sum of d-dimensional gradients grows as √(noises · d), and the signal does not grow with d.

        `noises` is how many whole noises the sum holds: one for each site, unless they share it.
        """
        return (self.signal / _SIGNAL_FOR_A_WEIGHT) ** 2 / noises

    @property
    def roles(self) -> tuple[str, ...]:
        return self.releases[0].roles

    def cost(self, role: str) -> float:
        """The ε of a patient in this role, by the accountant."""
        return epsilon_of((each for each in self.releases if role in each.roles), self.delta, self.epsilon / 200)

    def worst_case(self, honest_sites: int) -> float:
        """The ε if all other sites collude after all, and so take their shares of the noise away. Rounded up."""
        if honest_sites == 1:
            return self.epsilon
        # Folds cost alike, so the first and the last role stand for all.
        costs = (
            epsilon_of((each.share(honest_sites) for each in self.releases if role in each.roles), self.delta, None)
            for role in {self.roles[0], self.roles[-1]}
        )
        return max(ceil(100 * max(costs)) / 100, self.epsilon)
