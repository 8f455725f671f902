"""A chart as a figure that stands alone, with its title and legend, as wide as one or two columns of a journal."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from math import ceil, floor, log10
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator

from surlon.core.wording import number_text
from surlon.reports.content import Chart, Colour, Series, spread

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS: dict[Colour, str] = {
    "blue": "#0072b2",
    "orange": "#e69f00",
    "green": "#009e73",
    "purple": "#cc79a7",
    "red": "#d55e00",
    "grey": "#9aa5b1",
}
_LOOKS: dict[str, Any] = {
    "line": {"linewidth": 1.6},
    "steps": {"linewidth": 1.6, "drawstyle": "steps-post"},
    "dashed": {"linewidth": 1, "linestyle": "--"},
    "points": {"linewidth": 1, "markersize": 3.5},
}
_INK = "#52606d"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "surlon",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": COLOURS["grey"],
    "axes.labelcolor": _INK,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9edf1",
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.bottom": False,
    "ytick.left": False,
}
_UNDATED = {"svg": dict.fromkeys(("Creator", "Date", "Format", "Type")), "pdf": {"CreationDate": None}}
_MOST_POINTS = 400
# In inches. Fixed places spare Matplotlib from measuring every label.
_COLUMN, _LINE, _LETTER = 3.5, 0.17, 0.072


def draw(chart: Chart, formats: Sequence[str] = ("svg",)) -> dict[str, bytes]:
    """The file's content in each of `formats`, which are "svg" and "pdf"."""
    files = {}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # An SVG holds text, for which its viewer finds a font.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = _figure(chart)
        # A PDF gets Matplotlib's Type 3 fonts: cutting a TrueType font down takes ten times as long as the drawing.
        for form in formats:
            figure.savefig(file := io.BytesIO(), format=form, metadata=_UNDATED[form])
            files[form] = file.getvalue()
    return files


def _figure(chart: Chart) -> Figure:
    width, left, right, tall = _COLUMN, 0.7, 0.17, 2.15
    if chart.rows:
        estimates = [_estimate(series, at) for series in chart.series for at in range(len(series.x))]
        width, left = 2 * _COLUMN, 0.25 + 1.1 * _LETTER * max(len(_row_name(row)) for row in chart.rows)
        right = 0.25 + _LETTER * max(map(len, estimates), default=0)
        tall = len(chart.rows) * (0.08 + 0.15 * len(chart.series))
    title = _wrapped(chart.title, width - 0.2)
    labels = {each.label: _wrapped(each.label, width - 0.7) for each in chart.series if each.label}
    longest = max(map(len, labels.values()), default=0)
    columns = max(1, int(width / (0.36 + 0.85 * _LETTER * longest)))
    legend_lines = ceil(len(labels) / columns) + sum(label.count("\n") for label in labels.values())
    x_label = _wrapped(chart.x_label, width - left)
    below, above = 0.35 + _LINE * (1 + x_label.count("\n") + legend_lines), 0.15 + _LINE * (1 + title.count("\n"))
    height = below + tall + above

    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((left / width, below / height, 1 - (left + right) / width, tall / height))
    if chart.log:
        axes.set(**{f"{chart.log}scale": "log"})
    lines = _forest(axes, chart) if chart.rows else _curves(axes, chart)
    for name in "x" if chart.rows else "xy":
        _ticks(axes, chart, name)
    axes.set(xlabel=x_label, ylabel=_wrapped(chart.y_label, tall + 0.3))
    axes.xaxis.set_label_coords(0.5, -0.26 / tall)
    axes.yaxis.set_label_coords(-(0.37 if "\n" in axes.get_ylabel() else 0.5) / (width - left - right), 0.5)
    axes.set_title("", y=1)
    figure.text(0.1 / width, 1 - 0.06 / height, title, weight="bold", va="top")
    if labels:
        handles = {series.label: line for series, line in zip(chart.series, lines, strict=True)}
        figure.legend(
            [handles[label] for label in labels],
            labels.values(),
            loc="lower center",
            ncols=columns,
            frameon=False,
            fontsize=8,
            borderaxespad=0.1,
            handlelength=1.5,
            handletextpad=0.5,
            columnspacing=1,
        )
    return figure


