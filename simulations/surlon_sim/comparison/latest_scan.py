"""The same model, shown only each patient's latest scan: what the history of scans adds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from surlon.data.cohort.records import Records
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study
from surlon.survival.forecast import Forecast
from surlon.survival.grid import snap


def with_latest_scan(records: Records, at: float) -> Records:
    """Without the scans before each patient's latest by `at`. The table keeps its history."""
    seen = np.flatnonzero((records.scan_index >= 0) & (records.visit_time <= snap(at)))
    latest = np.full(len(records), -1)
    latest[records.owner[seen]] = seen
    is_latest = np.arange(len(records.owner)) == latest[records.owner]
    return replace(records, scan_index=np.where(is_latest, records.scan_index, -1))


@dataclass(frozen=True)
class LatestScanModels:
    """Which scan is the latest depends on the landmark, so each landmark has its own model."""

    by_start: Mapping[float, FittedModel]

    @property
    def proportional(self) -> bool:
        return all(model.proportional for model in self.by_start.values())

    def forecast(self, records: Records, at: float, device: str = "cpu") -> Forecast:
        return self.by_start[at].forecast(with_latest_scan(records, at), at, device)


def train_on_latest_scan(
    study: Study, sites: Mapping[str, Records], train: Callable[[Study, Mapping[str, Records]], FittedModel]
) -> LatestScanModels:
    models = {}
    for landmark, start in zip(study.prediction.landmarks, study.prediction.starts, strict=True):
        latest = {name: with_latest_scan(records, start) for name, records in sites.items()}
        models[start] = train(study.with_settings(prediction={"landmarks": [landmark]}), latest)
    return LatestScanModels(models)
