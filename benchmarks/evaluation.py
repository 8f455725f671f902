"""Evaluation from sums: its speed, its agreement with scikit-survival, and the coverage of its intervals.

python -m benchmarks.evaluation speed|agreement|coverage
"""

from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter

import numpy as np
import torch
import typer
from numpy.typing import NDArray
from sksurv import metrics
from sksurv.util import Surv

from benchmarks.known_outcomes import outcome_cohort, outcome_model, outcome_study
from benchmarks.known_risk import (
    EVERYONE,
    crossing_model,
    evaluate_everyone,
    known_cohort,
    known_model,
    known_study,
    split,
    summed,
)
from surlon.core.terminal import print_table
from surlon.data.cohort.records import Records
from surlon.estimation.evaluation import evaluate_held_out
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import shared_grid
from surlon.survival.grid import snap
from surlon.survival.metrics.folds import combine
from surlon.survival.metrics.results import Evaluation, Figure, Metric
from surlon.survival.outcome import Outcome
from surlon_sim.in_process import federate

Cell = tuple[Metric, float, float | None]
"""A metric, a landmark and a horizon."""
_A_MOMENT = 1e-6
app = typer.Typer(add_completion=False)


def pooled_reference(
    model: FittedModel, records: Records, edges: NDArray[np.float64] | None, *, every_metric: bool = True
) -> Iterator[tuple[Cell, float]]:
    """scikit-survival's figures from the pooled predictions, with times rounded up to `edges` if they are given."""
    prediction = model.study.prediction
    horizons = np.array(prediction.horizons)
    for landmark, start in zip(prediction.landmarks, prediction.starts, strict=True):
        cohort = records.take(np.flatnonzero(records.at_risk(start)))
        time, event = cohort.outcome
        if edges is not None:
            interval, event = Outcome(time, event).on_grid(edges)
            time = edges[interval]
        time, forecast = snap(time - start), model.forecast(cohort, start)
        # It weighs a case by 1 / G(T). With censoring put just after the events of its time, that is 1 / G(T−).
        time, ends = time + _A_MOMENT * ~event, horizons + 2 * _A_MOMENT
        outcome, survival = Surv.from_arrays(event, time), forecast.survival(horizons)
        # scikit-survival weighs every event, even at the very end, where nobody is left to estimate censoring from.
        cut = Surv.from_arrays(event & (time <= horizons[-1]), time)
        risk = forecast.score if model.proportional else -survival
        aucs, mean_auc = metrics.cumulative_dynamic_auc(outcome, cut, risk, ends)
        briers = metrics.brier_score(outcome, outcome, survival, ends)[1]
        yield ("harrell_c", landmark, None), metrics.concordance_index_censored(event, time, forecast.score)[0]
        yield ("mean_auc", landmark, None), mean_auc
        for horizon, auc, brier in zip(prediction.horizons, aucs, briers, strict=True):
            yield ("auc", landmark, horizon), auc
            yield ("brier", landmark, horizon), brier
            if every_metric:
                uno = metrics.concordance_index_ipcw(outcome, outcome, forecast.score, tau=horizon + 1e-10)
                harrell = metrics.concordance_index_censored(event & (time <= horizon), time, forecast.score)
                yield ("uno_c", landmark, horizon), uno[0]
                yield ("harrell_c", landmark, horizon), harrell[0]


def values(evaluation: Evaluation) -> dict[Cell, float]:
    return {(r.metric, r.landmark, r.horizon): r.value for r in evaluation.estimates if r.value is not None}


def _timed(model: FittedModel, records: Records, sites: int) -> float:
    study, parts = model.study, split(records, np.arange(len(records)) % sites)
    begun = perf_counter()
    federate(study, parts, lambda f, _: evaluate_held_out(f.ask, study, model, EVERYONE, shared_grid(f.ask, study)))
    return perf_counter() - begun


@app.command()
def speed(patients: int = 100_000) -> None:
    """Every metric with intervals, through Flower's messages, against scikit-survival's AUC, Brier score and C."""
    torch.set_num_threads(1)
    three, one = known_model(known_study()), known_model(known_study(landmarks=[0]))
    daily = known_model(known_study(time_step=1 / 30))
    small, large = known_cohort(175, 0), known_cohort(patients, 0)
    _timed(three, small, 4)
    ours = _timed(one, large, 4)
    begun = perf_counter()
    dict(pooled_reference(one, large, None, every_metric=False))
    theirs = perf_counter() - begun
    rows = [
        ("175 patients, 4 sites, 3 landmarks", f"{_timed(three, small, 4):.2f}", ""),
        ("600 patients, 21 sites, 3 landmarks, daily grid", f"{_timed(daily, known_cohort(600, 0), 21):.2f}", ""),
        (f"{patients:,} patients, 4 sites, 1 landmark", f"{ours:.2f}", f"{theirs:.1f} ({theirs / ours:.0f}×)"),
    ]
    print_table("Seconds for three horizons, on one thread", ["Cohort", "surlon", "scikit-survival"], rows)


