"""The contact sheet: scans as the model gets them, and failed ones as they lie in their files."""

from collections.abc import Iterator, Sequence
from math import ceil
from textwrap import wrap
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from surlon.data.scans.errors import ScanError
from surlon.data.scans.series import read_scan
from surlon.data.scans.volumes import as_picture
from surlon.workflows.scan_quality import ScanQuality

MOST_VISITS = 120
_TILE, _LINE, _GAP, _TILES_ACROSS, _MOST_TILES = 160, 15, 4, 9, 3
_LETTERS_A_TILE = 28
_PERCENTILES = (0.5, 99.5)
_FULL_CHANGE = 0.1
_SAGITTAL = 0.35
"""Through the left hippocampus. The middle would show mostly the fluid between the hemispheres."""
_GREY_MATTER, _FLUID = np.array([1, 1, 1]), np.array([0.1, 0.35, 0.8])
_BACKGROUNDS = {"failed": "#f6c9b0", "outlier": "#fbeab5", "ok": "white"}


class _Card(NamedTuple):
    tiles: Sequence[Image.Image]
    lines: Sequence[str]
    """A label and a remark."""
    background: str
    padding: str = "black"


def sheet_caption(quality: ScanQuality) -> str:
    caption = (
        f"Up to {MOST_VISITS} visits. Failed scans come first, on red, as they are stored in their files. Outliers "
        "follow, on yellow. They and the rest are as the model gets them. In a volume, the patient's left is on the "
        "left."
    )
    if quality.scans.settings.prepared_as == "morphometry":
        caption += (
            " Grey matter is white, and fluid blue. A later scan also has its change since the first: blue has shrunk "
            f"and red has grown, with the deepest colours at {_FULL_CHANGE:.0%}."
        )
    return caption


