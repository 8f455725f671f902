"""One model, from normalisation to the global baseline. Exact and private studies differ only in the estimator."""

from dataclasses import dataclass

from surlon.estimation.descent import Descent
from surlon.estimation.estimator import Estimator, LinearFit
from surlon.estimation.exact import ExactEstimator
from surlon.estimation.job import Job
from surlon.estimation.network import NetworkFit, fit_network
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
    """Why training ended early. The model is then the last one whose loss was finite."""

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.estimator.notes)


def fit_model(job: Job) -> Fit:
    study = job.study
    check_plugin(study)
    estimator = PrivateEstimator(job) if study.is_private else ExactEstimator(job)
    scaling = estimator.scaling()
    linear = estimator.linear_score(scaling) if study.model.linear_path else LinearFit(scaling.feature_mean)
    predictor = Predictor(scaling=scaling, linear=linear.weights)

    validated = (linear.without_validation or predictor) if estimator.can_validate else None
    network = (
        NetworkFit(predictor, validated) if study.kind.network is None else fit_network(estimator, predictor, validated)
    )

    model = FittedModel(
        study=study.without_paths(), predictor=network.predictor, baseline=estimator.baseline(network.predictor)
    )
    chosen = estimator.chosen | linear.chosen | network.chosen
    if study.model.calibrated and network.validated and not network.stopped:
        model = estimator.calibrated(model, network.validated)
        chosen["isotonic calibration"] = str(model.calibration)
    return Fit(estimator, model, chosen, network.curves, network.stopped)