@app.command()
def agreement(repeats: int = 20) -> None:
    """The distance from scikit-survival at min_cell = 1, and what the default min_cell then changes."""
    for patients in (60, 175, 2000):
        gaps: dict[str, list[float]] = defaultdict(list)
        changes: dict[str, list[float]] = defaultdict(list)
        exact, default = (known_model(known_study(min_cell, horizons=[12, 24, 36])) for min_cell in (1, 10))
        for seed in range(repeats):
            records = known_cohort(patients, seed)
            fine, coarse = (values(evaluate_everyone(model, records)) for model in (exact, default))
            edges = shared_grid(summed(exact.study, [records]), exact.study)
            for cell, expected in pooled_reference(exact, records, edges):
                if cell in fine:
                    gaps[cell[0]].append(abs(fine[cell] - expected))
            for cell in (cell for cell in fine if cell in coarse):
                changes[cell[0]].append(coarse[cell] - fine[cell])
        print_table(
            f"{patients:,} patients, {repeats} cohorts",
            ["Metric", "Largest gap at min_cell = 1", "Mean change at 10", "Largest change"],
            [
                (name, f"{max(gaps[name]):.1e}" if name in gaps else "", f"{np.mean(d):+.4f}", f"{np.abs(d).max():.4f}")
                for name, d in changes.items()
            ],
        )


_DESIGNS = {
    "plain": (False, False, (60, 175, 600)),
    "competing": (True, False, (60, 175, 600)),
    "entry": (False, True, (175,)),
    "both": (True, True, (175, 600)),
    "plain, calibrated": (False, False, (175,)),
    "both, calibrated": (True, True, (175,)),
    "crossing": (False, False, (175,)),
}
"""Whether an event competes, whether patients enter late, and the sizes of the test set."""
_FOLDS = 4


def _figures(evaluation: Evaluation) -> dict[str, Figure]:
    rows: tuple[Figure, ...] = (*evaluation.estimates, *evaluation.decisions)
    return {row.metric: row for row in rows if row.horizon}


def _truth(model: FittedModel, competing: bool, entry: bool) -> dict[str, float]:
    """From 300,000 patients who are all followed from the start to month 120."""
    found = _figures(evaluate_everyone(model, outcome_cohort(300_000, 10**6, competing=competing, censoring=1e-9)))
    # Unweighted concordance depends on who is under observation, so its truth is that of the design itself.
    seen = _figures(evaluate_everyone(model, outcome_cohort(300_000, 10**6, competing=competing, entry=entry)))
    found |= {metric: seen[metric] for metric in ("harrell_c", "antolini_c")}
    return {metric: row.value for metric, row in found.items() if row.value is not None}


def _bias_and_coverage(evaluations: list[Evaluation], truth: dict[str, float]) -> dict[str, str]:
    cells, found = {}, list(map(_figures, evaluations))
    for metric, true in truth.items():
        rows = np.array([(each[metric].value, each[metric].lower, each[metric].upper) for each in found], float)
        value, lower, upper = rows[~np.isnan(rows).any(axis=1)].T
        cells[metric] = f"{value.mean() - true:+.3f} {np.mean((lower <= true) & (true <= upper)):.1%}"
    return cells


@app.command()
def coverage(repeats: int = 500, design: str = "") -> None:
    """Each metric's bias, and how often its 95% interval holds the truth, at month 24 and the default min_cell."""
    torch.set_num_threads(1)
    for name in [design] if design else _DESIGNS:
        competing, entry, sizes = _DESIGNS[name]
        study = outcome_study(competing=competing, entry=entry, evaluation={"thresholds": [0.3]})
        # Otherwise too steep and too high, so that no calibration figure has its ideal value.
        model = outcome_model(study) if "calibrated" in name else outcome_model(study, effect=1.2, hazard=1 / 50)
        if name == "crossing":
            model = crossing_model(known_study(landmarks=[0], horizons=[12, 24]))
        truth = _truth(model, competing, entry) | ({"calibration_error": 0} if "calibrated" in name else {})
        columns = {}
        for patients in sizes:
            cohorts = (outcome_cohort(patients, seed, competing=competing, entry=entry) for seed in range(repeats))
            found = [evaluate_everyone(model, cohort) for cohort in cohorts]
            columns[f"{patients}"] = _bias_and_coverage(found, truth)
            if name == "plain" and patients == sizes[1]:
                folds = [combine(found[first : first + _FOLDS]) for first in range(0, repeats, _FOLDS)]
                columns[f"{_FOLDS} × {patients}"] = _bias_and_coverage(folds, truth)
        rows = [(metric, f"{true:.3f}", *(own[metric] for own in columns.values())) for metric, true in truth.items()]
        print_table(f"{name}: bias and coverage over {repeats} test sets", ["Metric", "Truth", *columns], rows)


if __name__ == "__main__":
    app()
