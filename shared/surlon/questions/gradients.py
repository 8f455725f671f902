"""Gradients of a separable objective: one vector a patient, for all of their visits and landmarks."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.features.design import Design
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.models.objectives.full_likelihood import residuals, separable_objective
from surlon.models.optimisers import Adam, ElasticNet, StepRule
from surlon.models.patient_gradients import PatientLoss
from surlon.models.predictor import Predictor
from surlon.privacy.noise import within_range
from surlon.privacy.release import Gaussian, Release
from surlon.questions.allocation import Stage
from surlon.questions.bounded import BoundedQuestion, blank_predictor, require_form
from surlon.questions.patient_inputs import LARGEST, PreparedPatients, cohort_of, example_patients, scaled_features
from surlon.questions.plan import plan_of
from surlon.questions.scorers import ModelScorer
from surlon.study.schema import Study
from surlon.survival.baseline import PiecewiseHazard

SHIFT_SCALE = 0.25
"""A baseline's coordinates count this much in the linear score's gradient, so that they take little of its norm."""


def bounded_residuals(expected: Tensor, event: Tensor, room: Tensor) -> Tensor:
    """(…, pieces) expected less observed events, whose sum lies within ± `room` and has mean zero at the true model.

    Clipping a residual biases the fit, because its long tail is all on one side: those who outlive a high risk. Here
    each moment of follow-up gets the largest weight, up to 1, at which an event then would leave the residual in its
    room, and follow-up stops when the weighted expected events fill it. No weight looks ahead to the outcome, so the
    residual stays a martingale.
    """
    so_far, first_weight = expected.cumsum(-1), room.clamp(max=1)
    rising = so_far.minimum(-first_weight.log())
    weight = first_weight * rising.exp()
    weighted = weight - first_weight + so_far - rising
    return weighted.minimum(room).diff(prepend=torch.zeros_like(room)) - event * weight * (weighted <= room)


class Gradient(BoundedQuestion):
    """A gradient in some weights, and then in a shift of each of the baseline's pieces."""

    log_hazard: Array
    """(landmarks, pieces)"""

    @property
    @abstractmethod
    def weights(self) -> Floats: ...

    @abstractmethod
    def moved(self, change: Floats) -> Self:
        """The same question, at its weights and baseline plus `change`."""

    def check(self, study: Study) -> None:
        super().check(study)
        require_form("baseline", self.log_hazard, plan_of(study).blank_hazard().log_hazard)

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(self.weights) + len(plan_of(study).pieces) - 1,)


class LinearGradient(Gradient):
    reveals: ClassVar[str] = (
        "the gradient of the loss in the linear score's weights, with each patient's part limited in size (clipped)"
    )

    purpose: Literal["relevance", "linear score"]
    scaling: Scaling
    scale: Array
    """(features,) a weight is its scale times its coefficient, so the scale says where the clipped norm is spent."""
    coefficients: Array
    bounds_residuals: bool = True
    """Otherwise clipping alone bounds the gradient, which biases the fit."""
    shift_gain: float = 1
    """How much faster the baseline moves than its small share of the gradient would have it."""

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return plan_of(study).has("linear score" if study.training.strategy == "exact" else "relevance")

    def planned_stage(self) -> Stage:
        return self.purpose

    @property
    def weights(self) -> Floats:
        return self.coefficients

    def moved(self, change: Floats) -> Self:
        step, shift = np.split(change, [len(self.coefficients)])
        log_hazard = self.log_hazard + self.shift_gain * SHIFT_SCALE * shift
        return self.replace(coefficients=self.coefficients + step, log_hazard=log_hazard)

    def check(self, study: Study) -> None:
        super().check(study)
        blank = Design.blank(study).scaling
        given = self.scaling, self.scale, self.coefficients
        require_form("linear score", given, (blank, blank.feature_mean, blank.feature_mean))

    def per_patient(self, site: Workspace, bound: float | None = None) -> list[Tensor]:
        """(patients, used features) and (patients, pieces): each landmark's residual times its features.

        With `bound`, their length hardly passes it, so that clipping has almost nothing left to do.
        """
        features, cohort = (
            scaled_features(site, self.selection, self.scaling, self.scale),
            cohort_of(site, self.selection),
        )
        # Not a matrix product, whose rounding depends on a patient's place among the others.
        score = (features * torch.tensor(self.coefficients[self.scale != 0]).clamp(-LARGEST, LARGEST)).sum(2)
        excess = residuals(score, torch.tensor(self.log_hazard), cohort.share, cohort.event)
        if bound is not None:
            length = (features.square().sum(2, keepdim=True) + SHIFT_SCALE**2).sqrt()
            excess = bounded_residuals(excess + cohort.event, cohort.event, bound / length)
        excess = excess / features.shape[1]
        return [(excess.sum(2, keepdim=True) * features).sum(1), SHIFT_SCALE * excess.sum(1)]

    def total(self, site: Workspace, release: Release) -> Floats:
        total = np.zeros(self.shape(site.study))
        used = np.append(self.scale != 0, np.ones(self.log_hazard.shape[1], bool))
        bound = release.sensitivity if isinstance(release, Gaussian) and self.bounds_residuals else None
        total[used] = release.total(self.per_patient(site, bound))
        return total


