import numpy as np
import pytest
from lifelines import NelsonAalenFitter

from benchmarks.known_risk import (
    EVERYONE,
    evaluate_everyone,
    known_cohort,
    known_model,
    known_study,
    records_of,
)
from surlon.estimation.site_figures import FiguresRequest, SiteFigures, combine_figures, shown, site_figures
from surlon.features.workspace import Workspace
from surlon.questions.follow_up import shared_grid
from surlon.survival.metrics.results import Evaluation
from surlon_sim import simulate
from training import clinic


def figures_of(records, min_cell=10, effect=1):
    study = known_study(min_cell, landmarks=[0])
    site = Workspace(study, records)
    edges = shared_grid(site.ask, study)
    model = known_model(study, effect)
    return site_figures(site, FiguresRequest(model=model, test=EVERYONE, training=EVERYONE, edges=edges))


@pytest.fixture(scope="module")
def full():
    return figures_of(known_cohort(200, 0))


def test_a_site_sends_only_a_few_of_its_metrics(full):
    own = evaluate_everyone(known_model(known_study(landmarks=[0])), known_cohort(200, 0))
    assert full.evaluation.find("auc", 0, 24) == own.find("auc", 0, 24)
    assert full.evaluation.calibration == full.evaluation.curves == ()
    assert SiteFigures.unpack(*full.pack()) == full


def test_every_figure_rests_on_enough_events():
    records = known_cohort(40, 1)
    figures = figures_of(records, effect=0)
    assert figures.evaluation.find("brier", 0, 12) is None
    assert min(row.events for row in figures.evaluation.estimates) >= 10
    (curve,) = figures.baseline
    assert np.histogram(records.time[records.event], [0, *curve.time])[0].min() >= 10
    expected = NelsonAalenFitter(nelson_aalen_smoothing=False).fit(*records.outcome).predict(list(curve.time))
    assert curve.cumulative_hazard == pytest.approx(np.atleast_1d(expected), rel=0.05)


@pytest.mark.parametrize(("patients", "events"), [(1, 1), (50, 0), (50, 5)])
def test_a_handful_of_events_is_withheld_whatever_min_cell(patients, events):
    records = records_of(np.arange(patients) / 9, np.arange(patients) + 1, np.arange(patients) < events)
    assert figures_of(records, min_cell=1) is None


@pytest.mark.parametrize(("withholding", "published"), [(0, True), (1, False), (2, False), (3, True)])
def test_figures_are_shown_only_if_none_or_three_withhold(full, withholding, published):
    replies = {"a": full, "b": full} | {f"small {number}": None for number in range(withholding)}
    assert shown(replies) == ({"a": full, "b": full} if published else {})


def test_the_rule_holds_for_each_row(full):
    late = Evaluation(estimates=[row for row in full.evaluation.estimates if row.horizon != 12])
    published = shown({"a": full, "b": full.replace(evaluation=late, baseline=())})
    assert published["a"] == published["b"] == SiteFigures(evaluation=late, baseline=())


def test_folds_give_the_metrics_and_the_final_model_the_baseline(full):
    combined = combine_figures([{"a": full.replace(baseline=())}, {}], {"a": full, "b": full})
    assert combined["a"].evaluation.find("auc", 0, 24).note == "based on 1 of 2 folds"
    assert full.evaluation.find("observed_over_expected", 0, 24)
    assert combined["a"].evaluation.find("observed_over_expected", 0, 24) is None
    assert combined["b"] == SiteFigures(evaluation=Evaluation(), baseline=full.baseline)


def test_with_competing_events_and_entry_a_sites_baseline_is_the_events():
    study = clinic.study(late=True, evaluation={"thresholds": [0.2]})
    summary = simulate(study, data=clinic.cohort(5000, late=True)).summary
    assert len(summary.site_figures) == 3
    for figures in summary.site_figures.values():
        (curve,), pooled = figures.baseline, summary.baseline
        expected = np.interp(curve.time, pooled.edges, pooled.cumulative_hazard[0])
        assert curve.cumulative_hazard[-5:] == pytest.approx(expected[-5:], rel=0.25)
        assert figures.evaluation.find("auc", 0, 10).value > 0.7
        assert not figures.evaluation.decisions
