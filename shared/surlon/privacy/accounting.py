"""What a set of Gaussian releases costs. Opacus is slow to import, so it is loaded on first use."""

import warnings
from collections.abc import Iterable
from math import exp, hypot, sqrt

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from surlon.privacy.release import Gaussian


def mu_for(epsilon: float, delta: float) -> float:
    """The sensitivity over the noise of the one Gaussian release that costs exactly (ε, δ). Squares of μ add up."""
    from opacus.accountants.analysis.gdp import delta_eps_mu

    return brentq(lambda mu: delta_eps_mu(eps=epsilon, mu=mu) - delta, 1e-12, 100)


def _epsilon_for(mu: float, delta: float) -> float:
    """The inverse of `mu_for`. Opacus's stops at ε = 500, which the worst case of shared noise can pass."""

    def excess(epsilon: float) -> float:
        return ndtr(mu / 2 - epsilon / mu) - exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)) - delta

    return brentq(excess, 0, mu * (mu / 2 + 10)) if excess(0) > 0 else 0


def epsilon_of(releases: Iterable[Gaussian], delta: float, tolerance: float | None) -> float:
    """The cost for a patient whom all of `releases` touch: exact, or with sampling too high by about `tolerance`.

    Without a tolerance, sampling gets Rényi's looser bound, which works however little noise there is.
    """
    from opacus.accountants import PRVAccountant, RDPAccountant

    mu, sampled = 0.0, dict[tuple[float, float], int]()
    for release in releases:
        if release.sample_rate == 1:
            mu = hypot(mu, sqrt(release.steps) / release.noise_multiplier)
        else:
            key = release.noise_multiplier, release.sample_rate
            sampled[key] = sampled.get(key, 0) + release.steps
    if not sampled:
        return _epsilon_for(mu, delta)
    accountant = PRVAccountant() if tolerance else RDPAccountant()
    accountant.history = [(*key, steps) for key, steps in sampled.items()] + [(1 / mu, 1.0, 1)] * bool(mu)
    # Opacus takes log(1 − rate), which is rightly −∞ at rate 1, and remarks on the bound that only sizes its grid.
    with warnings.catch_warnings(), np.errstate(divide="ignore"):
        warnings.filterwarnings("ignore", "Optimal order")
        return accountant.get_epsilon(delta, **({"eps_error": tolerance} if tolerance else {}))
