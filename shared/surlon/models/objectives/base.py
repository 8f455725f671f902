"""What an objective is: a loss as sums over patients, and the forecast that it gives."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.study.kinds import part
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline, PiecewiseHazard
from surlon.survival.outcome import Outcome

Targets = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Objective(ABC):
    """A row is one patient at one landmark. Its `outputs` are the whole score, then the network's other outputs."""

    study: Study
    baseline: Baseline

    proportional: ClassVar[bool]
    """Whether one score orders the patients at every horizon. If not, the baseline is that of the linear score."""

    @classmethod
    def output_count(cls, study: Study) -> int:
        return 1

    @abstractmethod
    def survival(self, outputs: Tensor, at: Floats, horizons: Floats, equivalent: Floats) -> Floats:
        """(n, horizons) the probability of staying event-free, from each row's time in `at`. See `Baseline.between`."""


class SeparableObjective(Objective):
    """One term a row. A site can then give the loss and its gradient in one trip, and each patient can be clipped."""

    shifts: ClassVar[int] = 0
    """How many periods of a fitted baseline have a level that trains beside the weights."""
    couples_rows: ClassVar[bool] = True
    """Whether `site_loss` may hold terms that need all of a site's rows at once."""

    @classmethod
    def on(cls, study: Study, hazard: PiecewiseHazard) -> Self:
        return cls(study, hazard.on_grid(study.prediction))

    @abstractmethod
    def targets(self, landmark: NDArray[np.int64], outcome: Outcome) -> Targets:
        """What the loss needs of each row's outcome. It is finite even for follow-up that ends before the landmark."""

    @property
    def targets_key(self) -> Hashable:
        """Changes whenever `targets` would."""
        return self.baseline.contents()

    @abstractmethod
    def row_losses(self, outputs: Tensor, targets: Targets, shift: Tensor | float = 0) -> Tensor:
        """(n,) It runs under `torch.func.vmap`, so it may not branch on values or index by a mask.

        `shift` (pieces,) is added to the log of a piecewise baseline that trains beside the weights.
        """

    def site_loss(self, outputs: Tensor, targets: Targets, shift: Tensor | float = 0) -> Tensor:
        """The sum over a site's rows, with any terms that couple them. Private training leaves those out."""
        return self.row_losses(outputs, targets, shift).sum()

    def validation_loss(self, outputs: Tensor, targets: Targets, shift: Tensor | float = 0) -> Tensor:
        """A sum that is lowest for the true risk."""
        return self.site_loss(outputs, targets, shift)


def objective_of(study: Study) -> type[Objective]:
    return part(study.kind.objective)
