"""Statistics of a picture's colour and texture that ignore position, quarter turns and flips.

Texture is measured on a pyramid, each level of half the size. Whatever is a size is taken as its logarithm, so that
no statistic has a long tail, and all are of the order of 1.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surlon.data.scans.shaping import resize
from surlon.study.scans import COLOUR_CHANNELS

Map = NDArray[np.float32]
Cell = tuple[int, int, int]
"""Its row, its column, and how many cells the picture has along each side."""

_LEVELS, _PATTERN_LEVELS = 6, 4
_PERCENTILES = (2, 10, 25, 50, 75, 90, 98)
_FAINTEST = 1e-3
"""A quarter of an 8-bit step. What varies less counts as flat."""
_DARKEST = 0.02
_SPOT = 0.1
"""The curvature of a spot, as a share of the picture's contrast."""
_AROUND = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0))
_PATTERNS = (*(f"{count} lighter neighbours" for count in range(9)), "scattered lighter neighbours")


class Statistic(NamedTuple):
    name: str
    family: str
    """`colour`, `texture`, `patterns` or `colour texture`."""
    level: int = 0
    """Of the pyramid."""
    is_basic: bool = False
    """One of the few that say most about a picture."""


Measured = Iterator[tuple[Statistic, float]]


def opponent_colours(picture: Map) -> Map:
    """(3, …) `COLOUR_CHANNELS`, each from 0 to 1, of red, green and blue or of grey. Grey is exactly 0.5 in two."""
    red, green, blue = np.broadcast_to(picture, (3, *picture.shape[1:]))
    return np.stack([(red + green + blue) / 3, (red - green) / 2 + 0.5, ((red + green) / 2 - blue) / 2 + 0.5])


@cache
def statistics() -> tuple[Statistic, ...]:
    """What each number of `describe` is."""
    return tuple(statistic for statistic, _ in _Pyramid(np.zeros((1, 1, 1), np.float32)).measure((0, 0, 1)))


def describe(picture: Map, grid: int = 1) -> Map:
    """(grid², statistics) of each cell of a picture, row by row. `picture` is (3 or 1, rows, columns), from 0 to 1."""
    pyramid, cells = _Pyramid(picture), product(range(grid), range(grid), [grid])
    return np.array([[value for _, value in pyramid.measure(cell)] for cell in cells], np.float32)


