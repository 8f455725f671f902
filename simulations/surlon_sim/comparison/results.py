"""What a comparison finds: as data frames, in the terminal, and as files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from pathlib import Path
from typing import Any

import pandas as pd

from surlon.core.errors import UserError
from surlon.core.terminal import console, print_table
from surlon.reports.csv_files import write_csv
from surlon.survival.metrics.results import Evaluation, Metric
from surlon.survival.metrics.table import metrics_frame
from surlon_sim.comparison.cells import Cell, CellResult
from surlon_sim.comparison.figure import draw_summary
from surlon_sim.comparison.paired import Design, summarise

_SHOWN: dict[Metric, str] = {"auc": "AUC", "antolini_c": "C-index", "brier": "Brier score"}


@dataclass(frozen=True)
class Comparison:
    """The runs of several variants on the same patients, and their paired differences."""

    names: Sequence[str]
    """The variants. Differences are from the first."""
    cells: Sequence[tuple[Cell, CellResult]]
    design: Design

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """The rows of metrics.csv: every figure of every run."""
        estimates = [row for _, result in self.cells for row in result.estimates]
        places = pd.DataFrame([_place(cell) for cell, result in self.cells for _ in result.estimates])
        return places.join(metrics_frame(Evaluation(estimates=tuple(estimates)), {}).drop(columns="scope"))

    @cached_property
    def runs(self) -> pd.DataFrame:
        """The rows of runs.csv: each run's training time, what validation chose, or why it failed."""
        return pd.DataFrame(
            _place(cell)
            | {
                "seconds": round(result.seconds, 2),
                "chosen": "; ".join(f"{name}: {value}" for name, value in result.chosen.items()),
                "failure": result.failure or "",
            }
            for cell, result in self.cells
        )

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The rows of summary.csv."""
        return self.against(self.names[0])

    def against(self, reference: str) -> pd.DataFrame:
        """The summary, with differences from the variant named `reference`, as in `against("fedavg")`."""
        if reference not in self.names:
            raise UserError(f"The comparison has no '{reference}'. Use {', '.join(self.names)}.")
        return summarise(self.metrics, list(self.names), reference, self.design)

    def write(self, out: Path) -> None:
        """Write summary.csv, metrics.csv, runs.csv and comparison.png into the folder `out`."""
        for name in ("summary", "metrics", "runs"):
            write_csv(getattr(self, name), out / f"{name}.csv")
        draw_summary(self.summary, _SHOWN, out / "comparison.png")

    def print(self) -> None:
        """Show each variant's means in the terminal, and why any run failed."""
        figures = self.summary.set_index(["variant", "metric"])
        rows = []
        for name in self.names:
            auc = figures.loc[name, "auc"]
            means = [_number(figures.loc[(name, metric), "mean"]) for metric in _SHOWN]
            bounds = [_number(auc[f"difference_{side}"], "+") for side in ("lower", "upper")]
            interval = " to ".join(bounds) if all(bounds) else ""
            rows.append([name, int(auc["runs"]), *means, _number(auc["difference"], "+"), interval])
        header = ["Variant", "Runs", "AUC", "C-index", "Brier", "ΔAUC", "95% interval"]
        print_table("Means on held-out patients. ΔAUC is the paired difference from the first variant.", header, rows)
        for name, failed in self.runs[self.runs["failure"] != ""].groupby("variant", sort=False):
            console().print(f"'{name}' has no model in {len(failed)} runs. {failed['failure'].iloc[0]}")


def _place(cell: Cell) -> dict[str, Any]:
    held_out = cell.held_out if isinstance(cell.held_out, str) else f"fold {cell.held_out + 1}"
    return {"variant": cell.variant.name, "seed": cell.study.seed, "held_out": held_out}


def _number(value: float, sign: str = "") -> str:
    return "" if isnan(value) else f"{value:{sign}.3f}"
