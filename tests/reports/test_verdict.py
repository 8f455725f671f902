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
        (200, 0, 1, HAZARD, "poor", "not been shown to be better than chance."),
        (200, 1, 0, HAZARD, "poor", "not been shown to be better than chance."),
        (32, 0.1, 1, HAZARD, "unknown", "too few events to judge"),
        (32, 3, 3, HAZARD, "unknown", "too few events to judge"),
        (200, 1, -1, HAZARD, "poor", "backwards"),
        (5, 1, 1, HAZARD, "unknown", "too few events to judge"),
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
    cautions = verdict(STUDY, evaluate_everyone(known_model(STUDY), known_cohort(100, 0))).cautions
    assert "only" in cautions[0]


@pytest.mark.parametrize(("censored", "said"), [(["alive"], False), (["alive", "dead"], True)])
def test_several_kinds_of_censoring_mean_net_risk(summary, censored, said):
    study = STUDY.with_settings(data={"event_values": ["dementia"], "censored_values": censored})
    assert (
        any("net risk" in line and "competing_values" in line for line in verdict(study, summary.evaluation).cautions)
        == said
    )


def test_a_ratio_from_two_events_does_not_swamp_the_interval(summary):
    common = {"landmark": 0, "patients": 300, "value": 1.0}
    rows = [
        Estimate(**common, horizon=12, metric="observed_over_expected", events=2, lower=1e-4, upper=1e4),
        Estimate(**common, horizon=24, metric="observed_over_expected", events=98, lower=0.8, upper=1.25),
        Estimate(**common, horizon=24, metric="auc", events=98, lower=0.9, upper=1),
    ]
    assert "100 happened (95% interval 67 to 150)" in verdict(summary.study, Evaluation(estimates=rows)).findings[-1]


def judged(*rows, flags=()):
    """Each row is a metric, a landmark, a horizon, and the lower bound, the value and the upper bound."""
    names = "metric", "landmark", "horizon", "lower", "value", "upper"
    estimates = [Estimate(**dict(zip(names, row, strict=True)), patients=500, events=200) for row in rows]
    return verdict(STUDY, Evaluation(estimates=estimates), flags)


@pytest.mark.parametrize(
    ("interval", "words"),
    [
        ((0.80, 0.84, 0.88), "patients well."),
        ((0.799, 0.84, 0.88), "patients at least moderately well."),
        ((0.70, 0.75, 0.79), "patients moderately well."),
        ((0.62, 0.80, 0.91), "patients better than chance."),
        ((0.62, 0.66, 0.71), "patients better than chance."),
        ((0.52, 0.60, 0.69), "patients only weakly."),
        ((0.50, 0.60, 0.69), "has not been shown to be better than chance."),
        ((0.48, 0.61, 0.73), "it may be useful, or useless."),
        ((0.30, 0.40, 0.49), "backwards."),
    ],
)
def test_a_grade_holds_over_the_whole_interval(interval, words):
    assert judged(("harrell_c", 0, None, *interval)).headline.endswith(words)


def test_a_mean_hides_no_useless_landmark():
    found = judged(("harrell_c", 0, None, 0.45, 0.5, 0.55), ("harrell_c", 6, None, 0.96, 0.97, 0.98))
    assert "range from 50% to 97%" in found.findings[0]
    assert (found.tone, found.cautions) == ("weak", ("At landmark 0, it has not been shown to be better than chance.",))


@pytest.mark.parametrize(("ratio", "tone"), [(1.5, "weak"), (1.22, "good")])
def test_opposite_errors_of_level_do_not_cancel(ratio, tone):
    levels = [("observed_over_expected", 0, h, v / 1.2, v, v * 1.2) for h, v in ((12, ratio), (24, 1 / ratio))]
    found = judged(("harrell_c", 0, None, 0.8, 0.85, 0.9), *levels)
    assert found.tone == tone
    assert any("horizon 12, its predicted risks are too low" in line for line in found.cautions) == (tone == "weak")


def test_a_flagged_result_is_never_green():
    assert judged(("harrell_c", 0, None, 0.8, 0.85, 0.9), flags=("Confounded.",)).tone == "weak"


@pytest.mark.parametrize(
    ("interval", "words"),
    [
        ((0.02, 0.1, 0.18), "10% less error than giving every patient the average risk (95% interval 2% to 18%)"),
        ((-0.02, 0.1, 0.22), "not been shown to be more accurate"),
        ((-0.3, -0.2, -0.1), "20% more error than giving every patient the average risk (95% interval 10% to 30%)"),
    ],
)
def test_a_gain_in_accuracy_needs_its_interval(interval, words):
    assert words in judged(("harrell_c", 0, None, 0.8, 0.85, 0.9), ("scaled_brier", 0, 12, *interval)).findings[1]
