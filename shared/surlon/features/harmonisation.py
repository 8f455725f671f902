"""Scanners' effects on the scans' features: ComBat's location model (Johnson, Li and Rabinovic 2007).

A scanner's mean feature is the pooled mean, plus what its patients' outcomes explain, plus its own effect. The
coordinator pools only the hyperparameters. Each site finds its own effects from them, and never sends one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.records import Records
from surlon.features.cells import NullModel
from surlon.features.scanners import Scanner, count_and_mean, patient_values, scanner_names
from surlon.features.workspace import Workspace
from surlon.study.schema import Study

_STANDARD_ERRORS = 2
"""An effect past this many is shrunk less than its block's prior would have it."""


class Harmonisation(Bundle):
    """The hyperparameters, for each standardised column that reads scans. No saved model holds them."""

    null: NullModel
    """Of the training patients."""
    centre: Array
    """(columns + 1,) the pooled means, and last that of the martingale residual."""
    variance: Array
    """(columns,) over all training patients."""
    between: Array
    """(columns,) the variance of scanners' effects, over that of patients within a scanner."""
    kept: Array
    """(columns,) how far a scanner's mean moves with its mean residual because its patients differ."""

    def effects(self, site: Workspace, features: Floats) -> Iterator[tuple[Scanner, Floats]]:
        """The empirical-Bayes effect of each of the site's scanners, from every row's uncorrected `features`."""
        for scanner, values in patient_values(site, self.null, features):
            count, mean = count_and_mean(values)
            count, distance = count[:-1], mean - self.centre
            effect = distance[:-1] - self.kept * distance[-1]
            # A normal prior alone would leave most of an effect that lies in a few columns, or at one of many sites.
            chance, size = _STANDARD_ERRORS**2 * self.variance, count * effect**2
            large = 1 - np.divide(chance, size, out=np.ones_like(size), where=size > chance)
            yield scanner, effect * np.maximum(count * self.between / (1 + count * self.between), large)


class ScannerEffects(Bundle):
    """What a trained model keeps: one number for each scanner, its effect on the linear score."""

    by_site: bool = False
    """Whether the names begin with the site's. A site's own copy knows only that site."""
    shifts: dict[str, float]
    unit: Array
    """(columns,) the least change in the scans' features that adds 1 to the score."""

    def at(self, study: Study, records: Records, visits: NDArray[np.int64]) -> Floats:
        """(len(visits),) NaN for a scanner that is not known, and 0 without a scan."""
        names: NDArray[Any] = scanner_names(study, records, visits, by_site=self.by_site)
        scanned = scanner_names(study, records, visits, by_site=False) != np.array(None)
        return np.where(scanned, [self.shifts.get(name, np.nan) for name in names], 0)
