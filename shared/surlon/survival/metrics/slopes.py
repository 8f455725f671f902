"""The calibration slope: 1 is ideal, and less means that predictions are too extreme."""

import numpy as np
import torch
from scipy.optimize import brentq, minimize
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.survival.metrics.intervals import jackknife
from surlon.survival.metrics.life_table import EVENT, at_risk, outcomes_at

_LARGEST_LOG_HAZARD_RATIO = 300.0
_LARGEST_LOG_HAZARD = 30.0


def hazard_slope(table: Tensor, last: int, log_hazard: Floats) -> tuple[float, float] | None:
    """The Cox coefficient of each group's mean log(−log S(t)), with follow-up cut at t, and its standard error.

    Ties follow Efron. None if the likelihood has no maximum. Van Houwelingen, Statistics in Medicine 2000.
    """
    if (spread := np.ptp(log_hazard)) < 1e-8:
        return None
    x = (log_hazard - log_hazard.mean()) / spread
    events, risk_sets = table[:, : last + 1, EVENT].numpy(), at_risk(table)[:, : last + 1].numpy()
    tied = events.sum(0).round().astype(np.int64)
    interval = np.repeat(np.arange(last + 1), tied)
    already_gone = (np.arange(len(interval)) - (tied.cumsum() - tied)[interval]) / tied[interval]
    observed = x @ events.sum(1)

    def score_and_information(slope: float) -> tuple[float, float]:
        moments = np.exp(slope * x) * x ** np.arange(3)[:, None]
        total, first, second = (moments @ risk_sets)[:, interval] - already_gone * (moments @ events)[:, interval]
        return observed - (first / total).sum(), (second / total - (first / total) ** 2).sum()

    limit = _LARGEST_LOG_HAZARD_RATIO
    if score_and_information(-limit)[0] < 1e-6 or score_and_information(limit)[0] > -1e-6:
        return None
    slope = brentq(lambda slope: score_and_information(slope)[0], -limit, limit, xtol=1e-8)
    return slope / spread, score_and_information(slope)[1] ** -0.5 / spread


def incidence_slope(table: Tensor, last: int, risk: Floats) -> tuple[float, float] | None:
    """b in cloglog P(event by t) = a + b cloglog(each group's mean `risk`), and its standard error.

    Fine and Gray's coefficient would differ from 1 for a right model whose curves are not proportional. This is a
    binomial regression on the weighted outcomes at t (Scheike et al., Biometrika 2008). None if it has no maximum.
    """
    x = np.log(-np.log1p(-risk.clip(1e-9, 1 - 1e-9)))
    cases, controls, _ = (each.numpy() for each in outcomes_at(table, last))
    with_event, without = x[cases > 0], x[controls > 0]
    if min(with_event.max() - without.min(), without.max() - with_event.min()) < 1e-6:
        return None
    design = np.column_stack([np.ones(len(x)), (x - x.mean()) / x.std()])

    def terms(coefficients: Floats) -> tuple[Floats, Floats, Floats]:
        """Each group's hazard and fitted risk, and a case's derivative of the log-likelihood."""
        hazard = np.exp((design @ coefficients).clip(-_LARGEST_LOG_HAZARD, _LARGEST_LOG_HAZARD))
        fitted = -np.expm1(-hazard)
        return hazard, fitted, hazard * np.exp(-hazard) / fitted

    def loss(coefficients: Floats) -> tuple[float, Floats]:
        hazard, fitted, pull = terms(coefficients)
        return controls @ hazard - cases @ np.log(fitted), (controls * hazard - cases * pull) @ design

    def information(coefficients: Floats) -> Floats:
        hazard, fitted, pull = terms(coefficients)
        return design.T * (controls * hazard + cases * pull * (hazard / fitted - 1)) @ design

    best = minimize(loss, np.zeros(2), jac=True, hess=information, method="trust-exact", options={"gtol": 1e-7}).x
    hazard, _, pull = terms(best)
    lever = design @ np.linalg.pinv(information(best))[1] / x.std()
    of_case, of_control = torch.from_numpy(lever * pull), torch.from_numpy(lever * hazard)

    def newton_step(counts: Tensor) -> Tensor:
        outcomes = outcomes_at(counts, last)
        return outcomes.cases @ of_case - outcomes.controls @ of_control

    return best[1] / x.std(), jackknife(newton_step, table)[1]
