"""The report's charts, as SVG images. Titles and legends are left to the page, where users' text is escaped."""

import base64
import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from surlon.reports.content import Chart, Colour, Series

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
    "points": {"linewidth": 1, "marker": "o", "markersize": 3.5},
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


def chart_image(chart: Chart) -> str:
    """The chart as a `data:` address."""
    image = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(3.4, 2.7))
        axes = figure.add_axes((0.2, 0.18, 0.75, 0.79))
        for series in chart.series:
            _draw(axes, series)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        for name, axis, limits in (("x", axes.xaxis, axes.get_xlim()), ("y", axes.yaxis, axes.get_ylim())):
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            if name in chart.percent:
                axis.set_major_formatter(PercentFormatter(1))
                axes.set(**{f"{name}lim": (0, min(limits[1], 1.02))})
        # Fixed places spare Matplotlib from measuring every tick label.
        axes.xaxis.set_label_coords(0.5, -0.13)
        axes.yaxis.set_label_coords(-0.2, 0.5)
        axes.set_title("", y=1)
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _draw(axes: Axes, series: Series) -> None:
    if series.bounds:
        axes.vlines(series.x, *series.bounds, color=COLOURS[series.colour], linewidth=1, alpha=0.45)
    axes.plot(series.x, series.y, color=COLOURS[series.colour], **_LOOKS[series.style])
