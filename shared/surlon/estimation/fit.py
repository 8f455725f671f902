"""One model, from normalisation to the global baseline. Exact and private studies differ only in the estimator."""

from dataclasses import dataclass

from surlon.estimation.descent import Descent
from surlon.estimation.estimator import Estimator, NetworkFit
from surlon.estimation.exact import ExactEstimator
from surlon.estimation.job import Job
from surlon.estimation.private import PrivateEstimator
from surlon.models.conformance import check_plugin
from surlon.models.fitted import FittedModel
from surlon.models.predictor import Predictor


@dataclass(frozen=True)
class Fit:
    estimator: Estimator
    model: FittedModel
    chosen: dict[str, str]
    curves: dict[str, Descent]
    stopped: str | None
    """Why training ended early. The model is then the best one so far."""

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.estimator.notes)


def fit_model(job: Job) -> Fit:
    study = job.study
    check_plugin(study)
    estimator = PrivateEstimator(job) if study.is_private else ExactEstimator(job)
    scaling = estimator.scaling()
    weights = estimator.linear_score(scaling) if study.model.linear_path else scaling.feature_mean
    linear = Predictor(scaling=scaling, linear=weights)
    network = NetworkFit(linear) if study.kind.network is None else estimator.with_network(linear)
    model = FittedModel(
        study=study.without_paths(), predictor=network.predictor, baseline=estimator.baseline(network.predictor)
    )
    if study.model.calibrated and not network.stopped:
        model = estimator.calibrated(model)
    return Fit(estimator, model, estimator.chosen, network.curves, network.stopped)
