"""What a plan supplies to the one pipeline: an estimate of each stage, from the sums that it may ask for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.estimation.job import Job
from surlon.estimation.losses import NetworkLoss, NetworkSetting
from surlon.features.scaling import Scaling
from surlon.models.fitted import FittedModel
from surlon.models.predictor import Predictor
from surlon.survival.baseline import Baseline
from surlon.survival.metrics.results import Evaluation


@dataclass(frozen=True)
class LinearFit:
    weights: NDArray[np.float64]
    chosen: dict[str, str] = field(default_factory=dict)
    without_validation: Predictor | None = None
    """Fitted, screening and all, without the validation fold, on which a network can then be validated."""


class Estimator(ABC):
    """Making one asks for the training patients' follow-up, which every later stage stands on."""

    network_penalizers: ClassVar[tuple[float, ...]]
    """What to try on a network without a linear score, if the study gives no penalizer."""
    burn_in: ClassVar[float] = 1
    """The share of a network's steps after which its weights are averaged."""

    def __init__(self, job: Job) -> None:
        self.job, self.study = job, job.study
        self.notes: list[str] = []
        """What the report should say of this fit."""
        self.chosen: dict[str, str] = {}
        """What it has found before the linear score, for the same report."""

    @property
    def can_validate(self) -> bool:
        """Whether settings can be chosen on inner folds."""
        return False

    @property
    def validation_events(self) -> float:
        """How many events a network is validated on."""
        return 0

    @abstractmethod
    def scaling(self) -> Scaling: ...

    @abstractmethod
    def linear_score(self, scaling: Scaling) -> LinearFit: ...

    @abstractmethod
    def network_loss(self, setting: NetworkSetting, *, validate: bool) -> NetworkLoss: ...

    @abstractmethod
    def network_steps(self) -> int:
        """How long a network trains when nothing can validate it."""

    @abstractmethod
    def baseline(self, predictor: Predictor) -> Baseline: ...

    def calibrated(self, model: FittedModel, validated: Predictor) -> FittedModel:
        """`validated` has not trained on the validation fold."""
        return model

    @abstractmethod
    def evaluate(self, model: FittedModel, test: Selection) -> Evaluation:
        """Not a checkpoint step of its own: the caller makes it part of one."""
