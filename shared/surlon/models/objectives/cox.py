"""Proportional hazards, fitted by the partial likelihood. `survival.cox` pools the sites' terms."""

import numpy as np
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.models.objectives.base import Objective


class Cox(Objective):
    proportional = True

    def survival(self, outputs: Tensor, at: Floats, horizons: Floats, equivalent: Floats) -> Floats:
        hazard = self.baseline.between(self.study.prediction, at, horizons, equivalent)
        exponent = hazard * -np.exp(outputs[:, :1].numpy())
        return np.exp(exponent, out=exponent)
