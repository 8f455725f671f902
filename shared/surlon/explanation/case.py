"""One patient's history up to the time of a prediction, and the model that makes it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.records import Records
from surlon.features.design import Design
from surlon.features.patches import read_scans
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study


@dataclass(frozen=True, eq=False)
class Case:
    model: FittedModel
    history: Records
    """One patient, with no visit after `at`."""
    at: float
    device: str = "cpu"
    departures: NDArray[np.float32] | None = None
    """Where in each picture its descriptors come from, as `departures_of` gives it."""

    @classmethod
    def of(cls, model: FittedModel, records: Records, patient: int, at: float, device: str = "cpu") -> Self:
        """The patient at this position in `records`."""
        chosen = np.array([patient])
        return cls(model, records.take(chosen, records.visits_by(at)[chosen]), at, device)

    @property
    def study(self) -> Study:
        return self.model.study

    @cached_property
    def design(self) -> Design:
        return Design(self.study, self.model.predictor.scaling)

    @cached_property
    def scanned(self) -> NDArray[np.int64]:
        """The visits that have a scan."""
        return np.flatnonzero(self.history.scan_index >= 0)

    @cached_property
    def scans(self) -> NDArray[np.float32]:
        """(scanned visits, channels, *size)"""
        return read_scans(self.history, self.scanned).numpy()

    @cached_property
    def score(self) -> float:
        return float(self.scores(self.history)[0])

    def scores(self, histories: Records) -> NDArray[np.float64]:
        """The whole model's score for the event, for each of some altered `copies`."""
        return self.model.of_cause("event").forecast(histories, self.at, self.device).score

    def copies(self, count: int, **changes: NDArray[np.generic]) -> Records:
        """The patient `count` times over, with some fields of `Records` replaced."""
        return replace(self.history.take(np.zeros(count, np.int64)), **changes)  # type: ignore[arg-type]

    def when(self, time: float) -> str:
        """Such as "month 12"."""
        return f"{self.study.data.time_unit[:-1]} {round(time, 2):g}"
