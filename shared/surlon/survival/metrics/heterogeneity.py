"""How much a figure differs between sites beyond chance: a random-effects meta-analysis."""

from dataclasses import dataclass
from math import sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import chdtrc, stdtrit


@dataclass(frozen=True)
class Heterogeneity:
    mean: float
    between_variance: float
    """τ²"""
    share: float
    """I², the share of the spread that chance does not explain."""
    p: float
    """Of Cochran's Q, if the sites were all alike."""
    new_site: tuple[float, float]
    """The 95% prediction interval for the true figure at another site."""


def heterogeneity(values: NDArray[np.float64], errors: NDArray[np.float64]) -> Heterogeneity:
    """Paule and Mandel's τ², from k ≥ 3 independent estimates and their standard errors.

    It makes Cochran's Q equal k − 1. The prediction interval is mean ± t(k − 2) · √(τ² + Var mean). That leaves out
    the error of τ², so it is too narrow where τ² is small beside the estimates' own variances.
    """
    freedom = len(values) - 1

    def excess(between: float) -> float:
        weights = 1 / (errors**2 + between)
        return float(weights @ (values - np.average(values, weights=weights)) ** 2) - freedom

    beyond_chance = max(excess(0), 0)
    between = brentq(excess, 0, 2 * values.var(ddof=1)) if beyond_chance else 0
    mean, precision = np.average(values, weights=1 / (errors**2 + between), returned=True)
    reach = stdtrit(freedom - 1, 0.975) * sqrt(between + 1 / precision)
    share, p = beyond_chance / (beyond_chance + freedom), chdtrc(freedom, excess(0) + freedom)
    return Heterogeneity(mean, between, share, p, (mean - reach, mean + reach))
