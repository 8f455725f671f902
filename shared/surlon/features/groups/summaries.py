"""The summaries of the table's inputs, which make the linear score an additive model."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.features.group import Column, FeatureGroup
from surlon.features.groups.table import indicator_scale
from surlon.features.summaries import summaries_of, summary_spans, summary_values

_SCALES = {"rank": 0.6, "bend": 0.3, "mean bend": 0.3}
_OTHER_SCALE = 0.65


class TableSummaries(FeatureGroup):
    """It has no column for a summary that is rare, that never varies, or that the cohort is too small for."""

    name = "summaries"
    rows_in_a_block = 2**11

    def columns(self) -> list[Column]:
        fitted, inputs, columns = summaries_of(self.study, self.scaling), self.study.data.inputs, []
        for summary, span in summary_spans(self.study).items():
            for at in np.flatnonzero(fitted.scored[span]).tolist():
                scale = _SCALES.get(summary, _OTHER_SCALE)
                if summary == "missing":
                    scale *= indicator_scale(fitted.gain[span][at])
                columns.append(Column(f"{inputs[at]} {summary}", f"table {summary}", input=at, scale=scale))
        return columns

    def values(self, records: Records, encoded: Any, visits: NDArray[np.int64]) -> Floats:
        values = summary_values(self.study, self.scaling, records, visits)
        return np.nan_to_num(values[:, summaries_of(self.study, self.scaling).scored])
