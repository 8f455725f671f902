import numpy as np
import pytest
from scipy.stats import chi2, norm, t

from surlon.reports.baselines import baseline_section, baselines_of
from surlon.reports.figures import numbers_of
from surlon.reports.sections import Contents, run_verdict
from surlon.survival.metrics.heterogeneity import heterogeneity


def test_equal_errors_give_the_analysis_of_variance():
    values = np.array([0.1, 0.9, 0.4, -0.5, 0.6])
    found, variance = heterogeneity(values, np.full(5, 0.2)), values.var(ddof=1)
    assert (found.between_variance, found.share) == pytest.approx((variance - 0.04, 1 - 0.04 / variance))
    assert found.new_site == pytest.approx(t.interval(0.95, 3, 0.3, np.sqrt(variance - 0.04 + variance / 5)))
    assert found.p == pytest.approx(chi2.sf(4 * variance / 0.04, 4))
    assert heterogeneity(values, np.full(5, 2.0)).share == 0


def test_unequal_errors_give_an_unbiased_variance_and_cover_a_new_site():
    rng, errors = np.random.default_rng(0), np.linspace(0.05, 0.4, 10)
    found = [heterogeneity(rng.normal(1, np.hypot(0.5, errors)), errors) for _ in range(1000)]
    assert np.mean([each.between_variance for each in found]) == pytest.approx(0.25, abs=0.015)
    assert 0.92 < np.diff(norm.cdf([each.new_site for each in found], 1, 0.5)).mean() < 0.97


def test_sites_that_were_left_out_get_a_forest_plot_of_their_own_figures(summary):
    left_out = summary.replace(study=summary.study.with_settings(evaluation={"leave_site_out": True}))
    sections = {section.title: section for section in Contents.of(left_out).sections}
    assert "the other sites had trained" in sections["Performance"].text[0]
    between = sections["Differences between sites"]
    assert "over 3 sites, and I² is" in between.text[1]
    assert between.flags == ()
    drawn = numbers_of(between.charts[0]).set_index("row")
    for site, own in summary.site_figures.items():
        row = own.evaluation.find("harrell_c", 0)
        assert drawn.loc[site, ["x", "lower", "upper"]].tolist() == [row.value, row.lower, row.upper]


def test_a_right_mean_does_not_hide_sites_at_the_wrong_level(summary):
    figures = {}
    for (site, own), ratio in zip(summary.site_figures.items(), (0.5, 1, 2), strict=True):
        row = own.evaluation.find("observed_over_expected", 0, 48)
        row = row.replace(value=ratio, lower=ratio / 1.2, upper=ratio * 1.2)
        figures[site] = own.replace(evaluation=own.evaluation.replace(estimates=(row,)))
    (flag,) = run_verdict(summary.replace(site_figures=figures, tested_on="New patients.")).flags
    assert "ranges from 0.50 to 2.00" in flag


def test_only_a_competing_event_adds_a_cause_to_the_baselines(summary):
    assert list(baselines_of(summary)) == ["scope", "landmark", "time", "cumulative_hazard"]
    doubled = summary.baseline.replace(cumulative_hazard=2 * summary.baseline.cumulative_hazard)
    both = summary.replace(competing_baseline=doubled)
    ends = baselines_of(both).query("scope == 'global'").groupby("cause")["cumulative_hazard"].max()
    assert ends.to_dict() == pytest.approx({"event": 2, "competing": 4})
    drawn = numbers_of(baseline_section(both).charts[0]).groupby("series")["y"].max()
    assert set(drawn.index) == {"The event", "The competing event", *summary.sites}
    assert drawn["The competing event"] == pytest.approx(4)
