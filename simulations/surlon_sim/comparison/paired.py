"""Means over runs, and paired differences between variants, with 95% intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan, sqrt

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from surlon.survival.metrics.results import Metric

SUMMARISED: tuple[Metric, ...] = ("auc", "harrell_c", "antolini_c", "brier", "integrated_brier", "calibration_error")
_RUN = ["seed", "held_out"]
_PLACE = [*_RUN, "landmark", "horizon"]
_FIGURES = ["mean", "lower", "upper", "runs", "difference", "difference_lower", "difference_upper"]


@dataclass(frozen=True)
class Design:
    test_sets: int
    """For each seed: folds, or sites left out in turn."""
    fresh: bool
    """Whether each seed has patients of its own."""
    by_site: bool = False
    """Whether the test sets are sites, which stay the same from seed to seed."""

    def mean_and_interval(self, runs: pd.Series) -> tuple[float, float, float]:
        """From one figure for each run, indexed by seed and test set.

        Seeds with their own patients are independent, and give Student's interval over their means. Runs that share
        patients are not. Their variance s² / n becomes s² (1 / n + test size / training size): Nadeau and Bengio,
        Machine Learning 2003. Runs on one and the same test set say nothing about other patients, so they count
        as one, and a single test set gives no interval.
        """
        seeds = runs.groupby(level="seed").mean()
        distinct = runs.groupby(level="held_out").mean() if self.by_site else runs
        if self.fresh and len(seeds) > 1:
            values, factor = seeds.to_numpy(), 1 / len(seeds)
        elif self.test_sets > 1 and len(distinct) > 1:
            values, factor = distinct.to_numpy(), 1 / len(distinct) + 1 / (self.test_sets - 1)
        else:
            return float(runs.mean()), nan, nan
        mean, reach = float(values.mean()), stdtrit(len(values) - 1, 0.975) * sqrt(values.var(ddof=1) * factor)
        return mean, mean - reach, mean + reach


def summarise(results: pd.DataFrame, names: Sequence[str], reference: str, design: Design) -> pd.DataFrame:
    """One row for each variant and metric. A run's figure is its mean over the landmarks and horizons.

    A variant's mean leaves out a run in which it lacks a figure that another variant has, as horizons differ in
    difficulty. A difference is the variant less `reference`, over the runs, landmarks and horizons at which both
    have a figure.
    """
    figures = results[results["horizon"].notna()].dropna(subset="value")
    rows = []
    for metric in SUMMARISED:
        table = figures[figures["metric"] == metric].pivot(index=_PLACE, columns="variant", values="value")
        table = table.reindex(columns=names)
        for name in names:
            complete = table[name].notna().groupby(level=_RUN).transform("all")
            own, paired = _by_run(table[name].where(complete)), _by_run(table[name] - table[reference])
            difference = (nan,) * 3 if name == reference else design.mean_and_interval(paired)
            mean, lower, upper = design.mean_and_interval(own)
            # Every summarised metric is a share.
            rows.append([name, metric, mean, *np.clip([lower, upper], 0, max(mean, 1)), len(own), *difference])
    summary = pd.DataFrame(rows, columns=["variant", "metric", *_FIGURES])
    order = np.argsort([names.index(name) for name in summary["variant"]], kind="stable")
    return summary.iloc[order].reset_index(drop=True)


def _by_run(values: pd.Series) -> pd.Series:
    return values.dropna().groupby(level=_RUN).mean()
