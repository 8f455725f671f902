"""Stored statistics are rounded by more than one patient can move them, so two models do not show who was added.

With `min_cell = 1` nothing is rounded, and the fit is the pooled one.
"""

import numpy as np
from numpy.typing import ArrayLike

from surlon.core.arrays import Floats
from surlon.study.schema import Study

_PATIENTS_IN_A_STEP = 16
"""A patient who is one standard deviation out moves a mean by this share of a step, or less."""


def _step(patients: ArrayLike, statistics: int) -> Floats:
    """In standard deviations. A power of two, so that cohorts of about one size have the same.

    The more statistics there are, the more of them lie near a boundary, and together those would point to a patient.
    """
    return 2.0 ** np.minimum(np.ceil(np.log2(max(_PATIENTS_IN_A_STEP, 2 * statistics) / np.maximum(patients, 1))), -1)


def rounded_gain(study: Study, gain: Floats, patients: ArrayLike) -> Floats:
    if study.privacy.min_cell == 1:
        return gain
    step = _step(patients, len(np.unique(gain)))
    return np.where(gain > 0, 2 ** (np.rint(np.log2(gain + (gain == 0)) / step) * step), 0)


def rounded_mean(
    study: Study, mean: Floats, gain: Floats, patients: ArrayLike, statistics: int | None = None
) -> Floats:
    """To a power of two, of about `_step` standard deviations. The mean of an input that is not used becomes 0."""
    if study.privacy.min_cell == 1:
        return mean
    step = _step(patients, statistics or mean.size) * 2.0 ** np.rint(-np.log2(gain + (gain == 0)))
    return np.rint(mean / step) * step * (gain > 0)
