"""How good a model is, in plain words. A claim is made only if it holds over the whole of a 95% interval."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import log
from typing import Literal

import numpy as np
from scipy.special import ndtri

from surlon.core.wording import in_words
from surlon.reports.metric_tables import with_cause
from surlon.study.schema import Study
from surlon.survival.metrics.results import Estimate, Evaluation, Metric

Tone = Literal["good", "weak", "poor", "unknown"]
FEWEST_TO_JUDGE = 30
"""Events. With fewer, the intervals are themselves too rough to lean on."""
_FEW_EVENTS = 100
CHANCE, MODERATE, GOOD = 0.5, 0.7, 0.8
_TELLS = "This model tells higher-risk from lower-risk patients"


@dataclass(frozen=True)
class Average:
    """A metric's mean over landmarks and horizons. Its bounds are means too, which can only make them wide."""

    value: float
    lower: float
    upper: float
    rows: tuple[Estimate, ...]


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    findings: tuple[str, ...]
    cautions: tuple[str, ...]
    flags: tuple[str, ...] = ()
    """What may make the results wrong, and not just uncertain."""


def verdict(study: Study, evaluation: Evaluation | None, flags: tuple[str, ...] = ()) -> Verdict:
    """The statement that opens a report."""
    cautions = net_risk(study)
    if evaluation is None:
        finding = "Every patient was used for training, so this run says nothing of how well the model predicts."
        return Verdict("unknown", "This model has not been tested.", (finding,), cautions, flags)
    concordance = _average([row for row in _rows(evaluation, "harrell_c") if row.horizon is None])
    ranking = concordance or _average(_rows(evaluation, "auc"))
    events = max((row.events for row in (ranking.rows if ranking else evaluation.estimates)), default=0)
    too_few = f"There are too few events to judge this model: the test patients had {events or 'none'}."
    if ranking is None:
        reasons = dict.fromkeys(row.note for row in evaluation.estimates if row.metric == "auc" and row.value is None)
        findings = tuple(f"The AUC has {with_cause(reason)}." for reason in reasons if reason)
        headline = too_few if events < FEWEST_TO_JUDGE else "The test patients cannot show how good this model is."
        return Verdict("unknown", headline, findings, cautions, flags)

    ratio = _average(_rows(evaluation, "observed_over_expected"))
    findings = (_ranking(ranking), *_accuracy(_average(_rows(evaluation, "scaled_brier"))), *_level(ratio))
    if events < FEWEST_TO_JUDGE:
        advice = (
            f"Judging a model takes {FEWEST_TO_JUDGE} events among the test patients, and a precise figure takes about "
            f"{_FEW_EVENTS}."
        )
        return Verdict("unknown", too_few, findings, (advice, *cautions), flags)
    if events < _FEW_EVENTS:
        cautions = (f"The test patients had only {events} events, so every figure is uncertain.", *cautions)
    tone, headline = _grade(ranking)
    if ranking.lower > CHANCE:
        doubt = _doubt(ratio, _average(_rows(evaluation, "calibration_slope")))
        hidden = (*_weak_landmarks(ranking), *(() if doubt else _wrong_level(ratio)))
        headline += f", {'and' if ranking.upper < MODERATE else 'but'} {doubt}" * bool(doubt)
        tone, cautions = "weak" if doubt or hidden or flags else tone, (*hidden, *cautions)
    return Verdict(tone, f"{headline}.", findings, cautions, flags)


def _grade(ranking: Average) -> tuple[Tone, str]:
    if ranking.lower >= GOOD:
        return "good", f"{_TELLS} well"
    if ranking.lower >= MODERATE:
        return "good", f"{_TELLS} {'at least ' * bool(ranking.upper >= GOOD)}moderately well"
    if ranking.lower > CHANCE:
        return "weak", f"{_TELLS} {'only weakly' if ranking.upper < MODERATE else 'better than chance'}"
    if ranking.upper < CHANCE:
        return "poor", "This model is worse than chance: it ranks patients backwards"
    if ranking.upper >= MODERATE:
        return "unknown", "There are too few events to judge this model: it may be useful, or useless"
    return "poor", "This model has not been shown to be better than chance"


def _rows(evaluation: Evaluation, metric: Metric) -> list[Estimate]:
    return [row for row in evaluation.estimates if row.metric == metric and row.value is not None]


def _figures(rows: tuple[Estimate, ...]) -> np.ndarray:
    """(rows, 3) Rounding keeps the 0.5 of a constant score from falling on either side of chance."""
    return np.array([(row.value, row.lower, row.upper) for row in rows], float).round(9)


