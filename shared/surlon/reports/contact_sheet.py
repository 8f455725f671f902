"""The Kaplan-Meier plot and the contact sheet."""

from math import ceil

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from surlon.data.cohort.records import Records
from surlon.data.cohort.scan_files import VisitScans
from surlon.study.schema import Study

MOST_VISITS = 120
_TILE, _CAPTION, _GAP, _TILES_ACROSS, _MOST_TILES = 160, 32, 4, 9, 3
_MOST_CURVES = 8


def kaplan_meier(time: NDArray[np.float64], event: NDArray[np.bool_]) -> tuple[NDArray, NDArray]:
    """The distinct times, and S(t) = Π (1 − events / at risk) at each. Survival libraries take seconds to import."""
    times, position, ending = np.unique(time, return_inverse=True, return_counts=True)
    return times, np.cumprod(1 - np.bincount(position, event) / np.cumsum(ending[::-1])[::-1])


def survival_plot(study: Study, records: Records) -> Image.Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    time, event = records.outcome
    figure = Figure(figsize=(6.4, 3.8), dpi=130)
    axes = figure.add_axes((0.11, 0.14, 0.86, 0.82))
    starts = list(zip(study.prediction.landmarks, study.prediction.starts, strict=True))
    curves = [("Everyone, from the origin", 0.0, time >= 0)] + [
        (f"From landmark {landmark:g}", start, records.at_risk(start))
        for landmark, start in starts[:: ceil(len(starts) / _MOST_CURVES)]
    ]
    for label, start, cohort in curves:
        times, survival = kaplan_meier(time[cohort], event[cohort])
        axes.step(np.append(start, times), np.append(1, survival), where="post", label=f"{label} ({cohort.sum():,})")
    axes.set(xlabel=study.data.time_unit.capitalize(), ylabel="Share free of the event", ylim=(0, 1.03))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False, fontsize=8)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def sheet_order(scans: VisitScans, min_fit: float) -> NDArray[np.int64]:
    """Failed registrations, then the poorest of the rest, and then patients from all over the table."""
    rows = np.flatnonzero(scans.readable)
    by_fit = rows[np.argsort(scans.fit[rows], kind="stable")]
    failed = np.count_nonzero(scans.fit[rows] < min_fit)
    poorest = min(np.count_nonzero(np.isfinite(scans.fit[rows])), MOST_VISITS // 2) if len(rows) > MOST_VISITS else 0
    first = by_fit[: min(max(failed, poorest), MOST_VISITS)]
    rest = np.setdiff1d(rows, first)
    room = min(MOST_VISITS - len(first), len(rest))
    return np.append(first, rest[np.linspace(0, len(rest) - 1, room).astype(int)])


def _views(scan: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """A few channels or, of a volume, three middle slices as they are looked at."""
    if scan.ndim == 3:
        return list(scan[np.linspace(0, len(scan) - 1, min(len(scan), _MOST_TILES)).astype(int)])
    return [scan[0].take(scan.shape[axis + 1] // 2, axis).T[::-1] for axis in (2, 1, 0)]


def contact_sheet(study: Study, scans: VisitScans) -> Image.Image:
    """The scans as the model gets them, all on one grey scale."""
    rows = sheet_order(scans, study.scans.min_fit)
    views = [_views(scans.arrays[row]) for row in rows]
    low, high = np.percentile(np.concatenate([view.ravel() for each in views for view in each]), (0.5, 99.5))
    across = _TILES_ACROSS // len(views[0])
    width, height = len(views[0]) * _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new("RGB", (min(across, len(rows)) * width, ceil(len(rows) / across) * height), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for number, (row, each) in enumerate(zip(rows, views, strict=True)):
        left, top = number % across * width, number // across * height
        failed = scans.fit[row] < study.scans.min_fit
        pen.rectangle((left, top, left + width, top + height), "#f6c9b0" if failed else "white")
        for position, view in enumerate(each):
            grey = np.clip((view - low) / ((high - low) or 1) * 255, 0, 255).astype(np.uint8)
            sheet.paste(Image.fromarray(grey).resize((_TILE, _TILE)), (left + position * _TILE, top))
        fit = "" if np.isnan(scans.fit[row]) else f"{'FAILED: ' * int(failed)}fit {scans.fit[row]:.2f}"
        pen.text((left + 2, top + _TILE), f"{scans.labels[row].removeprefix('patient ')}\n{fit}", "black", font)
    return sheet
