"""Whether a site records a column in another unit than the rest of the federation."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surlon.data.cohort.records import Records
from surlon.study.schema import Study

_ENOUGH_PATIENTS = 10


def scale_warnings(study: Study, records: Records, mean: ArrayLike, sd: ArrayLike) -> list[str]:
    """One warning for each numeric input that is far from the pooled `mean` and `sd`, given in the study's order.

    The warnings hold the site's own figures, so they stay at the site.
    """
    warnings = []
    pooled = zip(np.ravel(mean).tolist(), np.ravel(sd).tolist(), strict=False)
    for name, column, (centre, spread) in zip(study.data.numeric, records.numeric.T, pooled, strict=False):
        known = np.flatnonzero(~np.isnan(column))
        values = column[known[np.diff(records.owner[known], prepend=-1) != 0]]
        if len(values) > 1 and _far(values, centre, spread):
            warnings.append(
                f"'{name}' is {values.mean():.4g} ± {values.std():.3g} here, but {centre:.4g} ± {spread:.3g} over all "
                "sites. One site may record it in another unit, or have a code for missing in it. If that is this "
                "site, correct the table, or convert the column with `scale` in the site's settings. If it is "
                "right, add it to `confirmed` there."
            )
    return warnings


def _far(values: NDArray[np.float64], centre: float, spread: float) -> bool:
    # One site in another unit drags the pooled mean and blows up the pooled SD, until nobody is many pooled SDs away.
    # So distance is measured in the site's own SD, and as a ratio of means.
    if np.isin(values, (0, 1)).all() and 0 <= centre <= 1:
        return False
    own_mean, own_spread = float(values.mean()), float(values.std(ddof=1))
    gap, error = abs(own_mean - centre), own_spread / len(values) ** 0.5
    small, large = sorted([abs(own_mean), abs(centre)])
    # Rare counts, mostly zero, vary by large factors between sites in one unit.
    amounts = np.median(values) > 0 and values.min() >= 0
    if len(values) < _ENOUGH_PATIENTS:
        return bool(amounts and large > 20 * small and gap > 4 * error)
    shifted = gap > 4 * (own_spread or spread)
    multiplied = (
        amounts and gap > 5 * error and (large > 2.5 * small or (large > 1.5 * small and gap > 1.5 * own_spread))
    )
    stretched = len(np.unique(values)) >= _ENOUGH_PATIENTS and not spread / 20 < own_spread < spread * 5
    return bool(shifted or multiplied or stretched)
