import pytest

from benchmarks.known_risk import HAZARD, evaluate_everyone, known_cohort, known_model, known_study
from surlon.reports.verdict import verdict
from surlon.survival.metrics.results import Estimate, Evaluation

STUDY = known_study(landmarks=[0, 6], horizons=[12, 24])


@pytest.mark.parametrize(
    ("patients", "true_effect", "effect", "hazard", "tone", "words"),
    [
        (800, 2, 2, HAZARD, "good", "patients well."),
        (800, 0.4, 0.4, HAZARD, "weak", "only weakly."),
        (800, 1, 1, HAZARD * 3, "weak", "too high"),
        (2000, 2, 1, HAZARD * 1.3, "weak", "too close together"),
        (200, 0, 1, HAZARD, "poor", "no better than chance."),
        (200, 1, 0, HAZARD, "poor", "no better than chance."),
        (32, 0.1, 1, HAZARD, "poor", "too few to tell"),
        (32, 0.5, 1, HAZARD, "weak", "moderately well."),
        (200, 1, -1, HAZARD, "poor", "backwards"),
        (5, 1, 1, HAZARD, "unknown", "cannot show"),
    ],
)
def test_the_headline_follows_the_evidence(patients, true_effect, effect, hazard, tone, words):
    evaluation = evaluate_everyone(known_model(STUDY, effect, hazard), known_cohort(patients, 0, true_effect))
    found = verdict(STUDY, evaluation)
    assert (found.tone, words in found.headline) == (tone, True), found


def test_an_untested_model_claims_nothing():
    assert "not been tested" in verdict(STUDY, None).headline


def test_auc_stands_in_where_there_is_no_concordance(summary):
    aucs = Evaluation(estimates=[row for row in summary.evaluation.estimates if row.metric == "auc"])
    assert "by the horizon" in verdict(STUDY, aucs).findings[0]


def test_few_events_are_said():
    cautions = verdict(STUDY, evaluate_everyone(known_model(STUDY), known_cohort(40, 0))).cautions
    assert "only" in cautions[0]


@pytest.mark.parametrize(("censored", "said"), [(["alive"], False), (["alive", "dead"], True)])
def test_several_kinds_of_censoring_mean_net_risk(summary, censored, said):
    study = STUDY.with_settings(data={"event_values": ["dementia"], "censored_values": censored})
    assert any("net risk" in line for line in verdict(study, summary.evaluation).cautions) == said


def test_a_ratio_from_two_events_does_not_swamp_the_interval(summary):
    common = {"landmark": 0, "patients": 300, "value": 1.0}
    rows = [
        Estimate(**common, horizon=12, metric="observed_over_expected", events=2, lower=1e-4, upper=1e4),
        Estimate(**common, horizon=24, metric="observed_over_expected", events=98, lower=0.8, upper=1.25),
        Estimate(**common, horizon=24, metric="auc", events=98, lower=0.9, upper=1),
    ]
    assert "100 happened (95% interval 67 to 150)" in verdict(summary.study, Evaluation(estimates=rows)).findings[-1]