class _Pyramid:
    def __init__(self, picture: Map) -> None:
        self.picture, self.colours = picture, opponent_colours(picture)
        # Shapes are measured against the picture's own contrast, and so do not depend on its exposure.
        contrast = float(self.colours[0].std()) + _FAINTEST / 10
        channels = [(self.colours[0] - self.colours[0].mean()) / contrast, *(self.colours[1:] - 0.5)]
        self.levels = []
        for number in range(_LEVELS):
            self.levels.append(_Level(number, contrast, *channels))
            channels = [resize(each, tuple(-(-side // 2) for side in each.shape)) for each in channels]

    def measure(self, cell: Cell) -> Measured:
        yield from _colour(_cut(self.picture, cell), _cut(self.colours, cell))
        for level in self.levels:
            yield from level.measure(cell)


def _colour(picture: Map, colours: Map) -> Measured:
    picture, colours = picture.reshape(len(picture), -1), colours.reshape(3, -1)
    # Stains absorb light, so their amounts add up in the logarithm.
    densities = opponent_colours(-np.log(np.maximum(picture, 0) + _DARKEST))
    lightness, centred = colours[0], colours - colours.mean(axis=1, keepdims=True)
    units = np.array([4, 16, 16])
    for name, values, about, density, unit in zip(COLOUR_CHANNELS, colours, centred, densities, units, strict=True):
        yield Statistic(f"{name} mean", "colour", is_basic=True), (values.mean() - 0.5) * unit
        yield Statistic(f"{name} spread", "colour", is_basic=True), _log(_size(about) * 10, 10 * _FAINTEST)
        yield Statistic(f"{name} skewness", "colour"), _skewness(about, _FAINTEST)
        yield Statistic(f"{name} density", "colour"), (density.mean() - 0.5) * unit / 2
        yield Statistic(f"{name} density spread", "colour"), _log(density.std() * 5, 10 * _FAINTEST)
        ordered = np.sort(values)
        for percent in _PERCENTILES:
            at = ordered[round((len(ordered) - 1) * percent / 100)]
            yield Statistic(f"{name} percentile {percent}", "colour"), (at - 0.5) * unit
    for one, other in ((0, 1), (0, 2), (1, 2)):
        name = f"{COLOUR_CHANNELS[one]} with {COLOUR_CHANNELS[other]}"
        yield Statistic(name, "colour"), _correlation(centred[one], centred[other], _FAINTEST, _FAINTEST)
    saturation = (picture.max(axis=0) - picture.min(axis=0)) / (np.abs(picture.max(axis=0)) + _DARKEST)
    yield Statistic("saturation mean", "colour", is_basic=True), saturation.mean() * 4
    yield Statistic("saturation spread", "colour"), saturation.std() * 8
    tail = np.clip(centred[0] / (lightness.std() + _FAINTEST), -2, 2)
    for part, weight in (("dark", np.maximum(-tail, 0) ** 2), ("light", np.maximum(tail, 0) ** 2)):
        for name, values in zip(COLOUR_CHANNELS[1:], colours[1:] - 0.5, strict=True):
            yield Statistic(f"{name} of {part} parts", "colour"), 16 * (values * weight).mean() / (weight.mean() + 1e-6)


class _Level:
    """What filters find at each pixel of one level of the pyramid."""

    def __init__(self, number: int, contrast: float, lightness: Map, *chroma: Map) -> None:
        self.number, self.contrast = number, contrast
        smooth = _blurred(lightness)
        self.detail, self.chroma = lightness - smooth, [each - _blurred(each) for each in chroma]
        around = _neighbours(smooth)
        top_left, top, top_right, right, bottom_right, bottom, bottom_left, left = around
        down, across = (bottom - top) / 2, (right - left) / 2
        self.edge = np.sqrt(down**2 + across**2)
        # The structure tensor, as a vector at twice the edge's angle.
        self.direction = _blurred(_blurred(np.stack([down**2 - across**2, 2 * down * across, self.edge**2])))
        # The Hessian's eigenvalues are curvature ± ridge.
        twist = (top_left + bottom_right - top_right - bottom_left) / 4
        self.curvature = (top + bottom + left + right) / 2 - 2 * smooth
        self.ridge = np.sqrt(((top + bottom - left - right) / 2) ** 2 + twist**2)
        self.pattern = _binary_patterns(lightness) if number < _PATTERN_LEVELS else None

    def measure(self, cell: Cell) -> Measured:
        scale = f"at {2**self.number} px"
        for name, value, is_basic in self._texture(cell):
            yield Statistic(f"{name} {scale}", "texture", self.number, is_basic), value
        if self.pattern is not None:
            counts = np.bincount(_cut(self.pattern, cell).ravel(), minlength=len(_PATTERNS))
            for name, share in zip(_PATTERNS, counts / counts.sum(), strict=True):
                yield Statistic(f"{name} {scale}", "patterns", self.number), 10 * np.sqrt(share) - 3
        detail, chroma = _cut(self.detail, cell), [_cut(each, cell) for each in self.chroma]
        for name, own in zip(COLOUR_CHANNELS[1:], chroma, strict=True):
            for what, value in (
                ("detail", _log(_size(own) * 200, 0.02)),
                ("skewness", _skewness(own, _FAINTEST / 10)),
                ("with lightness", _correlation(own, detail, _FAINTEST / 10, _FAINTEST)),
            ):
                yield Statistic(f"{name} {what} {scale}", "colour texture", self.number), value

    def _texture(self, cell: Cell) -> Iterator[tuple[str, float, bool]]:
        maps = (self.detail, self.edge, self.curvature, self.ridge, self.direction)
        detail, edge, curvature, ridge, (straight, oblique, energy) = (_cut(each, cell) for each in maps)
        size, bend = _size(detail), np.abs(curvature).mean() + _FAINTEST
        yield "detail", _log(size * self.contrast * 30, 0.003), True
        yield "edges", _log(edge.mean() * self.contrast * 30, 0.003), True
        yield "share of contrast", _log(size * 4, 0.01), True
        yield "sparseness", 4 * np.log((size + _FAINTEST) / (np.abs(detail).mean() + _FAINTEST)) - 1, False
        yield "skewness", _skewness(detail, _FAINTEST), True
        yield "unevenness", np.log(energy + energy.mean() / 100 + _FAINTEST**2).std(), False
        yield "ridges", 4 * _log(ridge.mean() / bend, 0.01), False
        for shade, spots in (("dark", curvature - ridge), ("light", -curvature - ridge)):
            yield f"{shade} spots", 10 * np.maximum(spots, 0).mean() / bend - 1, False
            yield f"area of {shade} spots", 10 * np.sqrt(np.clip(spots / _SPOT - 0.5, 0, 1).mean()) - 1, False
        total = energy.mean() + _FAINTEST**2
        yield "local alignment", 8 * np.sqrt(straight**2 + oblique**2).mean() / total - 4, False
        yield "overall alignment", 4 * np.sqrt(np.hypot(straight.mean(), oblique.mean()) / total) - 1, False


def _binary_patterns(lightness: Map) -> NDArray[np.uint8]:
    """Ojala's uniform local binary patterns: how many neighbours are lighter, or 9 if they do not lie together."""
    # The margin keeps rounding from deciding between equal pixels.
    threshold = lightness + np.float32(_FAINTEST)
    lighter = [neighbour > threshold for neighbour in _neighbours(lightness)]
    count, changes = np.zeros((2, *lightness.shape), np.uint8)
    for at, each in enumerate(lighter):
        count += each
        changes += each != lighter[at - 1]
    return np.where(changes > 2, np.uint8(9), count)


def _neighbours(values: Map) -> list[Map]:
    """The eight, clockwise from the top left."""
    padded, (rows, columns) = np.pad(values, 1, "edge"), values.shape
    return [padded[row : row + rows, column : column + columns] for row, column in _AROUND]


def _blurred(values: Map) -> Map:
    """By the binomial filter ¼ ½ ¼ along the last two axes."""
    padded = np.pad(values, [(0, 0)] * (values.ndim - 2) + [(1, 1)] * 2, "edge")
    padded = padded[..., 1:] + padded[..., :-1]
    padded = padded[..., 1:] + padded[..., :-1]
    padded = padded[..., 1:, :] + padded[..., :-1, :]
    return (padded[..., 1:, :] + padded[..., :-1, :]) / 16


def _cut(values: NDArray[Any], cell: Cell) -> NDArray[Any]:
    """Every pixel that the cell touches."""
    *place, grid = cell
    rows, columns = (
        slice(at * side // grid, -(-(at + 1) * side // grid)) for at, side in zip(place, values.shape[-2:], strict=True)
    )
    return values[..., rows, columns]


def _size(values: Map) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _log(size: float, floor: float) -> float:
    return float(np.log(size + floor))


def _skewness(centred: Map, floor: float) -> float:
    return float(np.arcsinh((centred * centred * centred).mean() / (_size(centred) + floor) ** 3))


def _correlation(one: Map, other: Map, *floors: float) -> float:
    """Stretched towards ±1, as Fisher's transform does."""
    return float(np.arctanh(0.98 * (one * other).mean() / ((_size(one) + floors[0]) * (_size(other) + floors[1]))))
