"""A trained model: all that a prediction needs."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.core.bundle import Bundle
from surlon.core.devices import within_memory
from surlon.data.cohort.records import Records
from surlon.models.files import read_model, write_model
from surlon.models.kinds import kind_of
from surlon.models.predictor import Predictor
from surlon.models.promise.mixture import Mixture, exposure_until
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
        return not kind_of(self.study).mixture

    def forecast(self, records: Records, at: float | NDArray[np.float64], device: str = "cpu") -> Forecast:
        """For every patient in `records`, from their visits up to `at`, given that they are event-free then."""
        return self.forecasts(records, np.broadcast_to(np.asarray(at, np.float64), len(records))[:, None], device)[0]

    def forecasts(self, records: Records, at: NDArray[np.float64], device: str = "cpu") -> list[Forecast]:
        """A `forecast` for each column of `at`, shaped (patients, times), at little more than the cost of one."""
        outputs = within_memory(lambda: self.predictor.outputs_over_time(self.study, records, at, device), device)
        return [self._forecast(own, times) for own, times in zip(outputs.unbind(1), at.T, strict=True)]

    def _forecast(self, outputs: torch.Tensor, times: NDArray[np.float64]) -> Forecast:
        score = outputs[:, 0].numpy()
        distinct, which = np.unique(times, return_inverse=True)

        def survival(horizons: NDArray[np.float64]) -> NDArray[np.float64]:
            horizons = np.asarray(horizons, np.float64)
            if kind_of(self.study).mixture:
                exposure = torch.from_numpy(exposure_until(self.study, self.baseline, distinct, horizons)[which])
                mixture = Mixture.of(outputs, self.study.model.promise.components)
                return mixture.log_survival(exposure).exp().clamp(max=1).numpy()
            hazard = self.baseline.between(self.study.prediction, distinct, horizons)
            return np.exp(-hazard[which] * np.exp(score)[:, None])

        if self.calibration is None:
            return Forecast(score, survival)
        return Forecast(score, self.calibration.apply(self.study.prediction, times, survival))

    def save(self, folder: Path | str) -> None:
        write_model(Path(folder), self)


def load_model(source: FittedModel | Path | str) -> FittedModel:
    """The model in a run's `model` folder."""
    return source if isinstance(source, FittedModel) else read_model(Path(source), FittedModel)
