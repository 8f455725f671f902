"""One model, from normalisation to the global baseline. Exact and private studies differ only in the estimator."""

from dataclasses import dataclass, replace
from functools import partial

from surlon.core.lockstep import together
from surlon.estimation.descent import Descent
from surlon.estimation.estimator import Estimator, NetworkFit
from surlon.estimation.exact import ExactEstimator
from surlon.estimation.job import Job
from surlon.estimation.private import PrivateEstimator
from surlon.features.scaling import Scaling
from surlon.models.conformance import check_plugin
from surlon.models.fitted import FittedModel
from surlon.models.predictor import Predictor

_OF_THE_COMPETING = "competing event"


@dataclass(frozen=True)
class Fit:
    estimator: Estimator
    model: FittedModel
    chosen: dict[str, str]
    curves: dict[str, Descent]
    notes: tuple[str, ...]
    stopped: str | None
    """Why training ended early. The model is then the best one so far."""


def fit_model(job: Job) -> Fit:
    """A competing event gets a whole model of its own, on the event's normalisation."""
    check_plugin(job.study)
    kind = PrivateEstimator if job.study.is_private else ExactEstimator
    estimator = kind(job)
    if not job.study.data.has_competing:
        return _fit_hazard(estimator, estimator.scaling())
    for_competing = partial(kind, replace(job, training=job.training.replace(cause="competing")))
    # A private plan is spent in order. With scans each cause has its own features, and a site keeps only one's.
    if job.study.is_private or job.study.scan_channels:
        fit = _fit_hazard(estimator, scaling := estimator.scaling())
        other = _fit_competing(for_competing(), scaling)
    else:
        scaling, competing = together(estimator.scaling, for_competing)
        fit, other = together(lambda: _fit_hazard(estimator, scaling), lambda: _fit_competing(competing, scaling))
    return replace(
        fit,
        model=fit.model.with_competing(other.model),
        chosen=fit.chosen | {f"{_OF_THE_COMPETING}: {name}": value for name, value in other.chosen.items()},
        curves=fit.curves | {f"{name}, {_OF_THE_COMPETING}": curve for name, curve in other.curves.items()},
        notes=(
            *fit.notes,
            *(f"{_OF_THE_COMPETING.capitalize()}: {note}" for note in other.notes if note not in fit.notes),
        ),
        stopped=fit.stopped or other.stopped,
    )


def _fit_competing(estimator: Estimator, scaling: Scaling) -> Fit:
    return _fit_hazard(estimator, estimator.adapted(scaling))


def _fit_hazard(estimator: Estimator, scaling: Scaling) -> Fit:
    study = estimator.study
    if estimator.has_events:
        network = estimator.risk_score(scaling)
    else:
        network = NetworkFit(Predictor.untrained(study, scaling).replace(network_weight=0))
    model = FittedModel(
        study=study.without_paths(),
        predictor=network.predictor,
        baseline=estimator.baseline(network.predictor),
        stratified=estimator.job.training if study.model.baseline == "site" else None,
    )
    if study.model.calibrated and estimator.has_events and not network.stopped:
        model = estimator.calibrated(model)
    return Fit(estimator, model, estimator.chosen, network.curves, tuple(estimator.notes), network.stopped)
