"""How inputs are centred and scaled. It comes from sums over training patients, and is stored with the model."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.bundle import Array, Bundle
from surlon.features.history import view_count
from surlon.features.table import column_names
from surlon.study.schema import Study

Statistics = dict[str, Array]

_SPREADS_IN_A_RANGE = 4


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

    def with_statistics(self, group: str, statistics: Statistics) -> Self:
        merged = self.groups.get(group, {}) | {name: np.asarray(value) for name, value in statistics.items()}
        return self.replace(groups=self.groups | {group: merged}) if statistics else self

    def unstandardised(self, features: int) -> Self:
        return self.replace(feature_mean=np.zeros(features), feature_gain=np.ones(features))

    def standardise_table(self, views: NDArray[np.float64]) -> NDArray[np.float64]:
        """(n, views, columns) in units of spread. A value that was never observed becomes the mean."""
        centred = views.copy()
        centred[:, 0] -= self.table_mean
        return np.where(np.isnan(centred), 0, centred) * self.table_gain


def public_scaling(study: Study) -> Scaling:
    """From the public ranges alone, or else 0 to 1: the middle of each, and a quarter of its width."""
    ranges = [study.privacy.bounds.get(name, (0, 1)) for name in column_names(study)]
    low, high = np.reshape(ranges, (-1, 2)).astype(np.float64).T
    dark, bright = study.privacy.image_bounds or study.scans.normalised_range or (0, 1)
    views = view_count(study)
    return Scaling(
        table_mean=(low + high) / 2,
        table_gain=np.tile(_SPREADS_IN_A_RANGE / (high - low), (views, 1)),
        scan_mean=np.full((study.scan_channels, *study.scans.size), (dark + bright) / 2, np.float32),
        scan_gain=np.full((views, study.scan_channels), _SPREADS_IN_A_RANGE / (bright - dark)),
        feature_mean=np.zeros(0),
        feature_gain=np.zeros(0),
    )


def gain_of(spread: NDArray[np.float64], rounding: NDArray[np.float64] | float) -> NDArray[np.float64]:
    """One over `spread`, or 0 where it is no more than `rounding`."""
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > rounding)