class NetworkGradient(Gradient):
    reveals: ClassVar[str] = (
        "the gradient of the loss in the network's weights, over a secret random sample, with each patient's part "
        "limited in size (clipped)"
    )

    stage: ClassVar[Stage] = "network"

    predictor: Predictor
    dropout_seed: int | None = Field(None, ge=0, lt=2**64)

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return super().applies_to(study) and study.training.strategy == "exact"

    @property
    def weights(self) -> Floats:
        assert self.predictor.network is not None
        return self.predictor.network

    def moved(self, change: Floats) -> Self:
        step, shift = np.split(change, [len(self.weights)])
        return self.replace(
            predictor=self.predictor.replace(network=(self.weights + step).astype(np.float32)),
            log_hazard=self.log_hazard + shift,
            dropout_seed=None if self.dropout_seed is None else self.dropout_seed + 1,
        )

    def check(self, study: Study) -> None:
        super().check(study)
        require_form("model", self.predictor, blank_predictor(study))

    def per_patient(self, site: Workspace, release: Release) -> Iterator[tuple[NDArray, list[Tensor]]]:
        """The release's sample, a chunk at a time: positions among the selected patients, and a gradient for each."""
        predictor, network = self.predictor, ModelScorer(predictor=self.predictor).network(site)
        objective = separable_objective(site.study, PiecewiseHazard(plan_of(site.study).pieces, self.log_hazard))
        prepared = site.keep(
            "patient chunks",
            (self.selection, predictor.scaling.contents(), predictor.linear.tobytes(), objective.targets_key),
            lambda: PreparedPatients(site, self.selection, predictor, objective),
        )
        loss = PatientLoss(network, objective, self.log_hazard.shape[1], self.dropout_seed)
        vectorised = site.keep(
            "vectorised", loss.training, lambda: loss.can_vectorise(example_patients(objective, site.device))
        )
        for positions, patients in prepared.sample(release.sample(len(prepared.cohort.patients))):
            yield positions, loss.gradients(patients, vectorised=vectorised)

    def total(self, site: Workspace, release: Release) -> Floats:
        total = np.zeros(self.shape(site.study))
        for _, gradients in self.per_patient(site, release):
            total += release.total(gradients)
        return total


def starting_state(gradient: Gradient) -> Adam:
    return Adam.start(np.append(gradient.weights, np.zeros(gradient.log_hazard.shape[1])).astype(np.float64))


class LocalSteps(BoundedQuestion):
    """The change in the weights after the plan's number of local steps, each with noise of its own."""

    reveals: ClassVar[str] = "how the model's weights changed in a few noisy steps on the site's patients"

    gradient: Annotated[LinearGradient | NetworkGradient, Field(union_mode="left_to_right")]
    rule: StepRule

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        plan = plan_of(study)
        return study.training.strategy != "exact" and (plan.has("linear score") or plan.has("network"))

    def planned_stage(self) -> Stage:
        return self.gradient.planned_stage()

    def check(self, study: Study) -> None:
        super().check(study)
        self.gradient.check(study)
        if self.gradient.selection != self.selection:
            raise ValueError("it names two sets of patients")
        if self.planned_stage() == "relevance":
            raise ValueError("only training takes local steps: other stages may hold just a share of the noise")
        blank = np.zeros(self.shape(study))
        require_form("penalty", self.rule.penalty, ElasticNet(l1=blank, l2=blank))
        require_form("prior", blank if self.rule.ridge is None else self.rule.ridge, blank)

    def shape(self, study: Study) -> tuple[int, ...]:
        return self.gradient.shape(study)

    def total(self, site: Workspace, release: Release) -> Floats:
        """Of the first step. Each later one is the same sum at other weights."""
        return self.gradient.total(site, release)

    @np.errstate(all="ignore")
    def compute(self, site: Workspace) -> Floats:
        training, release = site.study.training, self.release(site.study)
        pull = training.proximal_mu * self.rule.rate if training.strategy == "fedprox" else 0
        state = start = starting_state(self.gradient)
        gradient = self.gradient
        for _ in range(release.steps_in_answer):
            before, state = state, self.rule.step(state, gradient.compute(site))
            state = state.replace(weights=start.weights + (state.weights - start.weights) / (1 + pull))
            gradient = gradient.moved(state.weights - before.weights)
        return within_range(state.weights - start.weights)
