"""The network: each candidate setting trains until validation stops it, and the best is refitted on everyone."""

from dataclasses import dataclass, field
from itertools import product
from math import ceil
from typing import NamedTuple

import numpy as np

from surlon.estimation.descent import Descent, DivergedError, descend
from surlon.estimation.estimator import Estimator
from surlon.estimation.losses import NetworkLoss, NetworkSetting
from surlon.models.predictor import Predictor

_REFIT_RATE = 0.3
# What the network must add to the validation log likelihood of the linear score. Less is usually the luck of the step.
_EVIDENCE = 2.0
# The fewer the events, the more a lucky step costs. With this many validation events, twice the evidence is needed.
_FEW_EVENTS = 40


class _Candidate(NamedTuple):
    smoothness: float
    penalizer: float
    smooths: bool
    """Whether the network projects patches, without which smoothness means nothing."""

    def __str__(self) -> str:
        return f"smoothness {self.smoothness:g}, " * self.smooths + f"penalizer {self.penalizer:g}"


@dataclass(frozen=True)
class NetworkFit:
    predictor: Predictor
    validated: Predictor | None
    """The same before its refit: it has not trained on the first inner fold."""
    curves: dict[str, Descent] = field(default_factory=dict)
    chosen: dict[str, str] = field(default_factory=dict)
    stopped: str | None = None
    """Why training could not go on, if it could not."""


def fit_network(estimator: Estimator, linear: Predictor, for_validation: Predictor | None) -> NetworkFit:
    """`linear` holds the scaling and the linear score; `for_validation` is the same without the first inner fold."""
    study, candidates, curves = estimator.study, _candidates(estimator), dict[str, Descent]()
    training, validated = study.training, None

    def on(score: Predictor, candidate: _Candidate) -> NetworkSetting:
        untrained = Predictor.untrained(study, score.scaling, candidate.smoothness).replace(linear=score.linear)
        return NetworkSetting(untrained, candidate.penalizer, training.learning_rate)

    def train(
        loss: NetworkLoss, what: str, steps: int, *, patience: int | None = None, inherit: bool = True
    ) -> Descent:
        earlier = loss.job.checkpoint.inherited(loss.job.stage(what), Descent) if inherit else None
        jump = None
        if earlier and len(earlier.weights) in (len(loss.start), len(loss.penalty.l1)):
            jump = np.pad(earlier.validated_weights, (0, len(loss.start) - len(earlier.weights)))
        return descend(loss, what, loss.start, steps, patience=patience, burn_in=estimator.burn_in, jump=jump)

    try:
        if for_validation is None:
            best, steps = candidates[0 if study.is_private else len(candidates) // 2], estimator.network_steps()
            setting = on(linear, best)
        else:
            for candidate in candidates:
                loss = estimator.network_loss(on(for_validation, candidate), validate=True)
                curves[str(candidate)] = train(
                    loss, f"network, {candidate}", training.max_steps, patience=training.patience
                )
            best, steps = _validated_choice(estimator, candidates, curves)
            validated = on(for_validation, best).predictor
            if steps:
                validated = validated.replace(network=loss.predictor(curves[str(best)].validated_weights).network)
            # Going on from the validated weights keeps what was found there; a fresh start often takes another path.
            going_on = validated.replace(scaling=linear.scaling, linear=linear.linear)
            setting = NetworkSetting(going_on, best.penalizer, training.learning_rate * _REFIT_RATE)
        predictor = setting.predictor
        if steps:
            loss, stage = (
                estimator.network_loss(setting, validate=False),
                "network" if study.is_private else "network, refit",
            )
            curves["refit"] = train(loss, stage, ceil(steps / 2) if validated else steps, inherit=not validated)
            predictor = loss.predictor(curves["refit"].weights)
        elif not study.model.linear_path:
            estimator.notes.append(
                "No training step improved the validation loss, so the model is an untrained network."
            )
    except DivergedError as error:
        weights = loss.start if error.state.last_good is None else error.state.last_good
        return NetworkFit(loss.predictor(weights), None, curves, stopped=str(error))
    chosen = {"network penalizer": f"{best.penalizer:g}", "network steps": str(steps)}
    return NetworkFit(
        predictor, validated, curves, chosen | ({"smoothness": f"{best.smoothness:g}"} if best.smooths else {})
    )


def _validated_choice(
    estimator: Estimator, candidates: list[_Candidate], curves: dict[str, Descent]
) -> tuple[_Candidate, int]:
    """The best candidate and its steps. No steps, unless it clearly improves on a linear score that it stands on."""
    study, events = estimator.study, estimator.validation_events
    best = min(candidates, key=lambda candidate: min(curves[str(candidate)].validation_loss.values()))
    steps, losses = curves[str(best)].best_step, curves[str(best)].validation_loss
    evidence = (losses[0] - losses[steps]) * events / (1 + _FEW_EVENTS / events)
    # Each candidate is one more chance of a lucky step.
    return (candidates[0], 0) if study.model.linear_path and evidence < _EVIDENCE * len(candidates) else (best, steps)


def _candidates(estimator: Estimator) -> list[_Candidate]:
    study = estimator.study
    model, training = study.model, study.training
    smoothness = study.kind.smoothness if study.scan_channels else (0,)
    given = training.network_penalizer if model.linear_path else training.penalizer
    tried = smoothness if model.smoothness is None else [model.smoothness]
    penalizers = estimator.network_penalizers if given is None else [given]
    return [_Candidate(*setting, smooths=any(smoothness)) for setting in product(tried, penalizers)]
