"""What a report is made from. All text is plain: the page escapes it."""

from collections.abc import Sequence
from importlib.metadata import version
from platform import python_version
from typing import Literal, Self, TypeVar

import numpy as np
import pandas as pd
from pydantic import Field

from surlon.core.bundle import Bundle
from surlon.data.cohort.flow import CohortFlow
from surlon.estimation.site_figures import SiteFigures
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.hazard_ratios import HazardRatios
from surlon.survival.metrics.results import Evaluation
from surlon.survival.metrics.table import metrics_frame

Item = TypeVar("Item")
Colour = Literal["blue", "orange", "green", "purple", "red", "grey"]
Place = Literal["patients", "effects", "performance", "model", "run"]
"""The parts of a report, in their order."""


def spread(items: Sequence[Item], most: int = 6) -> list[Item]:
    """At most `most` of the items, evenly spaced, with the first and the last."""
    return [items[at] for at in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


class Series(Bundle):
    x: tuple[float, ...]
    y: tuple[float, ...]
    colour: Colour = "blue"
    style: Literal["line", "steps", "dashed", "points"] = "line"
    label: str = ""
    """Its name in the legend."""
    name: str = ""
    """Its name in the figure's CSV file, where several share a label."""
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The lower and the upper end of each point's interval: a bar on points, and a band around a line."""


class Chart(Bundle):
    title: str
    x_label: str
    y_label: str
    series: tuple[Series, ...]
    percent: Literal["", "x", "y", "xy"] = ""
    """The axes that show a share, starting at zero."""
    name: str = ""
    """Its files' name in figures/. By default that comes from its title."""
    log: Literal["", "x", "y"] = ""
    """The axis that has a logarithmic scale."""
    rows: tuple[str, ...] = ()
    """The labels of a forest plot, from the top. Each `y` is then a position among them, and the bounds are on x."""
    reference: float | None = None
    """Where a dashed line marks "no effect": on x in a forest plot, and otherwise on y."""
    y_range: tuple[float, float] | None = None
    """The part of the y axis that is shown, if not all."""


class Picture(Bundle):
    description: str
    """What it shows, for a reader who cannot see it."""
    address: str
    """A `data:` address."""
    wide: bool = False


class Cell(Bundle):
    """A table entry with a second, smaller line."""

    text: str
    detail: str = ""
    bar: tuple[float, float, float] | None = None
    """A lower bound, a value and an upper bound, drawn on a scale from 0 to 1 that is marked at one half."""

    def __str__(self) -> str:
        return self.text


class Table(Bundle):
    header: tuple[str, ...]
    rows: tuple[tuple[str | Cell, ...], ...]
    folded: str = ""
    """If given, the table is shown on a click on these words."""


class CsvFile(Bundle):
    """A table that lies beside the report."""

    name: str
    """Such as "table1.csv"."""
    columns: dict[str, tuple[bool | int | float | str | None, ...]]

    @classmethod
    def of(cls, name: str, frame: pd.DataFrame) -> Self:
        return cls(name=name, columns=frame.astype(object).where(frame.notna(), None).to_dict("list"))

    @property
    def frame(self) -> pd.DataFrame:
        # Counts with gaps would otherwise become floats.
        counts = [name for name, values in self.columns.items() if set(map(type, values)) == {int, type(None)}]
        return pd.DataFrame(self.columns).astype(dict.fromkeys(counts, "Int64"))


class Section(Bundle):
    title: str
    text: tuple[str, ...] = ()
    charts: tuple[Chart, ...] = ()
    pictures: tuple[Picture, ...] = ()
    tables: tuple[Table, ...] = ()
    footnotes: tuple[str, ...] = ()
    listing: tuple[str, str] | None = None
    """A caption, and verbatim text that is shown on a click."""
    place: Place = "model"
    files: tuple[CsvFile, ...] = ()
    flags: tuple[str, ...] = ()
    """Sentences that no reader may miss. The verdict, the terminal and the model card repeat them."""


class TrainingCurve(Bundle):
    name: str
    points: tuple[tuple[int, float | None, float | None], ...]
    """The step, the training loss and the validation loss."""


class PrivacySummary(Bundle):
    epsilon: float
    delta: float
    releases: Table | None = None
    collusion: str = ""
    """What shared noise assumes, and the ε without that assumption."""
    left: dict[str, float] = Field(default_factory=dict)
    """The ε that each real site's cap still allows."""


def installed_versions() -> dict[str, str]:
    return {"Python": python_version()} | {name: version(name) for name in ("surlon", "flwr", "torch", "numpy")}


class RunSummary(Bundle):
    study: Study
    sites: tuple[str, ...]
    flow: CohortFlow
    curves: tuple[TrainingCurve, ...] = ()
    chosen: dict[str, str] = Field(default_factory=dict)
    """Settings that were chosen on training patients."""
    notes: tuple[str, ...] = ()
    evaluation: Evaluation | None
    """None when every patient was used for training."""
    tested_on: str | None = None
    """Who was evaluated, in a sentence, if it was not the study's own held-out patients."""
    baseline: Baseline
    competing_baseline: Baseline | None = None
    site_figures: dict[str, SiteFigures] = Field(default_factory=dict)
    """As `shown` leaves them."""
    privacy: PrivacySummary | None = None
    hazard_ratios: HazardRatios = Field(default_factory=HazardRatios)
    extra_sections: tuple[Section, ...] = ()
    versions: dict[str, str] = Field(default_factory=installed_versions)

    @property
    def metrics(self) -> pd.DataFrame:
        """The rows of metrics.csv."""
        return metrics_frame(self.evaluation, {site: own.evaluation for site, own in self.site_figures.items()})
