"""How inputs are centred and scaled. It comes from sums over training patients, and is stored with the model."""

import numpy as np
from numpy.typing import NDArray

from surlon.bundle import Array, Bundle


class Scaling(Bundle):
    """A gain is one over a spread, or 0 for an input that never varied."""

    table_mean: Array
    """(columns,)"""
    table_gain: Array
    """(views, columns)"""
    scan_mean: Array
    """(channels, *size) the mean scan."""
    scan_gain: Array
    """(views, channels)"""
    feature_mean: Array
    """(features,) of the linear score's features."""
    feature_gain: Array
    """(features,)"""

    def standardise_table(self, views: NDArray[np.float64]) -> NDArray[np.float64]:
        """(n, views, columns) in units of spread. A value that was never observed becomes the mean."""
        centred = views.copy()
        centred[:, 0] -= self.table_mean
        return np.where(np.isnan(centred), 0, centred) * self.table_gain
