"""The non-linear part of each column in `[model] splines`. Its straight part is among the table's columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.features.group import Column, FeatureGroup
from surlon.features.splines import term_names
from surlon.features.table import table_levels


class Splines(FeatureGroup):
    name = "splines"
    rows_in_a_block = 2**11

    def columns(self) -> list[Column]:
        return [
            Column(term, "table spline", input=self.study.data.numeric.index(name))
            for name, spline in self.scaling.splines.items()
            for term in term_names(name, spline.knots)
        ]

    def values(self, records: Records, encoded: Any, visits: NDArray[np.int64]) -> Floats:
        latest, features = self.scaling.as_used(table_levels(self.study, records, visits)), []
        for name, spline in self.scaling.splines.items():
            features.append(spline.features(latest[:, self.study.data.numeric.index(name)]))
        return np.hstack([np.zeros((len(visits), 0)), *features])
