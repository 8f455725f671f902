"""How much a figure differs between sites beyond chance: a random-effects meta-analysis."""

from dataclasses import dataclass
from math import sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit


@dataclass(frozen=True)
class Heterogeneity:
    mean: float
    between_variance: float
    """τ²"""
    share: float
    """I², the share of the spread that chance does not explain."""
    new_site: tuple[float, float]
    """The 95% prediction interval for the true figure at another site."""


def heterogeneity(values: NDArray[np.float64], errors: NDArray[np.float64]) -> Heterogeneity:
    """DerSimonian and Laird's τ², from k ≥ 3 independent estimates and their standard errors.

    The prediction interval is mean ± t(k − 2) · √(τ² + Var mean).
    """
    weights, freedom = errors**-2.0, len(values) - 1
    cochran = weights @ (values - np.average(values, weights=weights)) ** 2
    excess = max(cochran - freedom, 0.0)
    between = excess / (weights.sum() - weights @ weights / weights.sum())
    mean, precision = np.average(values, weights=1 / (errors**2 + between), returned=True)
    reach = stdtrit(freedom - 1, 0.975) * sqrt(between + 1 / precision)
    return Heterogeneity(mean, between, excess / max(cochran, freedom), (mean - reach, mean + reach))
