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
from surlon.survival.metrics.results import Evaluation, Metric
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


@app.command()
def coverage(repeats: int = 300) -> None:
    """How often the 95% interval holds the figure of 400,000 uncensored patients, at the default min_cell."""
    study = known_study(landmarks=[0])
    # Too steep and too high, so that no calibration figure has its ideal value.
    cox, crossing = known_model(study, effect=1.2, hazard=1 / 50), crossing_model(study)
    cases = {
        "60": (cox, 60, 1),
        "175": (cox, 175, 1),
        "1,000": (cox, 1000, 1),
        "4 × 175": (cox, 175, 4),
        "175, crossing": (crossing, 175, 1),
    }
    hits: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for case, (model, patients, folds) in cases.items():
        truth = values(evaluate_everyone(model, known_cohort(400_000, 10**6, censoring=1e-9)))
        # Unweighted concordance depends on the pattern of censoring, so its truth is that of censored patients.
        censored = values(evaluate_everyone(model, known_cohort(400_000, 10**6)))
        truth |= {cell: value for cell, value in censored.items() if cell[0] in ("harrell_c", "antolini_c")}
        for seed in range(repeats):
            parts = [evaluate_everyone(model, known_cohort(patients, seed * folds + fold)) for fold in range(folds)]
            for row in combine(parts).estimates:
                if row.lower is not None and row.upper is not None:
                    hits[row.metric][case].append(
                        row.lower <= truth[row.metric, row.landmark, row.horizon] <= row.upper
                    )
    rows = [(metric, *(f"{np.mean(by_case[case]):.3f}" for case in cases)) for metric, by_case in hits.items()]
    print_table(f"Coverage over {repeats} cohorts and three horizons, by test patients", ["Metric", *cases], rows)


if __name__ == "__main__":
    app()