def sheet_order(quality: ScanQuality) -> NDArray[np.int64]:
    """Failed scans, then outliers, and then patients from all over the table. Neither of the first two fills it."""
    failed = quality.scans.failed
    first = np.append(np.flatnonzero(failed), quality.outliers)
    if len(failed) > MOST_VISITS:
        first = np.append(np.flatnonzero(failed)[: MOST_VISITS // 2], quality.outliers[: MOST_VISITS // 3])
    rest = np.setdiff1d(np.flatnonzero(~failed), quality.outliers)
    room = min(MOST_VISITS - len(first), len(rest))
    return np.append(first, rest[np.linspace(0, len(rest) - 1, room).astype(int)])


def contact_sheet(quality: ScanQuality) -> Image.Image:
    cards = list(_cards(quality, sheet_order(quality).tolist()))
    tiles = max(1, *(len(card.tiles) for card in cards))
    across, width, height = _TILES_ACROSS // tiles, tiles * _TILE + 2 * _GAP, _TILE + 3 * _LINE + 3 * _GAP
    sheet = Image.new("RGB", (min(across, len(cards)) * width, ceil(len(cards) / across) * height), "white")
    font = ImageFont.load_default(12)
    for number, card in enumerate(cards):
        drawn = Image.new("RGB", (width, height), card.background)
        for position, tile in enumerate(card.tiles):
            drawn.paste(_squared(tile, card.padding), (_GAP + position * _TILE, _GAP))
        pen = ImageDraw.Draw(drawn)
        if not card.tiles:
            pen.text((width / 2, _TILE / 2), "no picture", "black", font, anchor="mm")
        label, remark = card.lines
        for position, line in enumerate(
            [label, *wrap(remark, tiles * _LETTERS_A_TILE, max_lines=2, placeholder=" ...")]
        ):
            pen.text((_GAP, _TILE + 2 * _GAP + position * _LINE), line, "black", font)
        sheet.paste(drawn, (number % across * width, number // across * height))
    return sheet


def _cards(quality: ScanQuality, rows: list[int]) -> Iterator[_Card]:
    scans, method = quality.scans, quality.scans.settings.prepared_as
    views = {row: _views(scans.arrays[row]) for row in rows if row not in scans.errors}
    # One grey scale for all, so that a scan that is too dark looks it.
    window = _window([view for each in views.values() for view in each]) if views else (0, 1)
    for row in rows:
        label, verdict = scans.labels[row].removeprefix("patient "), quality.verdict(row)
        background = _BACKGROUNDS[verdict]
        fit = "" if np.isnan(scans.fit[row]) else f", fit {scans.fit[row]:.2f}"
        lines = [label + fit, quality.flagged(row)]
        if error := scans.errors.get(row):
            yield _Card(_as_stored(error.path), [label + fit, error.kind], background)
        elif method == "morphometry":
            grey, fluid, change = (_planes(channel, _SAGITTAL) for channel in scans.arrays[row][:3])
            tissue = [g[..., None] * _GREY_MATTER + f[..., None] * _FLUID for g, f in zip(grey, fluid, strict=True)]
            yield _Card(list(map(_image, tissue)), lines, background)
            if quality.is_later[row]:
                colours = [colormaps["RdBu_r"](0.5 + plane / (2 * _FULL_CHANGE))[..., :3] for plane in change]
                yield _Card(
                    list(map(_image, colours)), [label, "change since the first scan"], background, "whitesmoke"
                )
        elif method == "pictures":
            pictures = np.split(scans.arrays[row], len(scans.files[row].paths))
            yield _Card(list(map(_in_colour, pictures[:_MOST_TILES])), lines, background)
        else:
            yield _Card([_image(view, window) for view in views[row]], lines, background)


def _views(scan: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """A few channels or, of a volume, three slices of the first."""
    if scan.ndim == 3:
        return list(scan[np.linspace(0, len(scan) - 1, min(len(scan), _MOST_TILES)).astype(int)])
    return _planes(scan[0])


def _planes(volume: NDArray[np.float32], sagittal: float = 0.5) -> list[NDArray[np.float32]]:
    """Axial, coronal and sagittal, as they are looked at."""
    return [
        as_picture(np.moveaxis(volume, axis, 0)[int(at * volume.shape[axis])])
        for axis, at in ((2, 0.5), (1, 0.5), (0, sagittal))
    ]


def _window(views: Sequence[NDArray[np.float32]]) -> tuple[float, float]:
    low, high = np.percentile(np.concatenate([view.ravel() for view in views]), _PERCENTILES)
    return low, high


def _image(values: NDArray[np.floating], window: tuple[float, float] = (0, 1)) -> Image.Image:
    low, high = window
    return Image.fromarray(np.clip((values - low) / ((high - low) or 1) * 255, 0, 255).astype(np.uint8)).convert("RGB")


def _squared(tile: Image.Image, padding: str) -> Image.Image:
    """Not `ImageOps.pad`, which fails on a strip that is thinner than a pixel of the tile."""
    width, height = (ceil(_TILE * side / max(tile.size)) for side in tile.size)
    square = Image.new("RGB", (_TILE, _TILE), padding)
    square.paste(tile.resize((width, height)), ((_TILE - width) // 2, (_TILE - height) // 2))
    return square


def _in_colour(channels: NDArray[np.float32]) -> Image.Image:
    """From `COLOUR_CHANNELS` back to red, green and blue."""
    lightness, red, yellow = channels[0], channels[1] - 0.5, (channels[2] - 0.5) * 2 / 3
    return _image(np.dstack([lightness + yellow + red, lightness + yellow - red, lightness - 2 * yellow]))


def _as_stored(path: str) -> list[Image.Image]:
    """The middle of a file, upright by its header and in its true proportions. Nothing if it cannot be read."""
    try:
        scan = read_scan(path)
    except (ScanError, OSError, ValueError):
        return []
    values = np.nan_to_num(scan.squeeze(), posinf=0, neginf=0) if isinstance(scan, np.ndarray) else scan.values
    if values.ndim not in (2, 3) or not values.size:
        return []
    is_flat = values.ndim == 2 or (isinstance(scan, np.ndarray) and values.shape[2] == 3)
    views = [values] if is_flat else _planes(values)
    window = _window(views)
    images = [_image(view, window) for view in views]
    if isinstance(scan, np.ndarray):
        return images
    extent = np.linalg.norm(scan.affine[:3, :3], axis=0) * values.shape
    x, y, z = np.ceil(_TILE * extent / extent.max()).astype(int).tolist()
    return [image.resize(size) for image, size in zip(images, ((x, y), (x, z), (y, z)), strict=True)]
