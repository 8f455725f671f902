"""The figure of a comparison."""

from collections.abc import Mapping
from pathlib import Path
from textwrap import shorten

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from surlon.reports.charts import COLOURS, STYLE
from surlon.survival.metrics.results import Metric


def draw_summary(summary: pd.DataFrame, metrics: Mapping[Metric, str], path: Path) -> None:
    """A row for each variant: its means above, and its paired differences from the first variant below."""
    names = [shorten(name, 60) or name[:60] for name in summary["variant"].unique()]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(3 + 2.6 * len(metrics), 1.8 + 0.6 * len(names)), layout="constrained")
        panels = figure.subplots(2, len(metrics), sharey=True, squeeze=False)
        for (above, below), (metric, title) in zip(panels.T, metrics.items(), strict=True):
            rows = summary[summary["metric"] == metric]
            for axes, middle, prefix in ((above, "mean", ""), (below, "difference", "difference_")):
                axes.hlines(range(len(rows)), rows[f"{prefix}lower"], rows[f"{prefix}upper"], color=COLOURS["blue"])
                axes.plot(rows[middle], range(len(rows)), "o", color=COLOURS["blue"], markersize=4)
                axes.locator_params(axis="x", nbins=4)
            below.axvline(0, color=COLOURS["grey"], linewidth=1, zorder=1)
            above.set_xlabel(title)
            below.set_xlabel(f"{title}, minus the first variant's")
        panels[0, 0].set_yticks(range(len(names)), names)
        panels[0, 0].set_ylim(len(names) - 0.5, -0.5)
        figure.supxlabel("Lines are 95% intervals. A lower Brier score is better.", fontsize=9)
        figure.savefig(path, dpi=150)
