"""Table 1 of the SurLonFormer paper (arXiv 2508.09328), run again on a simulated federation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from surlon.core.terminal import print_table
from surlon.reports.csv_files import write_csv
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.comparison.results import Comparison
from surlon_sim.comparison.running import compare
from surlon_sim.comparison.sources import SyntheticSource
from surlon_sim.comparison.truth import TRUTH, truth_variant
from surlon_sim.comparison.variants import model_variant

MODELS = ("surlonformer", "paper", "cnn-lstm", "lofpca-cox", "fpca-cox")
PATIENTS, FOLDS = 700, 4
_METRICS = {"auc": "AUC", "gap": "Gap to true AUC", "antolini_c": "C-index", "brier": "Brier score"}
_SCENARIOS = list(product((12, 18), (12, 24, 48)))
_PUBLISHED_TRUE_AUC = (0.809, 0.833, 0.815, 0.803, 0.802, 0.796)
_PUBLISHED = {
    "fpca-cox": {
        "auc": (0.554, 0.547, 0.543, 0.564, 0.542, 0.529),
        "antolini_c": (0.549, 0.542, 0.537, 0.561, 0.542, 0.531),
        "brier": (0.111, 0.169, 0.231, 0.105, 0.151, 0.227),
    },
    "lofpca-cox": {
        "auc": (0.590, 0.590, 0.583, 0.595, 0.591, 0.577),
        "antolini_c": (0.588, 0.584, 0.572, 0.591, 0.585, 0.568),
        "brier": (0.078, 0.145, 0.220, 0.079, 0.130, 0.218),
    },
    "cnn-lstm": {
        "auc": (0.609, 0.600, 0.591, 0.613, 0.611, 0.594),
        "antolini_c": (0.604, 0.592, 0.579, 0.607, 0.602, 0.582),
        "brier": (0.117, 0.180, 0.243, 0.115, 0.169, 0.259),
    },
    "surlonformer": {
        "auc": (0.772, 0.774, 0.774, 0.727, 0.746, 0.729),
        "antolini_c": (0.755, 0.750, 0.733, 0.714, 0.722, 0.700),
        "brier": (0.107, 0.159, 0.199, 0.108, 0.148, 0.225),
    },
}


def published(model: str) -> pd.DataFrame:
    """The paper's figures by landmark and horizon. Its SurLonFormer stands beside both of ours."""
    figures: dict[str, Any] = _PUBLISHED.get("surlonformer" if model == "paper" else model, {})
    if model == TRUTH:
        figures = {"auc": _PUBLISHED_TRUE_AUC}
    table = pd.DataFrame(figures, pd.MultiIndex.from_tuples(_SCENARIOS), list(_METRICS), dtype=float)
    return table.assign(gap=np.array(_PUBLISHED_TRUE_AUC) - table["auc"])


@dataclass(frozen=True)
class Reproduction:
    comparison: Comparison

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows of table_1.csv: each figure's mean over runs and folds, beside the published one."""
        figures = self.comparison.metrics.pivot_table(
            "value", ["variant", "seed", "held_out", "landmark", "horizon"], "metric"
        )
        parts = []
        for name in self.comparison.names:
            if name in figures.index:
                own = figures.loc[name].assign(gap=figures.loc[TRUTH, "auc"] - figures.loc[name, "auc"])
                means = own.reindex(columns=list(_METRICS)).groupby(["landmark", "horizon"]).mean()
                theirs = published(name).add_prefix("published_").rename_axis(means.index.names)
                parts.append(means.join(theirs).reset_index().assign(model=name))
        table = pd.concat(parts).sort_values(["landmark", "horizon"], kind="stable")
        return table.set_index(["landmark", "horizon", "model"]).reset_index()

    def print(self) -> None:
        def cells(row: pd.Series) -> list[str]:
            pairs = ((row[metric], row[f"published_{metric}"]) for metric in _METRICS)
            return [f"{ours:.3f}" + ("" if isnan(theirs) else f" ({theirs:.3f})") for ours, theirs in pairs]

        by_scenario = [
            (f"{row['landmark']:g} + {row['horizon']:g}", row["model"], *cells(row)) for _, row in self.table.iterrows()
        ]
        print_table("Table 1: measured (published)", ["Months", "Model", *_METRICS.values()], by_scenario)
        means = [(name, *cells(row)) for name, row in self.table.groupby("model", sort=False).mean().iterrows()]
        print_table("Means: measured (published)", ["Model", *_METRICS.values()], means)


def reproduce(
    out: Path | str | None = None,
    *,
    runs: int = 10,
    models: Sequence[str] = MODELS,
    patients: int = PATIENTS,
    **running: Any,
) -> Reproduction:
    """Each run has a new cohort in four hospitals that differ in risk, and 4 folds. `running` is as for `compare`."""
    source = SyntheticSource(paper_cohort, patients)
    variants = [truth_variant(source), *map(model_variant, models)]
    found = Reproduction(compare(paper_study(), variants, out, data=source, seeds=runs, folds=FOLDS, **running))
    if out is not None:
        write_csv(found.table, Path(out) / "table_1.csv")
    return found