def _average(found: list[Estimate]) -> Average | None:
    """Weighted by events, so that a horizon with two or three does not decide the verdict."""
    if not (rows := tuple(row for row in found if row.lower is not None and row.events > 0)):
        return None
    figures, weights = _figures(rows), [row.events for row in rows]
    # A ratio's upper bound from two events can be in the thousands, and would swamp a plain mean.
    if rows[0].metric == "observed_over_expected" and figures.min() > 0:
        value, lower, upper = np.exp(np.average(np.log(figures), axis=0, weights=weights))
    else:
        value, lower, upper = np.average(figures, axis=0, weights=weights).round(9)
    return Average(value, lower, upper, rows)


def _mean_of(average: Average, shown: str) -> str:
    if len(rows := average.rows) == 1:
        return ""
    landmarks, horizons = {row.landmark for row in rows}, {row.horizon for row in rows}
    over = in_words(name for name, own in (("landmarks", landmarks), ("horizons", horizons)) if len(own) > 1)
    low, high = (f"{100 * end(_figures(rows)[:, 0]):.0f}{shown}" for end in (min, max))
    return f" The figure is a mean over the {over}{f', which range from {low} to {high}' * (low != high)}."


def _ranking(ranking: Average) -> str:
    when, name = ("first", "Harrell's C") if ranking.rows[0].horizon is None else ("by the horizon", "the AUC")
    return (
        f"Given two test patients, it gave the higher risk to the one who had the event {when} {ranking.value:.0%} of "
        f"the time (95% interval {ranking.lower:.0%} to {ranking.upper:.0%}), where guessing gets 50%. "
        f"This is {name}.{_mean_of(ranking, '%')}"
    )


def _accuracy(skill: Average | None) -> Iterator[str]:
    if skill is None:
        return
    average = "giving every patient the average risk"
    if skill.lower <= 0 <= skill.upper:
        yield f"Its predicted risks have not been shown to be more accurate than {average}."
    else:
        low, high = sorted((abs(skill.lower), abs(skill.upper)))
        yield (
            f"Its predicted risks had {abs(skill.value):.0%} {'less' if skill.value > 0 else 'more'} error than "
            f"{average} (95% interval {low:.0%} to {high:.0%}), by the Brier score."
        )


def _level(ratio: Average | None) -> Iterator[str]:
    if ratio:
        yield (
            f"For every 100 events that it predicted, {100 * ratio.value:.0f} happened "
            f"(95% interval {100 * ratio.lower:.0f} to {100 * ratio.upper:.0f}).{_mean_of(ratio, '')}"
        )


def _doubt(ratio: Average | None, slope: Average | None) -> str:
    if ratio and not ratio.lower <= 1 <= ratio.upper:
        return f"its predicted risks are too {'low' if ratio.value > 1 else 'high'}"
    if slope and not slope.lower <= 1 <= slope.upper:
        return f"its predicted risks are too {'close together' if slope.value > 1 else 'extreme'}"
    return ""


def _weak_landmarks(ranking: Average) -> Iterator[str]:
    """Those that a good mean would hide."""
    shown = {
        row.landmark for row, lower in zip(ranking.rows, _figures(ranking.rows)[:, 1], strict=True) if lower > CHANCE
    }
    if weak := [f"{landmark:g}" for landmark in sorted({row.landmark for row in ranking.rows} - shown)]:
        yield f"At landmark{'s' * (len(weak) > 1)} {in_words(weak)}, it has not been shown to be better than chance."


def _wrong_level(ratio: Average | None) -> Iterator[str]:
    """Risks that are too high at one time and too low at another have a good mean. Bonferroni's rule finds them."""
    if ratio is None:
        return
    widening = ndtri(0.025 / len(ratio.rows)) / ndtri(0.025)
    for row, (value, lower, upper) in zip(ratio.rows, _figures(ratio.rows), strict=True):
        if row.events >= FEWEST_TO_JUDGE and lower > 0 and abs(log(value)) > widening * log(upper / lower) / 2:
            yield (
                f"At landmark {row.landmark:g} and horizon {row.horizon:g}, its predicted risks are too "
                f"{'low' if value > 1 else 'high'}."
            )
            return


def net_risk(study: Study) -> tuple[str, ...]:
    if study.data.censor_deaths:
        return (
            "Death counts as censoring ([data] censor_deaths), so these figures are net risk: the risk if nobody could "
            "die, which is higher than the share of patients who will really have the event.",
        )
    if len(censored := study.data.censored_values or ()) < 2:
        return ()
    return (
        f"Several outcomes count as censored ({', '.join(map(str, censored))}). If one of them, such as death, rules "
        "the event out, these figures are net risk: the risk if that outcome could not happen, which is higher than "
        "the share of patients who will really have the event. List such an outcome in [data] competing_values.",
    )
