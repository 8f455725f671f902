"""How good a model is, in plain words."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from surlon.reports.metric_tables import with_cause
from surlon.study.schema import Study
from surlon.survival.metrics.results import Estimate, Evaluation, Metric

_FEW_EVENTS = 100
_CLEAR_OF_CHANCE, _USEFUL = 0.6, 0.7
_GRADES = ((0.8, "well"), (_USEFUL, "moderately well"), (0.5, "only weakly"))


@dataclass(frozen=True)
class Average:
    """A metric's mean over landmarks and horizons. Its bounds are means too, which can only make them wide."""

    value: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Verdict:
    tone: Literal["good", "weak", "poor", "unknown"]
    headline: str
    findings: tuple[str, ...]
    cautions: tuple[str, ...]


def verdict(study: Study, evaluation: Evaluation | None) -> Verdict:
    """The statement that opens a report. It claims only what the intervals support."""
    cautions = net_risk(study)
    if evaluation is None:
        finding = "Every patient was used for training, so this run says nothing of how well the model predicts."
        return Verdict("unknown", "This model has not been tested.", (finding,), cautions)
    concordance = _average([row for row in _rows(evaluation, "harrell_c") if row.horizon is None])
    if (ranking := concordance or _average(_rows(evaluation, "auc"))) is None:
        reasons = dict.fromkeys(row.note for row in evaluation.estimates if row.metric == "auc" and row.value is None)
        findings = tuple(f"The AUC has {with_cause(reason)}." for reason in reasons)
        return Verdict("unknown", "The test patients cannot show how good this model is.", findings, cautions)

    pair = "the one who had the event first" if concordance else "the one who had the event by the horizon"
    finding = (
        f"Given two test patients, it gave the higher risk to {pair} {ranking.value:.0%} of the time "
        f"(95% interval {ranking.lower:.0%} to {ranking.upper:.0%}). Guessing gets 50%."
    )
    findings = (finding, *_accuracy(evaluation), *_level(evaluation))
    if (events := max(row.events for row in evaluation.estimates)) < _FEW_EVENTS:
        cautions = (f"The test patients had only {events} events, so every figure is uncertain.", *cautions)
    if ranking.upper < 0.5:
        return Verdict("poor", "This model is no better than chance: it ranks patients backwards.", findings, cautions)
    if ranking.lower <= 0.5 and ranking.upper >= _USEFUL:
        headline = "This model may be no better than chance: the test patients are too few to tell."
        return Verdict("poor", headline, findings, cautions)
    if ranking.lower <= 0.5:
        return Verdict("poor", "On the test patients, this model is no better than chance.", findings, cautions)
    as_shown = round(ranking.value, 2)
    grade = next(words for least, words in _GRADES if as_shown >= least)
    headline = f"This model tells higher-risk from lower-risk patients {grade}"
    if doubt := _doubt(evaluation):
        return Verdict("weak", f"{headline}, but {doubt}.", findings, cautions)
    good = as_shown >= _USEFUL and ranking.lower >= _CLEAR_OF_CHANCE
    return Verdict("good" if good else "weak", f"{headline}.", findings, cautions)


def _rows(evaluation: Evaluation, metric: Metric) -> list[Estimate]:
    return [row for row in evaluation.estimates if row.metric == metric and row.value is not None]


def _average(rows: list[Estimate]) -> Average | None:
    """Weighted by events, so that a horizon with two or three does not decide the verdict."""
    rows = [row for row in rows if row.lower is not None and row.events > 0]
    if not rows:
        return None
    bounds = np.array([(row.value, row.lower, row.upper) for row in rows], float)
    weights = [row.events for row in rows]
    if rows[0].metric == "observed_over_expected" and bounds.min() > 0:
        # A ratio's upper bound from two events can be in the thousands, and would swamp a plain mean.
        return Average(*np.exp(np.average(np.log(bounds), axis=0, weights=weights)))
    # Rounding keeps the 0.5 of a constant score from falling on either side of chance.
    return Average(*np.average(bounds, axis=0, weights=weights).round(9))


def _skill(evaluation: Evaluation) -> float | None:
    """1 − Brier / reference Brier, over the horizons that have both."""
    reference = {(row.landmark, row.horizon): row.value for row in _rows(evaluation, "reference_brier")}
    both = [(row.value, reference.get((row.landmark, row.horizon))) for row in _rows(evaluation, "brier")]
    if not (both := [pair for pair in both if pair[1]]):
        return None
    model, null = np.array(both, float).sum(0)
    return 1 - model / null


def _accuracy(evaluation: Evaluation) -> tuple[str, ...]:
    if (skill := _skill(evaluation)) is None:
        return ()
    if skill < 0.005:
        return ("Its predicted risks were no more accurate than giving every patient the average risk.",)
    return (f"Its predicted risks had {skill:.0%} less error than giving every patient the average risk.",)


def _level(evaluation: Evaluation) -> tuple[str, ...]:
    if (ratio := _average(_rows(evaluation, "observed_over_expected"))) is None:
        return ()
    return (
        f"For every 100 events that it predicted, {100 * ratio.value:.0f} happened "
        f"(95% interval {100 * ratio.lower:.0f} to {100 * ratio.upper:.0f}).",
    )


def _doubt(evaluation: Evaluation) -> str | None:
    if (ratio := _average(_rows(evaluation, "observed_over_expected"))) and not ratio.lower <= 1 <= ratio.upper:
        return f"its predicted risks are too {'low' if ratio.value > 1 else 'high'}"
    if (slope := _average(_rows(evaluation, "calibration_slope"))) and not slope.lower <= 1 <= slope.upper:
        return f"its predicted risks are too {'close together' if slope.value > 1 else 'extreme'}"
    return None


def net_risk(study: Study) -> tuple[str, ...]:
    if len(censored := study.data.censored_values or ()) < 2:
        return ()
    return (
        f"Several outcomes count as censored ({', '.join(map(str, censored))}). If one of them, such as death, rules "
        "the event out, these figures are net risk: the risk if that outcome could not happen. Net risk is higher "
        "than the share of patients who will really have the event.",
    )
