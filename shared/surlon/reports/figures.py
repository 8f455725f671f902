"""A page's charts, each drawn once: for the page, and as files for a paper."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pandas as pd

from surlon.reports.charts import draw
from surlon.reports.content import Chart, Section
from surlon.reports.csv_files import write_csv

_LONGEST_NAME = 80


@dataclass(frozen=True)
class Drawn:
    chart: Chart
    address: str
    """The SVG, as a `data:` address."""
    stem: str
    """Its files' path from the page, without an ending. Empty if it has none."""


def draw_figures(sections: Sequence[Section], folder: Path | None) -> Iterator[list[Drawn]]:
    """Each section's charts. With a `folder`, each is also written there as SVG, PDF and CSV."""
    for section, names in zip(sections, figure_names(sections), strict=True):
        yield [_drawn(chart, folder, name) for chart, name in zip(section.charts, names, strict=True)]


def figure_names(sections: Sequence[Section]) -> list[list[str]]:
    taken: set[str] = set()
    return [[_file_name(chart.name or chart.title, taken) for chart in section.charts] for section in sections]


def _drawn(chart: Chart, folder: Path | None, name: str) -> Drawn:
    files = draw(chart, ("svg", "pdf") if folder else ("svg",))
    if folder:
        folder.mkdir(exist_ok=True)
        for ending, content in files.items():
            (folder / f"{name}.{ending}").write_bytes(content)
        write_csv(numbers_of(chart), folder / f"{name}.csv")
    address = "data:image/svg+xml;base64," + base64.b64encode(files["svg"]).decode()
    return Drawn(chart, address, f"{folder.name}/{name}" if folder else "")


def _file_name(text: str, taken: set[str]) -> str:
    """A title may hold a column's name, and that may hold anything."""
    stem = re.sub(r"[^a-z0-9]+", "-", text.lower())[:_LONGEST_NAME].strip("-") or "figure"
    name = next(name for n in count(1) if (name := f"{stem}-{n}" if n > 1 else stem) not in taken)
    taken.add(name)
    return name


def numbers_of(chart: Chart) -> pd.DataFrame:
    """Every point, with its interval if it has one. A forest plot has the `row`'s label in place of `y`."""
    rows = [
        (series.name or series.label, x, chart.rows[round(y)] if chart.rows else y, *bounds)
        for series in chart.series
        for x, y, *bounds in zip(series.x, series.y, *(series.bounds or [[None] * len(series.x)] * 2), strict=True)
    ]
    return pd.DataFrame(rows, columns=["series", "x", "row" if chart.rows else "y", "lower", "upper"])
