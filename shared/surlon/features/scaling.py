"""How inputs are centred and scaled. It comes from sums over training patients, and is stored with the model."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.bundle import Array, Bundle
from surlon.features.harmonisation import Harmonisation, ScannerEffects
from surlon.features.history import view_count
from surlon.features.splines import QUANTILES, Spline
from surlon.features.table import column_names
from surlon.study.schema import Study

Statistics = dict[str, Array]

PRIVATE_KNOTS = 4
_SPREADS_IN_A_RANGE = 4
_TABLE_LIMIT = 8.0


class Summaries(Bundle):
    """How the table's inputs are ranked, and how the summaries of their histories are centred and scaled."""

    knots: Array
    """(numeric columns, knots) ascending values, or all the same for a column that is not ranked."""
    scores: Array
    """The normal score of each knot."""
    mean: Array
    """(summaries,)"""
    gain: Array
    """(summaries,) 0 for one that is not used."""
    scored: Array
    """(summaries,) those that the linear score has. A network has all."""

    @property
    def ranked(self) -> NDArray[np.bool_]:
        return self.knots[:, -1] > self.knots[:, 0]


class Scaling(Bundle):
    """A gain is one over a spread, or 0 for an input that never varied."""

    table_mean: Array
    """(columns,)"""
    table_gain: Array
    """(views, columns)"""
    scan_mean: Array
    """(channels, *size) flat in each patch, at that patch's mean. Format 1 stored the mean scan itself."""
    scan_gain: Array
    """(views, channels)"""
    feature_mean: Array
    """(features,) of the linear score's features."""
    feature_gain: Array
    """(features,)"""
    groups: dict[str, Statistics] = Field(default_factory=dict)
    """What each feature group has pooled, by the group's name."""
    table_limit: float | None = None
    """The largest standardised value, where a scale was found privately and may have missed rare large values."""
    # Left out where there are none, so that a question is byte for byte the one whose answer a ledger holds.
    harmonisation: Harmonisation | None = Field(None, exclude_if=lambda value: value is None)
    """While a model trains. Each site removes its own scanners' effects by it."""
    scanner_effects: ScannerEffects | None = Field(None, exclude_if=lambda value: value is None)
    """Once it has trained."""
    summaries: Summaries | None = Field(None, exclude_if=lambda value: value is None)
    splines: dict[str, Spline] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """By column. One with too few different values has none."""

    def with_statistics(self, group: str, statistics: Statistics) -> Self:
        merged = self.groups.get(group, {}) | {name: np.asarray(value) for name, value in statistics.items()}
        return self.replace(groups=self.groups | {group: merged}) if statistics else self

    @property
    def scan_views(self) -> NDArray[np.bool_]:
        """(views, 1) those that the scans' features have. A view is left out if its sums would show a few patients."""
        return np.count_nonzero(self.scan_gain, axis=1)[:, None] > 0

    @property
    def ranges(self) -> NDArray[np.float64]:
        """(columns, 2) those that `public_scaling` made it from."""
        return self.table_mean[:, None] + np.outer(gain_of(self.table_gain[0], 0), [-0.5, 0.5]) * _SPREADS_IN_A_RANGE

    @property
    def limits(self) -> NDArray[np.float64]:
        """(2, columns) the lowest and the highest value that `table_limit` leaves as it is."""
        reach = np.inf if self.table_limit is None else self.table_limit * gain_of(self.table_gain[0], 0)
        return np.stack([self.table_mean - reach, self.table_mean + reach])

    def as_used(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """(n, columns) in their own units, as `standardise_table` takes them."""
        return np.where(np.isnan(values), self.table_mean, values).clip(*self.limits)

    def unstandardised(self, features: int) -> Self:
        return self.replace(feature_mean=np.zeros(features), feature_gain=np.ones(features))

    def standardise_table(self, views: NDArray[np.float64]) -> NDArray[np.float64]:
        """(n, views, columns) in units of spread. A value that was never observed becomes the mean."""
        standardised, gain = views.copy(), self.table_gain[: views.shape[1]]
        standardised[:, 0] -= self.table_mean
        np.copyto(standardised, 0, where=np.isnan(standardised))
        standardised *= gain
        return standardised if self.table_limit is None else standardised.clip(-self.table_limit, self.table_limit)


def lacks_range(study: Study) -> NDArray[np.bool_]:
    """(columns + channels,) the inputs whose range a private study has to find."""
    bounds, pixels = study.privacy.bounds, study.privacy.image_bounds or study.scans.normalised_range
    unbounded = set(study.data.numeric).difference(bounds)
    columns = [name in unbounded for name in column_names(study)]
    return np.array(columns + [pixels is None] * study.scan_channels, bool) & study.is_private


def public_scaling(study: Study, found: NDArray[np.float64] | None = None) -> Scaling:
    """From each input's range, or else 0 to 1: its middle, and a quarter of its width.

    `found` has a row of lowest and highest for each input that `lacks_range`.
    """
    columns = [study.privacy.bounds.get(name, (0, 1)) for name in column_names(study)]
    pixels = [study.privacy.image_bounds or study.scans.normalised_range or (0, 1)] * study.scan_channels
    ranges, lacking = np.reshape(columns + pixels, (-1, 2)).astype(np.float64), lacks_range(study)
    if found is not None:
        ranges[lacking] = found
    table_mean, scan_mean = np.split(ranges.mean(1), [len(columns)])
    gains = np.tile(_SPREADS_IN_A_RANGE / (ranges[:, 1] - ranges[:, 0]), (view_count(study), 1))
    splined = {name: ranges[study.data.numeric.index(name)] for name in study.model.splines}
    knots = {name: np.interp(QUANTILES[PRIVATE_KNOTS], (0, 1), ends) for name, ends in splined.items()}
    return Scaling(
        table_mean=table_mean,
        table_gain=gains[:, : len(columns)].copy(),
        scan_mean=np.multiply.outer(scan_mean, np.ones(study.scans.shape)).astype(np.float32),
        scan_gain=gains[:, len(columns) :].copy(),
        feature_mean=np.zeros(0),
        feature_gain=np.zeros(0),
        table_limit=_TABLE_LIMIT if lacking[: len(columns)].any() else None,
        splines={name: Spline(knots=own, mix=np.zeros((len(own), len(own) - 2))) for name, own in knots.items()},
    )


def gain_of(spread: NDArray[np.float64], rounding: NDArray[np.float64] | float) -> NDArray[np.float64]:
    """One over `spread`, or 0 where it is no more than `rounding`."""
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > rounding)
