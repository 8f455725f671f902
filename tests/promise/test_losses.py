"""The mixture and each loss, against loops over single patients, components and grid intervals."""

from itertools import pairwise
from math import exp, log
from statistics import fmean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

from surlon.models.objectives import mixture as losses
from surlon.models.objectives.hazard_mixture import Mixture, exposure_until
from surlon.survival.baseline import Baseline
from surlon.survival.outcome import Outcome
from training import small

STUDY = small.study(model={"kind": "promise", "promise": {"components": 2, "periods": 3}})
STARTS, HORIZONS, PERIOD, PERIODS = (4, 8), (6, 12), 4, 4
EDGES = np.arange(5.0, 31)


class Rows:
    def __init__(self, seed, rows=14):
        random = np.random.default_rng(seed)
        self.jumps = random.exponential(0.03, (2, len(EDGES))) * (np.array(STARTS)[:, None] < EDGES)
        self.baseline = Baseline(edges=EDGES, cumulative_hazard=self.jumps.cumsum(1), follow_up=np.array([30.0, 18]))
        self.landmark = random.integers(2, size=rows)
        # Half months, so that times tie, fall on edges and between them, and run past the grid.
        self.time = np.array(STARTS)[self.landmark] + random.integers(1, 60, rows) / 2
        self.event = random.random(rows) < 0.6
        self.outputs = torch.tensor(random.normal(size=(rows, 3 + 2 * PERIODS)))
        self.mixture = Mixture.of(self.outputs, 2)
        self.outcomes = losses.MixtureTargets.of(STUDY, self.baseline, self.landmark, Outcome(self.time, self.event))
        self.all = range(rows)

    def ratio(self, row, component, edge):
        period = min(int(np.ceil((edge - STARTS[self.landmark[row]]) / PERIOD)) - 1, PERIODS - 1)
        return exp(self.mixture.score[row] + self.mixture.shapes[row, component, period])

    def mixed(self, row, until, event=False):
        total = 0
        for component, weight in enumerate(self.mixture.log_weights[row].exp().tolist()):
            for edge, jump in zip(EDGES, self.jumps[self.landmark[row]], strict=True):
                weight *= exp(-jump * self.ratio(row, component, edge)) if edge <= until and jump else 1
            total += weight * (self.ratio(row, component, until) if event else 1)
        return total

    def end(self, row):
        return min(np.ceil(self.time[row]), EDGES[-1])

    def had_event(self, row):
        return self.event[row] and self.time[row] <= EDGES[-1]


cases = given(st.integers(0, 2**32).map(Rows))


@cases
def test_survival_is_the_weighted_product_over_the_grid(rows):
    ahead = np.array([0.5, 4, 7, 12, 20])
    exposure = torch.tensor(exposure_until(STUDY, rows.baseline, np.array(STARTS, float), ahead)[rows.landmark])
    slow = [[rows.mixed(row, STARTS[rows.landmark[row]] + time) for time in ahead] for row in rows.all]
    np.testing.assert_allclose(rows.mixture.log_survival(exposure).exp(), slow, atol=1e-12)
    np.testing.assert_allclose(1 - rows.mixture.risk(exposure), slow, atol=1e-12)


@cases
def test_the_score_is_the_mean_log_hazard_ratio(rows):
    mean = (rows.mixture.log_weights.exp() * rows.mixture.log_ratios.mean(2)).sum(1)
    np.testing.assert_allclose(mean, rows.mixture.score, atol=1e-12)


@cases
def test_survival_loss(rows):
    slow = [-log(rows.mixed(row, rows.end(row), rows.had_event(row))) for row in rows.all]
    np.testing.assert_allclose(losses.survival_loss(rows.mixture, rows.outcomes), slow, atol=1e-10)


@pytest.mark.parametrize(("gamma", "weight"), [(2, 1), (0, 1), (0.5, 3)])
def test_focal_loss(gamma, weight):
    rows = Rows(0, 60)

    def term(row, horizon):
        until = STARTS[rows.landmark[row]] + horizon
        risk = 1 - rows.mixed(row, until)
        if until > rows.baseline.follow_up[rows.landmark[row]]:
            return 0
        if rows.time[row] > until:
            return -(risk**gamma) * log(1 - risk)
        return -weight * (1 - risk) ** gamma * log(risk) if rows.event[row] else 0

    slow = [fmean(term(row, horizon) for horizon in HORIZONS) for row in rows.all]
    np.testing.assert_allclose(losses.focal_loss(rows.mixture, rows.outcomes, gamma, weight), slow, atol=1e-10)


@cases
def test_ranking_loss(rows):
    score, slow = rows.mixture.score.tolist(), 0
    for first in filter(rows.had_event, rows.all):
        later = [j for j in rows.all if rows.landmark[j] == rows.landmark[first] and rows.end(j) > rows.end(first)]
        slow += fmean([log(1 + exp(score[j] - score[first])) for j in later] or [0])
    assert losses.ranking_loss(rows.mixture, rows.outcomes).item() == pytest.approx(slow)


@cases
def test_smoothness_and_balance(rows):
    curves = rows.mixture.log_ratios.tolist()
    slow = [fmean(sum((b - a) ** 2 for a, b in pairwise(curve)) for curve in row) for row in curves]
    np.testing.assert_allclose(losses.smoothness_loss(rows.mixture), slow)
    shares = rows.mixture.log_weights.exp().mean(0)
    assert losses.balance_loss(rows.mixture).item() == pytest.approx(len(curves) * entropy(shares, [0.5, 0.5]))


def test_each_weight_scales_its_own_loss():
    rows = Rows(1)
    mixture, outcomes = rows.mixture, rows.outcomes
    terms = {
        "survival": losses.survival_loss(mixture, outcomes),
        "focal": losses.focal_loss(mixture, outcomes, 2, 1),
        "ranking": losses.ranking_loss(mixture, outcomes),
        "smoothness": losses.smoothness_loss(mixture),
        "balance": losses.balance_loss(mixture),
    }
    for name, term in terms.items():
        weights = {f"{other}_weight": 3 * (other == name) for other in terms}
        model = STUDY.model.model_copy(update={"promise": STUDY.model.promise.model_copy(update=weights)})
        objective = losses.MixtureHazards(STUDY.model_copy(update={"model": model}), rows.baseline)
        assert objective.site_loss(rows.outputs, outcomes).item() == pytest.approx(3 * term.sum().item())
        assert term.sum() > 0


@pytest.mark.parametrize("size", [30, 1e4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_extreme_outputs_and_an_empty_baseline_leave_the_gradient_finite(size, dtype):
    rows = Rows(2)
    outputs = (size * torch.randn(14, 11, generator=torch.Generator().manual_seed(0), dtype=dtype)).requires_grad_()
    empty = rows.baseline.replace(cumulative_hazard=rows.baseline.cumulative_hazard * [[1], [0]])
    outcomes = losses.MixtureTargets.of(STUDY, empty, rows.landmark, Outcome(rows.time, rows.event))
    outcomes = losses.MixtureTargets(*(field.to(dtype) if field.is_floating_point() else field for field in outcomes))
    loss = losses.MixtureHazards(STUDY, empty).site_loss(outputs, outcomes)
    assert loss.isfinite() and torch.autograd.grad(loss, outputs)[0].isfinite().all()
