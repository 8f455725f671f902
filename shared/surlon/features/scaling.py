"""How inputs are centred and scaled. It comes from sums over training patients, and is stored with the model."""

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle


class Components(Bundle):
    """Principal components of scans that were centred and scaled, with the largest variance first."""

    trend: Array
    """(2, pixels) the mean at time 0, and its slope."""
    patient: Array
    """(components, 1 or 2, pixels) how patients differ in level and, in a longitudinal model, in slope."""
    patient_variance: Array
    visit: Array
    """(components, pixels) how one visit departs from the patient's line. Only a longitudinal model has them."""
    visit_variance: Array

    @property
    def noise(self) -> float:
        """The variance in any other direction, taken to be that of the weakest component."""
        return float(np.append(self.patient_variance, self.visit_variance).min(initial=1))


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
    drift: Array | None = None
    """(summaries,) how far each summary of a scan moves in a unit of time, in the average patient."""
    components: Components | None = None
    detail: Array | None = None
    """(patches, channels, pixels) a fine pattern for each patch, whose strength is then one more summary."""

    def standardise_table(self, views: NDArray[np.float64]) -> NDArray[np.float64]:
        """(n, views, columns) in units of spread. A value that was never observed becomes the mean."""
        centred = views.copy()
        centred[:, 0] -= self.table_mean
        return np.where(np.isnan(centred), 0, centred) * self.table_gain
