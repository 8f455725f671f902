"""Maps laid over scans, and contributions as bars, each as a PNG."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from scipy import ndimage

from surlon.data.scans.sampling import grid_in, lengths
from surlon.data.scans.shaping import PLANE_AXIS, resize
from surlon.explanation.spaces import Space
from surlon.reports.charts import COLOURS, STYLE
from surlon.reports.content import spread
from surlon.study.scans import ScanSettings

MOST_BARS = 20
_MOST_CHANNELS = 3
_LONGEST_LABEL = 44
_OPACITY, _PICTURE_PIXELS = 0.8, 400
_PANEL, _ABOVE, _BELOW = 2.8, 0.4, 0.75
_EFFECT = "Effect on the risk score"
_SIDES = (("back", "front"), ("left", "right"), ("left", "right"))
"""What lies at the two sides of a picture that cuts each axis."""
_DIRECTIONS = LinearSegmentedColormap.from_list("effect", [COLOURS["blue"], "white", COLOURS["red"]])


class MapKind(NamedTuple):
    label: str
    signed: bool
    """Whether it shows directions, from blue to orange, and not sizes."""
    smooth: bool
    """Whether it is interpolated, and not flat in each region."""


SENSITIVITY = MapKind("Size of the effect on the risk score", signed=False, smooth=True)
EFFECT = MapKind(f"{_EFFECT}: lowers, raises", signed=True, smooth=False)
VOLUME_CHANGE = MapKind("Change in volume, %: shrunk, grown", signed=True, smooth=True)


class _Panel(NamedTuple):
    scan: NDArray[np.floating]
    effect: NDArray[np.floating]
    axis: int
    """The axis of the volume that it cuts."""


def overlay(
    title: str,
    scan: NDArray[np.float32],
    effect: NDArray[np.float64],
    kind: MapKind,
    limit: float,
    settings: ScanSettings,
    space: Space | None,
) -> bytes:
    """`effect` (*size) over `scan` (channels, *size), on a colour scale that ends at `limit`."""
    signed = kind.signed
    scale = ScalarMappable(Normalize(-limit * signed, limit), _DIRECTIONS if signed else "YlOrRd")
    panels = _panels(scan, effect, settings, space, kind.smooth)
    low, high = np.percentile(np.concatenate([panel.scan.ravel() for panel in panels]), (0.5, 99.5))
    width, height = _PANEL * len(panels) + 0.3, _PANEL + _ABOVE + _BELOW
    with _png(width, height) as (figure, content):
        figure.text(0.5, 1 - 0.22 / height, title, ha="center", va="center", size=10, weight="bold")
        for number, panel in enumerate(panels):
            axes = figure.add_axes(
                ((0.2 + number * _PANEL) / width, _BELOW / height, (_PANEL - 0.1) / width, _PANEL / height)
            )
            sides = np.delete(lengths(space.box), panel.axis) if space and space.oriented else panel.scan.shape[1::-1]
            extent = (0, sides[0], 0, sides[1])
            # The greys stop short of white and black, so that a colour shows on any tissue.
            grey = 0.1 + 0.8 * ((panel.scan - low) / ((high - low) or 1)).clip(0, 1)
            opacity = _OPACITY * (np.abs(panel.effect[..., None]) / limit).clip(max=1)
            colour = scale.to_rgba(np.sign(panel.effect) * limit if signed else panel.effect)[..., :3]
            axes.imshow(np.atleast_3d(grey) * (1 - opacity) + colour * opacity, extent=extent, interpolation="nearest")
            axes.set_axis_off()
            if space and space.oriented:
                for x, side, word in zip((0.02, 0.98), ("left", "right"), _SIDES[panel.axis], strict=True):
                    axes.text(x, 0.02, word, transform=axes.transAxes, ha=side, color="white", size=8)
        bar = figure.add_axes((0.5 - 1.1 / width, 0.5 / height, 2.2 / width, 0.11 / height))
        figure.colorbar(scale, bar, orientation="horizontal", label=kind.label, ticks=MaxNLocator(4))
    return content.getvalue()


def _panels(
    scan: NDArray[np.float32], effect: NDArray[np.float64], settings: ScanSettings, space: Space | None, smooth: bool
) -> list[_Panel]:
    """A few channels or, of a volume, the patient's own scan in three planes through the largest effect."""
    if settings.prepared_as == "pictures":
        sides = [ceil(side * _PICTURE_PIXELS / max(scan.shape[1:])) for side in scan.shape[1:]]
        blown_up = ndimage.zoom(
            effect, np.divide(sides, effect.shape), order=int(smooth), mode="nearest", grid_mode=True
        )
        faded = (scan + 2 * scan.mean(0)) / 3  # Lest a stain pass for an effect.
        return [_Panel(np.dstack([resize(colour, tuple(sides)) for colour in faded]), blown_up, 0)]
    if not settings.is_volume:
        channels = spread(range(len(scan)), _MOST_CHANNELS)
        return [_Panel(scan[channel], effect, PLANE_AXIS[settings.plane]) for channel in channels]
    assert space is not None
    size = np.abs(effect) * space.looked_at(grid_in(space.box, effect.shape), effect.shape)
    strongest = np.argwhere(size == size.max())
    middle = (strongest[np.square(strongest - strongest.mean(0)).sum(1).argmin()] + 0.5) / effect.shape
    return [_Panel(*space.plane(effect, axis, middle[axis], smooth=smooth), axis) for axis in (2, 1, 0)]


def bars(contributions: pd.DataFrame) -> bytes:
    shown = contributions.head(MOST_BARS)
    labels = [_shortened(f"{row.input}: {row.value}") for row in shown.itertuples()]
    with _png(6.4, 0.8 + 0.27 * len(shown)) as (figure, content):
        figure.set_layout_engine("constrained")
        axes, values = figure.add_subplot(), shown["contribution"].to_numpy()
        axes.barh(range(len(shown)), values, 0.65, color=[COLOURS["red" if value > 0 else "blue"] for value in values])
        axes.axvline(0, color=COLOURS["grey"], linewidth=1)
        axes.set_yticks(range(len(shown)), labels)
        reach = 1.1 * (np.abs(values).max() or 1)
        axes.set(xlabel=_EFFECT, xlim=(-reach, reach), ylim=(len(shown) - 0.4, -0.6))
        axes.grid(False, axis="y")
    return content.getvalue()


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"


@contextmanager
def _png(width: float, height: float) -> Iterator[tuple[Figure, io.BytesIO]]:
    """A figure of this size in inches, and the buffer that it is saved to afterwards."""
    content = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(width, height), dpi=150)
        yield figure, content
        figure.savefig(content, format="png", metadata={"Software": None})
