"""Coefficients, both kinds of error and the test of proportional hazards, beside R's coxph and cox.zph."""

import numpy as np
import pandas as pd
import pytest

from hazards import real
from in_r import in_r
from surlon.features.splines import spline_terms
from surlon.reports.hazard_ratios import coefficients_frame
from surlon_sim import simulate
from training import clinic, small

FIGURES = """figures <- function(formula, rows) {
    fit <- coxph(formula, rows, cluster = id, model = TRUE)
    list(beta = unname(coef(fit)), model_se = sqrt(diag(fit$naive.var)), robust_se = sqrt(diag(fit$var)),
         trends = unname(cox.zph(fit)$table[, "chisq"]), n = fit$n, events = fit$nevent, var = fit$naive.var)
}
"""


def figures(found, cause, baseline):
    rows = coefficients_frame(found).query("cause == @cause and baseline == @baseline")
    wanted = cause, baseline, "proportional hazards", "model"
    trends = [test.chisq for test in found.tests if (test.cause, test.baseline, test.test, test.variance) == wanted]
    return {name: rows[name].to_numpy() for name in ("beta", "se", "model_se", "robust_se")} | {"trends": trends}


def assert_same(found, cause, baseline, expected):
    own = figures(found, cause, baseline)
    assert (found.rows, found.events[cause]) == (expected["n"], expected["events"])
    for name in ("beta", "model_se", "robust_se", "trends"):
        np.testing.assert_allclose(own[name], expected[name], rtol=1e-4, atol=1e-5 * (name == "trends"), err_msg=name)
    np.testing.assert_array_equal(own["se"], own["robust_se" if found.rows > found.patients else "model_se"])


@pytest.fixture(scope="module")
def in_coxph():
    code = FIGURES + 'rotterdam$id <- rotterdam$pid; cgd$inherit <- factor(cgd$inherit, c("X-linked", "autosomal"))\n'
    code += 'rotterdam$size <- factor(rotterdam$size, c("<=20", "20-50", ">50"))\n'
    code += f"list({', '.join(f'figures({formula}, {key[0]})' for key, formula in real.FORMULAS.items())})"
    return dict(zip(real.FORMULAS, in_r(code, **{name: real.table(name) for name in real.DATA}), strict=True))


@pytest.mark.parametrize("name", real.DATA)
def test_real_cohorts_agree_exactly_and_nearly_at_the_default_min_cell(name, in_coxph):
    exact, default = (simulate(real.study(name, cell), data=real.table(name)).summary.hazard_ratios for cell in (1, 10))
    for (_, cause, baseline), expected in (pair for pair in in_coxph.items() if pair[0][0] == name):
        assert_same(exact, cause, baseline, expected)
        near = figures(default, cause, baseline)
        assert (np.abs(near["beta"] - expected["beta"]) < 0.15 * np.array(expected["model_se"])).all()
        np.testing.assert_allclose(near["model_se"], expected["model_se"], rtol=0.03)


def test_landmarks_with_gaps_and_a_spline_under_competing_events_and_entry():
    visits, study = small.table(200), small.study(model={"kind": "cox"}, privacy={"min_cell": 1})
    latest = visits.assign(b=visits.groupby("id")["b"].ffill())
    stacked = pd.concat(latest.query("month <= @at < end").groupby("id").tail(1).assign(at=at) for at in (4, 8))
    late = clinic.cohort(late=True, sites=True)
    run = simulate(clinic.study(late=True, model={"splines": ["a"]}, privacy={"min_cell": 1}), data=late)
    bends = spline_terms(late["a"].to_numpy(), run.model.predictor.scaling.splines["a"].knots)
    late[[f"bend{at}" for at in range(bends.shape[1])]] = bends
    code = FIGURES + 'late$A <- as.matrix(late[c("a", grep("bend", names(late), value = TRUE))])\n'
    code += "list(figures(Surv(at, end, died) ~ a + b + arm + strata(at), stacked),"
    code += 'figures(Surv(entry, time, status == "death") ~ A + b + strata(site), late))'
    of_landmarks, of_the_spline = in_r(code, stacked=stacked, late=late)

    assert_same(simulate(study, data=visits).summary.hazard_ratios, "event", "pooled", of_landmarks)
    found = run.summary.hazard_ratios
    assert_same(found, "competing", "site", of_the_spline)
    tests = {
        own.test: own.chisq for own in found.tests if (own.input, own.cause, own.baseline) == ("a", "competing", "site")
    }
    for test, terms in (("association", slice(-1)), ("non-linearity", slice(1, -1))):
        beta, variance = np.array(of_the_spline["beta"])[terms], np.array(of_the_spline["var"])[terms, terms]
        assert tests[test] == pytest.approx(beta @ np.linalg.solve(variance, beta), rel=1e-4)