def _curves(axes: Axes, chart: Chart) -> list[Line2D]:
    lines = []
    for series, marker in zip(chart.series, cycle("osD^v")):
        kept = spread(range(len(series.x)), _MOST_POINTS)
        x, y, *bounds = np.array([series.x, series.y, *(series.bounds or ())])[:, kept]
        colour, points = COLOURS[series.colour], series.style == "points"
        if bounds and points:
            axes.vlines(x, *bounds, color=colour, linewidth=1, alpha=0.45)
        elif bounds:
            step: Any = "post" if series.style == "steps" else None
            axes.fill_between(x, bounds[0], bounds[1], color=colour, linewidth=0, alpha=0.18, step=step)
        lines += axes.plot(x, y, color=colour, marker=marker * points, **_LOOKS[series.style])
    if chart.reference is not None:
        axes.axhline(chart.reference, color=_INK, zorder=1, **_LOOKS["dashed"])
    if chart.y_range:
        axes.set_ylim(chart.y_range)
    return lines


def _forest(axes: Axes, chart: Chart) -> list[Line2D]:
    lines, beside = [], partial(axes.text, transform=axes.get_yaxis_transform(), va="center")
    for index, (series, marker) in enumerate(zip(chart.series, cycle("soD^v"))):
        y, colour = np.add(series.y, 0.8 * ((index + 0.5) / len(chart.series) - 0.5)), COLOURS[series.colour]
        if series.bounds:
            axes.hlines(y, *series.bounds, color=colour, linewidth=1.2)
        lines += axes.plot(series.x, y, color=colour, marker=marker, markersize=4, linestyle="")
        for at, place in enumerate(y):
            beside(1.02, place, _estimate(series, at), fontsize=8)
    for place, row in enumerate(chart.rows):
        beside(-0.02, place, _row_name(row), ha="right")
    if chart.reference is not None:
        axes.axvline(chart.reference, color=_INK, zorder=1, **_LOOKS["dashed"])
    axes.set(ylim=(len(chart.rows) - 0.5, -0.5), yticks=[])
    axes.spines["left"].set_visible(False)
    return lines


def _estimate(series: Series, at: int) -> str:
    values = [series.x[at], *(ends[at] for ends in series.bounds or ())]
    if not np.isfinite(values).all():
        return "no estimate"
    # A ratio for one year of age needs more places than one for a treatment.
    places = 2 if not series.bounds else int(np.clip(1 - floor(log10(max(np.ptp(values), 1e-9))), 2, 5))
    value, *bounds = (f"{each:.{places}f}" if abs(each) < 1e4 else f"{each:.1e}" for each in values)
    return f"{value} ({' to '.join(bounds)})" if bounds else value


def _ticks(axes: Axes, chart: Chart, name: str) -> None:
    axis, (low, high) = (axes.xaxis, axes.get_xlim()) if name == "x" else (axes.yaxis, axes.get_ylim())
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if name == chart.log:
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(lambda value, _: number_text(value, 5) if 1e-4 <= value < 1e5 else f"{value:g}")
        powers = 10.0 ** np.arange(floor(log10(low)), ceil(log10(high)))
        for multiples in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)):
            if len(ticks := [tick for tick in np.outer(powers, multiples).flat if low <= tick <= high]) > 3:
                axis.set_major_locator(FixedLocator(ticks, nbins=8))
                break
    elif name in chart.percent:
        axis.set_major_formatter(lambda value, _: f"{round(100 * value, 6):zg}%")
        if name == "x" or not chart.y_range:
            axes.set(**{f"{name}lim": (0, min(high, 1.02))})


def _wrapped(text: str, inches: float, most_lines: int = 2) -> str:
    """XML has no way to hold a control character."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    letters = int(inches / _LETTER)
    lines = textwrap.wrap(text, letters) if most_lines > 1 else [text]
    rest = " ".join(lines[most_lines - 1 :])
    last = rest if len(rest) <= letters else f"{rest[: letters // 2 - 1]}…{rest[-letters // 2 :]}"
    return "\n".join([*lines[: most_lines - 1], last]).strip()


def _row_name(row: str) -> str:
    return _wrapped(row, 2.9, most_lines=1)
