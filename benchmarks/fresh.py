"""Variants trained on a cohort for each seed, and all tested on one large cohort of fresh patients."""

from collections.abc import Callable, Sequence
from time import process_time
from typing import Protocol

import pandas as pd

from surlon.core.terminal import print_table
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.study.schema import Study
from surlon.survival.metrics.table import metrics_frame
from surlon_sim.comparison.forecasters import Forecaster, evaluate_forecaster
from surlon_sim.comparison.paired import Design
from surlon_sim.comparison.variants import Variant
from surlon_sim.subsets import train_on

FOLDS, FRESH_SEED = 4, 1000
_METRICS = {"auc": "AUC", "brier": "Brier", "calibration_error": "Cal. error"}


class Cohort(Protocol):
    def records(self, study: Study) -> Records: ...


def figures_of(study: Study, forecaster: Forecaster, fresh: Records) -> pd.DataFrame:
    return metrics_frame(evaluate_forecaster(study, forecaster, fresh), {}).dropna(subset="horizon")


def on_fresh_patients(
    base: Study, variants: Sequence[Variant], cohort_of: Callable[[int], Cohort], fresh: Cohort, seeds: int, folds: int
) -> pd.DataFrame:
    """Each seed, from the study's on, trains the models of its cohort's first `folds` folds."""
    base, frames = base.with_settings(evaluation={"folds": FOLDS}), []
    for seed in range(base.seed, base.seed + seeds):
        cohort = cohort_of(seed)
        for variant in variants:
            study = variant.applied_to(base.with_settings(seed=seed))
            records, test = cohort.records(study), fresh.records(study)
            sites = {"pooled": records} if variant.pooled else records.by_site()
            for fold in range(folds):
                began, training = process_time(), Selection(role="train", fold=fold)
                model = train_on(study, sites, training).model
                run = {"variant": variant.name, "seed": seed, "fold": fold, "seconds": process_time() - began}
                frames.append(figures_of(study, model, test).assign(**run))
    return pd.concat(frames)


def interval(runs: pd.Series, design: Design, sign: str = "+", digits: int = 3) -> str:
    return "{0:{3}.{4}f} ({1:{3}.{4}f} to {2:{3}.{4}f})".format(*design.mean_and_interval(runs), sign, digits)


def print_paired(title: str, found: pd.DataFrame) -> None:
    """Differences are from the first variant."""
    names, design, rows = found["variant"].unique(), Design(FOLDS, fresh=True), []
    runs = found.pivot_table("value", ["seed", "fold"], ["metric", "variant"])
    seconds = found.groupby("variant")["seconds"].mean()
    for name in names:
        means = [f"{runs[metric, name].mean():.3f}" for metric in _METRICS]
        less = [interval(runs[one, name] - runs[one, names[0]], design, digits=4) for one in ("auc", "brier")]
        rows.append([name, *means, *less, f"{seconds[name]:.0f}"])
    print_table(title, ["Model", *_METRICS.values(), "AUC less the first", "Brier less the first", "CPU s"], rows)
