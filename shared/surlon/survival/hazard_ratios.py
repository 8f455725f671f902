"""Hazard ratios and their tests, from the derivatives of a Cox model near its optimum."""

from dataclasses import dataclass
from math import nan
from typing import Literal, Self

import numpy as np
from pydantic import Field
from scipy.special import chdtrc, ndtri

from surlon.core.arrays import Flags, Floats
from surlon.core.bundle import Bundle
from surlon.survival.outcome import Cause

Stratum = Literal["pooled", "site"]
Z = float(ndtri(0.975))

_FLAG_LEVEL, _LEAST_SHARE_OF_VARIANCE = 0.01, 0.1
_SINGULAR, _INVOLVED = 1e-7, 1e-4


class Coefficient(Bundle):
    """NaN stands for an empty cell."""

    term: str
    input: str
    cause: Cause
    baseline: Stratum
    reference: str = ""
    """The levels that a level is compared with."""
    beta: float = nan
    se: float = nan
    model_se: float = nan
    robust_se: float = nan
    remark: str = ""
    """Why it has no value."""


class ModelTest(Bundle):
    test: Literal["association", "non-linearity", "proportional hazards"]
    input: str | None
    """None for all inputs together."""
    cause: Cause
    baseline: Stratum
    variance: Literal["model", "robust"]
    chisq: float
    df: int

    @property
    def p(self) -> float:
        return float(chdtrc(self.df, self.chisq))


class SplineCurve(Bundle):
    """The log hazard ratio of each of `values` against `reference`."""

    input: str
    cause: Cause
    baseline: Stratum
    reference: float
    values: tuple[float, ...]
    beta: tuple[float, ...]
    se: tuple[float, ...]


class ScoreLoss(Bundle):
    """A risk score's hazard ratio for one standard deviation, in words, where it is smaller within sites."""

    pooled: str
    within: str
    most: bool
    """Whether more than half of its logarithm is lost."""


class HazardRatios(Bundle):
    coefficients: tuple[Coefficient, ...] = ()
    tests: tuple[ModelTest, ...] = ()
    curves: tuple[SplineCurve, ...] = ()
    patients: int = 0
    rows: int = 0
    events: dict[Cause, int] = Field(default_factory=dict)
    """Each counts at every landmark before it, as it does in the likelihood."""
    distinct_events: dict[Cause, int] = Field(default_factory=dict)
    who: str = ""
    """The patients and their events, in words that may be published."""
    idle_sites: dict[Cause, int] = Field(default_factory=dict)
    """How many sites have no event."""
    method: tuple[str, ...] = ()
    """Sentences on how they were computed, or on why there are none."""
    notes: tuple[str, ...] = ()
    """What the user can mend."""
    confounded: tuple[str, ...] = ()
    """What changes materially when sites get their own baselines, each with both figures."""
    score_loss: ScoreLoss | None = None
    """Looked for where there are no ratios with site baselines."""

    @property
    def robust(self) -> bool:
        """Whether a patient can have several rows, so that errors are the sandwich's."""
        return self.rows > self.patients


def interval(beta: Floats | float, se: Floats | float) -> Floats:
    """The hazard ratio, and the ends of its 95% Wald interval."""
    with np.errstate(over="ignore"):
        return np.exp(np.array([beta, beta - Z * se, beta + Z * se]))


def ratio_text(beta: float, se: float) -> str:
    """Such as "0.86 (0.73 to 1.00)", with more places where a column's unit is small."""
    places = int(np.clip(np.ceil(-np.log10(2 * se + 1e-12)), 2, 8))
    return "{} ({} to {})".format(
        *(f"{own:.{places}f}" if 0.01 < own < 1e4 else f"{own:.2g}" for own in interval(beta, se))
    )


def inverse(matrix: Floats) -> tuple[Floats, Flags]:
    """A generalised inverse of an information matrix, and the terms that it leaves undetermined."""
    diagonal = matrix.diagonal()
    scale = np.where(diagonal > 1e-13 * diagonal.max(initial=1), 1 / np.sqrt(np.abs(diagonal) + 1e-300), 0)
    sizes, axes = np.linalg.eigh(matrix * np.outer(scale, scale))
    known, scaled = sizes > _SINGULAR, scale[:, None] * axes
    return scaled[:, known] / sizes[known] @ scaled[:, known].T, (axes[:, ~known] ** 2).sum(1) > _INVOLVED


@dataclass(frozen=True, eq=False)
class Asymptotic:
    """A vector that is about normal: its covariance under the model, and the sandwich's if that is known."""

    value: Floats
    model: Floats
    robust: Floats | None

    def mixed(self, matrix: Floats) -> Self:
        robust = None if self.robust is None else matrix @ self.robust @ matrix.T
        return type(self)(matrix @ self.value, matrix @ self.model @ matrix.T, robust)

    def covariance(self, robust: bool) -> Floats:
        return self.model if not robust else nan * self.model if self.robust is None else self.robust

    def errors(self, robust: bool) -> Floats:
        return np.sqrt(np.abs(self.covariance(robust).diagonal()))

    def chisq(self, terms: Flags, robust: bool) -> float:
        """Against zero in all of `terms`."""
        return float(self.value[terms] @ inverse(self.covariance(robust)[np.ix_(terms, terms)])[0] @ self.value[terms])


def time_trends(scores: Floats, information: Floats, products: Floats | None, variance_of_time: float) -> Asymptotic:
    """The score for β(t) = β + θ·g(t) at θ = 0, less its regression on the score for β (Grambsch and Therneau 1994).

    `scores` are in x and in g·x, end to end. `information` is weighted by 1, g and g². If it has only the first, the
    inputs' covariance is taken to be the same at all times.
    """
    terms = len(scores) // 2
    if len(information) == 1:
        robust = None if products is None else variance_of_time * products
        return Asymptotic(scores[terms:], variance_of_time * information[0], robust)
    plain, once, twice = information
    joint = Asymptotic(scores, np.block([[plain, once], [once, twice]]), products)
    return joint.mixed(np.hstack([-once @ inverse(plain)[0], np.eye(terms)]))


def beyond_chance(change: Floats, variances: Floats) -> Flags:
    """Hausman's (1978) test of the change from pooled to stratified estimates, whose `variances` are (2, terms).

    The pooled estimate is the efficient one if sites are alike, so the change has the difference of the two variances.
    That can come out near zero, so it has a floor. Bonferroni's correction covers all the terms.
    """
    efficient, consistent = variances
    error = np.sqrt(np.maximum(consistent - efficient, _LEAST_SHARE_OF_VARIANCE * consistent))
    return np.abs(change) > -ndtri(_FLAG_LEVEL / 2 / len(change)) * error
