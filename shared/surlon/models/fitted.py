"""A trained model: all that a prediction needs."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.bundle import Bundle
from surlon.core.devices import within_memory
from surlon.data.cohort.records import Records
from surlon.features.workspace import Workspace
from surlon.models.objectives.base import objective_of
from surlon.models.predictor import Predictor
from surlon.models.scanner_effects import predictor_at
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.forecast import Forecast
from surlon.survival.isotonic import Calibration


class FittedModel(Bundle):
    study: Study
    predictor: Predictor
    baseline: Baseline
    calibration: Calibration | None = None

    @property
    def proportional(self) -> bool:
        """Whether one score orders the patients at every horizon."""
        return objective_of(self.study).proportional

    def at_sites(self, sites: Sequence[Workspace]) -> Self:
        """A model that has just trained, with the effects of these sites' scanners. The coordinator's has none."""
        return self.replace(predictor=predictor_at(self.study, self.predictor, sites))

    def forecast(self, records: Records, at: float | NDArray[np.float64], device: str = "cpu") -> Forecast:
        """For every patient in `records`, from their visits up to `at`, given that they are event-free then."""
        return self.forecasts(records, np.broadcast_to(np.asarray(at, np.float64), len(records))[:, None], device)[0]

    def forecasts(self, records: Records, at: NDArray[np.float64], device: str = "cpu") -> list[Forecast]:
        """A `forecast` for each column of `at`, shaped (patients, times), at little more than the cost of one."""
        outputs = within_memory(lambda: self.predictor.outputs_over_time(self.study, records, at, device), device)
        return [self._forecast(records, own, times) for own, times in zip(outputs.unbind(1), at.T, strict=True)]

    def _forecast(self, records: Records, outputs: torch.Tensor, times: NDArray[np.float64]) -> Forecast:
        objective, score = objective_of(self.study)(self.study, self.baseline), outputs[:, 0].numpy()
        equivalent = self.baseline.equivalent_time(self.study.prediction, times, records.latest_input_by)

        def survival(horizons: NDArray[np.float64]) -> NDArray[np.float64]:
            return objective.survival(outputs, times, np.asarray(horizons, np.float64), equivalent)

        if self.calibration is None:
            return Forecast(score, survival)
        return Forecast(score, self.calibration.apply(self.study.prediction, equivalent, survival))
