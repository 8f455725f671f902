"""The gradients of a private study: one clipped vector a patient, for all of their visits and landmarks."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat
from torch import Tensor

from surlon.core.bundle import Array, Bundle
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.models.optimisers import Adam, ElasticNet
from surlon.models.predictor import Predictor
from surlon.privacy.accounting import Release
from surlon.privacy.gradients import PatientLoss
from surlon.privacy.losses import HasPatientLoss, cox_residuals
from surlon.privacy.noise import clipped_sum, poisson_sample
from surlon.privacy.plan import Stage, plan_of, planned, trainings
from surlon.privacy.public import blank_log_hazard, blank_predictor, public_scaling
from surlon.questions.private import Floats, PrivateQuestion, require_form
from surlon.questions.private_inputs import LARGEST, PreparedPatients, cohort_of, scaled_features
from surlon.questions.scorers import ModelScorer
from surlon.study.schema import Study

SHIFT_SCALE = 0.25
"""A baseline's coordinates count this much in the linear score's gradient, so that they take little of its norm."""


def _is_planned(study: Study, stage: Stage) -> bool:
    return planned(study, stage, trainings(study)[0]) is not None


class Gradient(PrivateQuestion):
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
        require_form("baseline", self.log_hazard, blank_log_hazard(study))

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(self.weights) + len(plan_of(study).pieces) - 1,)


class PrivateLinearGradient(Gradient):
    reveals: ClassVar[str] = "the gradient of the loss in the linear score's weights, clipped for each patient"

    purpose: Literal["relevance", "linear score"]
    scaling: Scaling
    scale: Array
    """(features,) a weight is its scale times its coefficient, so the scale says where the clipped norm is spent."""
    coefficients: Array

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return super().applies_to(study) and _is_planned(
            study, "linear score" if study.training.strategy == "exact" else "relevance"
        )

    @property
    def stage(self) -> Stage:
        return self.purpose

    @property
    def weights(self) -> Floats:
        return self.coefficients

    def moved(self, change: Floats) -> Self:
        step, shift = np.split(change, [len(self.coefficients)])
        return self.replace(coefficients=self.coefficients + step, log_hazard=self.log_hazard + SHIFT_SCALE * shift)

    def check(self, study: Study) -> None:
        super().check(study)
        blank = public_scaling(study)
        given = self.scaling, self.scale, self.coefficients
        require_form("linear score", given, (blank, blank.feature_mean, blank.feature_mean))

    def per_patient(self, site: Workspace) -> list[Tensor]:
        """(patients, used features) and (patients, pieces): each landmark's residual times its features."""
        features, exposure = (
            scaled_features(site, self.selection, self.scaling, self.scale),
            cohort_of(site, self.selection).exposure,
        )
        # Not a matrix product, whose rounding depends on a patient's place among the others.
        score = (features * torch.tensor(self.coefficients[self.scale != 0]).clamp(-LARGEST, LARGEST)).sum(2)
        residuals = cox_residuals(score, torch.tensor(self.log_hazard), exposure) / features.shape[1]
        return [(residuals.sum(2, keepdim=True) * features).sum(1), SHIFT_SCALE * residuals.sum(1)]

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        total = np.zeros(self.shape(site.study))
        used = np.append(self.scale != 0, np.ones(self.log_hazard.shape[1], bool))
        total[used] = clipped_sum(self.per_patient(site), release.sensitivity)
        return total


class PrivateNetworkGradient(Gradient):
    reveals: ClassVar[str] = (
        "the gradient of the loss in the network's weights, clipped for each patient of a secret random sample"
    )

    predictor: Predictor
    dropout_seed: int | None = Field(None, ge=0, lt=2**64)

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return super().applies_to(study) and study.training.strategy == "exact" and _is_planned(study, "network")

    @property
    def stage(self) -> Stage:
        return "network"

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

    def per_patient(self, site: Workspace, rate: float) -> Iterator[tuple[NDArray, list[Tensor]]]:
        """A Poisson sample, a chunk at a time: positions among the selected patients, and a gradient for each."""
        predictor, scorer = self.predictor, ModelScorer(predictor=self.predictor)
        scorer.parameters(site, 0)
        network = scorer.network(site)
        targets = self.log_hazard.tobytes() if isinstance(network, HasPatientLoss) else None
        prepared = site.keep(
            "private chunks",
            (self.selection, predictor.scaling.contents(), predictor.linear.tobytes(), targets),
            lambda: PreparedPatients(site, self.selection, predictor, self.log_hazard),
        )
        log_hazard = torch.tensor(self.log_hazard, dtype=torch.float32, device=site.device)
        loss = PatientLoss(network, log_hazard, self.dropout_seed)
        for positions, patients in prepared.sample(network, poisson_sample(len(prepared.cohort.patients), rate)):
            yield positions, loss.gradients(patients)

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        total = np.zeros(self.shape(site.study))
        for _, gradients in self.per_patient(site, release.sample_rate):
            total += clipped_sum(gradients, release.sensitivity)
        return total


class Descent(Bundle):
    """How a noisy sum of gradients becomes a step. It sees nothing else of the data, so it costs no privacy."""

    normaliser: PositiveFloat
    """What the sum is divided by."""
    rate: PositiveFloat
    penalty: ElasticNet
    """On the weights, and then on the baseline's shift."""
    adaptive: bool
    """Adam, or else plain gradient descent."""

    def step(self, state: Adam, total: Floats) -> Adam:
        if self.adaptive:
            return state.step(total / self.normaliser, self.rate, self.penalty)
        weights = self.penalty.shrink(state.weights - self.rate * total / self.normaliser, self.rate)
        return state.replace(weights=weights, steps=state.steps + 1)


def starting_state(gradient: Gradient) -> Adam:
    return Adam.start(np.append(gradient.weights, np.zeros(gradient.log_hazard.shape[1])).astype(np.float64))


class PrivateLocalUpdate(PrivateQuestion):
    """The change in the weights after the plan's number of local steps, each with noise of its own."""

    reveals: ClassVar[str] = "how the model's weights changed in a few noisy steps on the site's patients"

    gradient: Annotated[PrivateLinearGradient | PrivateNetworkGradient, Field(union_mode="left_to_right")]
    descent: Descent

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return super().applies_to(study) and study.training.strategy != "exact"

    @property
    def stage(self) -> Stage:
        return self.gradient.stage

    def check(self, study: Study) -> None:
        super().check(study)
        self.gradient.check(study)
        if self.gradient.selection != self.selection:
            raise ValueError("it names two sets of patients")
        blank = np.zeros(self.shape(study))
        require_form("penalty", self.descent.penalty, ElasticNet(l1=blank, l2=blank))

    def shape(self, study: Study) -> tuple[int, ...]:
        return self.gradient.shape(study)

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        """Of the first step. Each later one is the same sum at other weights."""
        return self.gradient.before_noise(site, release)

    def noisy(self, site: Workspace, release: Release) -> Floats:
        training = site.study.training
        pull = training.proximal_mu * self.descent.rate if training.strategy == "fedprox" else 0
        state = start = starting_state(self.gradient)
        gradient = self.gradient
        for _ in range(release.steps_in_answer):
            before, state = state, self.descent.step(state, gradient.noisy(site, release))
            state = state.replace(weights=start.weights + (state.weights - start.weights) / (1 + pull))
            gradient = gradient.moved(state.weights - before.weights)
        return state.weights - start.weights
