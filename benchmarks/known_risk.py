"""A cohort with one input that sets the hazard, and a model that scores by it: what evaluation is measured on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection, scramble
from surlon.data.study_file import load_study
from surlon.estimation.evaluation import evaluate_held_out
from surlon.features.history import view_count
from surlon.features.question import Ask
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.models.predictor import Predictor
from surlon.questions.follow_up import shared_grid
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.forecast import Forecast
from surlon.survival.grid import snap, time_grid
from surlon.survival.metrics.results import Evaluation

HAZARD = 1 / 60
"""Events a month, for a patient whose input is 0."""
EVERYONE = Selection(role="all")


def known_study(min_cell: int = 10, name: str = "study", **prediction: Any) -> Study:
    return load_study(
        {
            "name": name,
            "data": {"time": "time", "event": "event", "time_unit": "months", "numeric": ["x"]},
            "model": {"kind": "cox"},
            "prediction": {"landmarks": [0, 6, 12], "horizons": [12, 24, 48]} | prediction,
            "privacy": {"min_cell": min_cell},
        }
    )


def records_of(x: NDArray[Any], time: NDArray[Any], event: NDArray[Any]) -> Records:
    count = len(x)
    return Records(
        patients=np.arange(count).astype(str),
        keys=scramble(np.arange(count, dtype=np.uint64)),
        offsets=np.arange(count + 1),
        visit_time=np.zeros(count),
        numeric=np.asarray(x, np.float64)[:, None],
        categorical=np.empty((count, 0), np.int32),
        scan_index=np.full(count, -1),
        time=snap(time),
        event=np.asarray(event, bool),
    )


def known_cohort(patients: int, seed: int, effect: float = 1, censoring: float = 1 / 90) -> Records:
    """x is standard normal and the hazard is HAZARD · exp(effect · x). Follow-up ends by month 120."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=patients)
    onset = rng.exponential(np.exp(-effect * x) / HAZARD)
    leaving = np.minimum(rng.exponential(1 / censoring, patients), 120)
    return records_of(x, np.minimum(onset, leaving), onset <= leaving)


def known_model(study: Study, effect: float = 1, hazard: float = HAZARD, follow_up: float = 120) -> FittedModel:
    """The model whose hazard is hazard · exp(effect · x)."""
    views, starts = view_count(study), np.array(study.prediction.starts)
    scaling = Scaling(
        table_mean=np.zeros(1),
        table_gain=np.ones((views, 1)),
        scan_mean=np.zeros((0, *study.scans.size), np.float32),
        scan_gain=np.zeros((views, 0)),
        feature_mean=np.zeros(views),
        feature_gain=np.ones(views),
    )
    edges = time_grid(study.prediction, follow_up)
    baseline = Baseline(
        edges=edges,
        cumulative_hazard=hazard * np.maximum(edges - starts[:, None], 0),
        follow_up=np.full(len(starts), float(follow_up)),
    )
    predictor = Predictor(scaling=scaling, linear=effect * np.eye(views)[0])
    return FittedModel(study=study, predictor=predictor, baseline=baseline)


class _CrossingModel(FittedModel):
    @property
    def proportional(self) -> bool:
        return False

    def forecast(self, records: Records, at: float | NDArray[np.float64], device: str = "cpu") -> Forecast:
        x = records.numeric[records.offsets[:-1], :1]
        return Forecast(x[:, 0], lambda ahead: np.exp(-np.exp(x) * (HAZARD * ahead) ** np.exp(np.sin(5 * x) / 2)))


def crossing_model(study: Study) -> FittedModel:
    """Weibull curves whose shape varies with x, so that they cross. It works with `summed`, not through messages."""
    return _CrossingModel(**dict(known_model(study)))


def split(records: Records, site: NDArray[Any]) -> dict[str, Records]:
    return {str(name): records.take(np.flatnonzero(site == name)) for name in np.unique(site)}


def summed(study: Study, sites: Sequence[Records]) -> Ask:
    """The sites' answers added up directly, without messages."""
    workspaces = [Workspace(study, records) for records in sites]
    return lambda question: np.sum([workspace.ask(question) for workspace in workspaces], axis=0)


def evaluate_everyone(model: FittedModel, sites: Mapping[str, Records] | Records) -> Evaluation:
    ask = summed(model.study, list(sites.values()) if isinstance(sites, Mapping) else [sites])
    return evaluate_held_out(ask, model.study, model, EVERYONE, shared_grid(ask, model.study))
