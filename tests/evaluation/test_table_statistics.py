"""Statistics of a score table against independent implementations on the patients themselves."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from sklearn.metrics import average_precision_score
from sksurv import metrics as reference
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

from surlon.survival.metrics import calibration, discrimination, life_table, slopes
from surlon.survival.metrics.brier import WeightedPatients, brier_losses
from surlon.survival.metrics.groups import Grouping
from surlon.survival.metrics.intervals import Z, jackknife, wilson
from surlon.survival.metrics.life_table import outcomes_at
from surlon.survival.metrics.results import CalibrationGroup

INTERVALS = 12
seeds = st.integers(0, 2**32 - 1)


def patients(seed, n=80, groups=9):
    """Groups and intervals with many ties. Somebody has an event in the first interval, and somebody outlasts all."""
    rng = np.random.default_rng(seed)
    group = rng.integers(groups, size=n)
    onset, leaving = rng.exponential(12 * np.exp(-0.15 * group)), rng.exponential(15, n)
    interval = np.minimum(np.minimum(onset, leaving), INTERVALS - 1).astype(int)
    event = (onset < leaving) & (interval < INTERVALS - 1)
    interval[:2], event[:2] = (0, INTERVALS - 1), (True, False)
    return group, interval, event


def tabulate(group, interval, event, groups=9):
    table = np.zeros((groups, INTERVALS, 2))
    np.add.at(table, (group, interval, event.astype(int)), 1)
    return torch.from_numpy(table)


def events_first(interval, event):
    """scikit-survival weighs a case by 1 / G(T). With censoring just after the events of its time, it is 1 / G(T−)."""
    return Surv.from_arrays(event, interval + 1 + 1e-6 * ~event)


AFTER = 2e-6


@given(seeds, st.integers(0, INTERVALS - 2))
def test_discrimination_equals_scikit_survival(seed, last):
    group, interval, event = patients(seed)
    table, outcome = tabulate(group, interval, event), events_first(interval, event)
    auc = reference.cumulative_dynamic_auc(outcome, outcome, group, [last + 1 + AFTER])[0][0]
    uno = reference.concordance_index_ipcw(outcome, outcome, group, tau=last + 1.5)[0]
    harrell = reference.concordance_index_censored(event & (interval <= last), interval, group)[0]
    assert discrimination.cumulative_dynamic_auc(outcomes_at(table, last)).item() == pytest.approx(auc)
    assert discrimination.uno_c(table, last).item() == pytest.approx(uno)
    assert discrimination.harrell_c(table, last).item() == pytest.approx(harrell)


@given(seeds)
def test_mean_auc_equals_scikit_survival(seed):
    group, interval, event = patients(seed)
    outcome, lasts = events_first(interval, event), [1, 4, 9]
    expected = reference.cumulative_dynamic_auc(outcome, outcome, group, np.add(lasts, 1 + AFTER))[1]
    assert discrimination.mean_auc(tabulate(group, interval, event), lasts).item() == pytest.approx(expected)


@given(seeds, st.integers(0, INTERVALS - 2))
def test_average_precision_equals_scikit_learn_with_censoring_weights(seed, last):
    group, interval, event = patients(seed)
    rank = np.argsort(np.argsort(group, kind="stable"))
    times, followed = kaplan_meier_estimator(event, interval, reverse=True)
    case, control = event & (interval <= last), interval > last
    weight = 1 / np.append(1, followed)[np.searchsorted(times, np.minimum(interval, last + 1))]
    known = case | control
    expected = average_precision_score(case[known], rank[known], sample_weight=weight[known])
    table = tabulate(rank, interval, event, groups=len(rank))
    assert discrimination.average_precision(outcomes_at(table, last)).item() == pytest.approx(expected)
    constant = table.sum(0, keepdim=True) * 1e9
    risk = calibration.observed_risk(table, last).item()
    assert discrimination.average_precision(outcomes_at(constant, last)).item() == pytest.approx(risk)


@given(seeds)
def test_antolini_equals_a_loop_over_pairs(seed):
    _, interval, event = patients(seed, n=40)
    rankings, lasts = np.random.default_rng(seed).integers(9, size=(3, 40)), [2, 5, 9]
    concordant = comparable = 0
    for i in np.flatnonzero(event & (interval <= lasts[-1])):
        risk = rankings[np.searchsorted(lasts, interval[i])]
        for j in range(40):
            if interval[j] > interval[i] or (interval[j] == interval[i] and not event[j]):
                comparable += 1
                concordant += (risk[i] > risk[j]) + (risk[i] == risk[j]) / 2
    tables = [tabulate(ranking, interval, event) for ranking in rankings]
    assert discrimination.antolini_c(tables, lasts).item() == pytest.approx(concordant / comparable)


@given(seeds)
def test_brier_scores_equal_scikit_survival(seed):
    group, interval, event = patients(seed)
    table, outcome = tabulate(group, interval, event), events_first(interval, event)
    elapsed, lasts = np.arange(1.0, INTERVALS + 1), np.array([3, 9])

    def risk(horizons):
        return -np.expm1(-np.exp(0.15 * group)[:, None] * horizons / 12)

    weights = (each.numpy() for each in life_table.inverse_weights(table.sum(0)))
    everyone = WeightedPatients(slice(None), np.zeros_like(interval), interval, event.astype(int), *weights)
    (losses,) = brier_losses(risk, [everyone], elapsed, lasts)
    for (brier, integrated), last in zip(losses.mean(0), lasts, strict=True):
        times = elapsed[: last + 1]
        curve = reference.brier_score(outcome, outcome, 1 - risk(times), times + AFTER)[1]
        from_first_edge = reference.integrated_brier_score(outcome, outcome, 1 - risk(times), times + AFTER)
        assert brier == pytest.approx(curve[-1])
        assert integrated == pytest.approx((curve[0] / 2 + from_first_edge * last) / (last + 1))


@pytest.mark.parametrize("seed", range(3))
def test_calibration_slope_equals_lifelines(seed):
    group, interval, event = patients(seed, n=200)
    log_hazard, last = 0.3 * np.arange(9) - 2, 7
    frame = pd.DataFrame({"x": log_hazard[group], "time": interval + 1, "event": event & (interval <= last)})
    fit = CoxPHFitter().fit(frame, "time", "event")
    found = slopes.hazard_slope(tabulate(group, interval, event), last, log_hazard)
    assert found == pytest.approx((fit.params_["x"], fit.standard_errors_["x"]), abs=1e-4)


def test_calibration_slope_has_no_estimate_when_groups_separate_the_events():
    table = tabulate(np.array([0, 0, 1, 1]), np.array([5, 6, 0, 1]), np.array([False, False, True, True]), groups=2)
    assert slopes.hazard_slope(table, 3, np.array([-1.0, 1.0])) is None


@given(seeds, st.integers(0, INTERVALS - 2))
def test_jackknife_of_kaplan_meier_is_greenwood(seed, last):
    table = tabulate(*patients(seed))
    _, error = jackknife(lambda counts: calibration.observed_risk(counts, last), table)
    _, interval, event = patients(seed)
    steps = KaplanMeierFitter().fit(interval, event).event_table.loc[:last]
    events, at_risk = steps["observed"], steps["at_risk"]
    assert error**2 == pytest.approx((1 - events / at_risk).prod() ** 2 * (events / at_risk / (at_risk - events)).sum())


def auc(table, last):
    return discrimination.cumulative_dynamic_auc(outcomes_at(table, last))


@pytest.mark.parametrize("statistic", [auc, discrimination.uno_c])
def test_jackknife_agrees_with_resampling_patients(statistic):
    table = tabulate(*patients(0, n=400))
    draws = np.random.default_rng(0).multinomial(400, table.numpy().ravel() / 400, size=600)
    resampled = [statistic(torch.from_numpy(draw).double().reshape(table.shape), 6).item() for draw in draws]
    assert jackknife(lambda counts: statistic(counts, 6), table)[1] == pytest.approx(np.std(resampled), rel=0.1)


@given(st.integers(0, 40), st.integers(1, 40))
def test_wilson_equals_scipy_for_a_plain_proportion(successes, trials):
    from scipy.stats import binomtest

    assume(successes <= trials)
    share = successes / trials
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson(share, np.sqrt(share * (1 - share) / trials), trials, Z) == pytest.approx(expected, abs=1e-12)


def test_average_precision_of_four_groups_is_nearly_unbiased():
    """With ties within the groups it is too low by 0.05."""
    rng, sizes = np.random.default_rng(0), np.full(4, 11.0)
    ranks = Grouping(np.arange(43.0), np.ones(44), False, np.ones(44), np.empty(0, int))
    spread = torch.from_numpy(ranks.coarser(11, 11).spread)

    def events(*shape):
        return rng.exponential(size=shape) < 0.4 * np.exp(np.sort(rng.normal(size=shape)))

    truth, cases = average_precision_score(events(200_000), range(200_000)), events(600, 44).reshape(600, 4, 11).sum(2)
    outcomes = [life_table.Outcomes(*torch.tensor(np.stack([each, sizes - each, each]))) for each in cases]
    tied, sliced = (np.mean([discrimination.average_precision(each, by) for each in outcomes]) for by in (0, spread))
    assert abs(sliced - truth) < 0.02 < 0.04 < truth - tied


@pytest.mark.parametrize("off", [0, 0.03, 0.08])
def test_the_interval_of_calibration_error_covers_neither_too_little_nor_too_much(off):
    rng, risks, errors = np.random.default_rng(0), np.linspace(0.1, 0.7, 8), off * np.linspace(-1.75, 1.75, 8)

    def group(predicted, observed):
        error = np.sqrt(observed * (1 - observed) / 40)
        lower, upper = wilson(observed, error, 40)
        figures = {
            "predicted": predicted,
            "observed": observed,
            "standard_error": error,
            "lower": lower,
            "upper": upper,
        }
        return CalibrationGroup(landmark=0, horizon=1, patients=40, **figures)

    seen = rng.binomial(40, risks, (800, 8)) / 40
    value, lower, upper = np.transpose(
        [calibration.calibration_error([*map(group, risks - errors, each)]) for each in seen]
    )
    assert 0.92 < np.mean((lower <= off) & (off <= upper)) < 0.975
    assert abs(np.median(value) - off) < 0.008
