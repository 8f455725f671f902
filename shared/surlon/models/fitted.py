"""A trained model: all that a prediction needs."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from surlon.bundle import Bundle
from surlon.cohort.records import Records
from surlon.models.devices import within_memory
from surlon.models.files import read_model, write_model
from surlon.models.predictor import Predictor
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.forecast import Forecast


class FittedModel(Bundle):
    study: Study
    predictor: Predictor
    baseline: Baseline

    @property
    def proportional(self) -> bool:
        """Whether one score orders the patients at every horizon."""
        return True

    def forecast(self, records: Records, at: float | NDArray[np.float64], device: str = "cpu") -> Forecast:
        """For every patient in `records`, from their visits up to `at`, given that they are event-free then."""
        times = np.broadcast_to(np.asarray(at, np.float64), len(records))
        score = within_memory(lambda: self.predictor.scores(self.study, records, times, device), device)
        distinct, which = np.unique(times, return_inverse=True)

        def survival(horizons: NDArray[np.float64]) -> NDArray[np.float64]:
            hazard = self.baseline.between(self.study.prediction, distinct, np.asarray(horizons, np.float64))
            return np.exp(-hazard[which] * np.exp(score)[:, None])

        return Forecast(score, survival)

    def save(self, folder: Path | str) -> None:
        write_model(Path(folder), self)


def load_model(source: FittedModel | Path | str) -> FittedModel:
    """The model in a run's `model` folder."""
    return source if isinstance(source, FittedModel) else read_model(Path(source), FittedModel)
