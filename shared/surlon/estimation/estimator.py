"""What a plan supplies to the one pipeline: an estimate of each stage, from the sums that it may ask for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.estimation.descent import Descent
from surlon.estimation.job import Job
from surlon.features.levels import DoubtfulLevels
from surlon.features.scaling import Scaling
from surlon.models.fitted import FittedModel
from surlon.models.predictor import Predictor
from surlon.survival.baseline import Baseline
from surlon.survival.metrics.results import Evaluation

NETWORK_SHARE = "the network's share of the risk score"


@dataclass(frozen=True)
class NetworkFit:
    predictor: Predictor
    curves: dict[str, Descent] = field(default_factory=dict)
    stopped: str | None = None
    """Why training could not go on, if it could not."""


class Estimator(ABC):
    """Making one asks for the training patients' follow-up, which every later stage stands on."""

    def __init__(self, job: Job) -> None:
        self.job, self.study = job, job.study
        self.notes: list[str] = []
        """What the report should say of this fit."""
        self.chosen: dict[str, str] = {}
        """The settings and findings that the report lists."""
        self.levels: DoubtfulLevels | None = None
        """Known after `scaling`."""
        self.has_events = True
        """Whether there are enough to learn a score from. If not, everyone gets the baseline hazard."""

    @abstractmethod
    def scaling(self) -> Scaling: ...

    def adapted(self, scaling: Scaling) -> Scaling:
        """Another cause's scaling, with whatever depends on the outcome found again."""
        return scaling

    def risk_score(self, scaling: Scaling) -> NetworkFit:
        """The linear score and then the network, as far as the model has them."""
        linear = self.linear_alone(scaling)
        return NetworkFit(linear) if self.study.kind.network is None else self.with_network(linear)

    def linear_alone(self, scaling: Scaling) -> Predictor:
        weights = self.linear_score(scaling) if self.study.model.linear_path else scaling.feature_mean
        return Predictor(scaling=scaling, linear=weights)

    @abstractmethod
    def linear_score(self, scaling: Scaling) -> NDArray[np.float64]: ...

    @abstractmethod
    def with_network(self, linear: Predictor) -> NetworkFit:
        """`linear` holds the scaling and the linear score."""

    @abstractmethod
    def baseline(self, predictor: Predictor) -> Baseline: ...

    def calibrated(self, model: FittedModel) -> FittedModel:
        return model

    @abstractmethod
    def evaluate(self, model: FittedModel, test: Selection) -> Evaluation:
        """Not a checkpoint step of its own: the caller makes it part of one."""
