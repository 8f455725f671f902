"""The plots of a check: curves of the outcome, and the scans' measures at each site."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from numpy.typing import NDArray
from PIL import Image

from surlon.data.cohort.records import Records
from surlon.study.schema import Study
from surlon.survival.outcome import Outcome
from surlon.workflows.scan_quality import ALL_SITES, ScanQuality, measure

_MOST_CURVES, _MOST_SITES, _LONGEST_NAME, _PANELS_ACROSS = 8, 12, 18, 3
_MARKS: dict[str, dict[str, Any]] = {
    "usable": {"color": "#0072b2", "s": 9, "alpha": 0.45, "linewidths": 0},
    "outlier": {"color": "#e69f00", "s": 30, "marker": "D", "linewidths": 0},
    "failed": {"color": "#d55e00", "s": 30, "marker": "x"},
    "failed, further out": {"edgecolors": "#d55e00", "facecolors": "none", "s": 30},
}


def first_event_curves(outcome: Outcome) -> tuple[NDArray, NDArray, NDArray]:
    """The distinct times, Kaplan-Meier's share free of both events, and Aalen-Johansen's incidence of the event.

    S(t) = Π (1 − ends / at risk) and F(t) = Σ S(t−) · events / at risk. Survival libraries take seconds to import.
    """
    times, position, leaving = np.unique(outcome.time, return_inverse=True, return_counts=True)
    yet_to_enter = np.bincount(outcome.first_interval(times), minlength=len(times) + 1)[:0:-1].cumsum()[::-1]
    at_risk = np.cumsum(leaving[::-1])[::-1] - yet_to_enter
    survival = np.cumprod(1 - np.bincount(position, outcome.either_event) / at_risk)
    return times, survival, np.cumsum(np.append(1, survival)[:-1] * np.bincount(position, outcome.event) / at_risk)


def survival_plot(study: Study, records: Records) -> Image.Image:
    """Kaplan-Meier curves or, with competing events, each cause's cumulative incidence."""
    outcome, competes = records.outcome, records.competing is not None
    figure = Figure(figsize=(6.4, 3.8), dpi=130)
    axes = figure.add_axes((0.11, 0.14, 0.86, 0.82))
    starts = list(zip(study.prediction.landmarks, study.prediction.starts, strict=True))
    curves = [("Everyone, from the origin", 0.0, outcome.time >= 0)] + [
        (f"From landmark {landmark:g}", start, records.at_risk(start))
        for landmark, start in starts[:: ceil(len(starts) / _MOST_CURVES)]
    ]
    # Where there are problems, a patient may leave before they enter.
    sound = ~outcome.enters_after(outcome.time) & (outcome.entry != outcome.time)
    for label, start, cohort in curves:
        times, survival, incidence = first_event_curves(outcome.take(cohort & sound))
        times, shown = np.append(start, times), np.append(0, incidence) if competes else np.append(1, survival)
        (line,) = axes.step(times, shown, where="post", label=f"{label} ({cohort.sum():,})")
        if competes:
            axes.step(times, np.append(0, 1 - survival - incidence), "--", where="post", color=line.get_color(), lw=1)
    if competes:
        axes.plot([], [], "--", color="grey", lw=1, label="The competing event")
    share = "Cumulative incidence" if competes else "Share free of the event"
    axes.set(xlabel=study.data.time_unit.capitalize(), ylabel=share, ylim=(0, 1.03))
    axes.spines[["top", "right"]].set_visible(False)
    falls_far = not competes and min(np.min(line.get_ydata()) for line in axes.lines) < 0.3
    axes.legend(
        loc="upper left" if competes else "upper right" if falls_far else "lower left", frameon=False, fontsize=8
    )
    return _drawn(figure)


def quality_plot(quality: ScanQuality) -> Image.Image:
    """A panel for each measure, with a line for each site and a mark for each scan."""
    sites = list(quality.by_site().items()) or [(ALL_SITES, np.ones(len(quality.patient), bool))]
    names = [_printable(name) for name, _ in sites[:_MOST_SITES]] + ["Others"] * (len(sites) > _MOST_SITES)
    line = np.minimum(np.argmax([own for _, own in sites], axis=0), _MOST_SITES)
    panels = list(_panels(quality))
    across, down = min(len(panels), _PANELS_ACROSS), ceil(len(panels) / _PANELS_ACROSS)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 8}):
        figure = Figure((1 + 2.8 * across, 0.4 + down * (0.9 + 0.3 * len(names))), dpi=130, layout="constrained")
        for number, (title, name, chosen) in enumerate(panels):
            axes = figure.add_subplot(down, across, number + 1)
            _draw_measure(axes, quality, name, chosen, line)
            axes.set(title=title, ylim=(len(names) - 0.5, -0.5))
            axes.set_yticks(range(len(names)), names if number % across == 0 else [""] * len(names))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3 * across, frameon=False)
        return _drawn(figure)


def _panels(quality: ScanQuality) -> Iterator[tuple[str, str, NDArray[np.bool_]]]:
    for name, values in quality.values.items():
        title, known = measure(name).title, np.isfinite(values)
        if measure(name).by_order and quality.is_later.any():
            parts = {
                f"{title}, first scans": known & ~quality.is_later,
                f"{title}, later scans": known & quality.is_later,
            }
            yield from ((part, name, chosen) for part, chosen in parts.items() if chosen.any())
        else:
            yield title, name, known


def _draw_measure(
    axes: Axes, quality: ScanQuality, name: str, chosen: NDArray[np.bool_], line: NDArray[np.int64]
) -> None:
    values, failed, flagged = quality.values[name], quality.scans.failed, quality.flags[name]
    far = np.zeros(len(values), bool)
    if len(usable := values[chosen & ~failed]) and (span := np.ptp(usable)):
        # One failed scan's wild figure would squeeze all others into a line.
        near = values.clip(usable.min() - span, usable.max() + span)
        far, values = chosen & (near != values), near
    height = line + np.random.default_rng(0).uniform(-0.28, 0.28, len(line))
    for (label, look), marked in zip(_MARKS.items(), (~failed & ~flagged, flagged, failed & ~far, far), strict=True):
        axes.scatter(values[chosen & marked], height[chosen & marked], label=label, **look)
    lines = np.unique(line[chosen & ~failed])
    medians = [np.median(values[chosen & ~failed & (line == each)]) for each in lines]
    axes.vlines(medians, lines - 0.38, lines + 0.38, color="black", linewidth=1, label="median")
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)


def _printable(name: str) -> str:
    """Short, and in letters that the font has."""
    font = get_font(findfont(FontProperties()))
    shown = "".join(letter if font.get_char_index(ord(letter)) else "?" for letter in name[:_LONGEST_NAME])
    return shown + "…" * (len(name) > _LONGEST_NAME)


def _drawn(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
