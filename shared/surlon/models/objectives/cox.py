"""Proportional hazards, fitted by the partial likelihood. These are the sites' terms: `survival.cox` pools them."""

import numpy as np
import torch
from torch import Tensor

from surlon.models.objectives.base import Floats, Objective


class Cox(Objective):
    proportional = True

    def survival(self, outputs: Tensor, at: Floats, horizons: Floats, equivalent: Floats) -> Floats:
        hazard = self.baseline.between(self.study.prediction, at, horizons, equivalent)
        return np.exp(-hazard * np.exp(outputs[:, :1].numpy()))


def risk_sums(scores: Tensor, cell: Tensor, event: Tensor, cells: int) -> Tensor:
    """(cells + 1, members) Σ exp(r) in each cell, then Σ δ·r. A row whose `cell` is `cells` is in none."""
    sums = scores.new_zeros(cells + 1, scores.shape[1]).index_add_(0, cell, scores.exp())
    return torch.cat([sums[:-1], (event * scores).sum(0, keepdim=True)])


def score_derivative(scores: Tensor, hazard: Tensor, event: Tensor) -> Tensor:
    """exp(r)·H(T) − δ: the derivative of the negative log partial likelihood in each score."""
    return scores.exp() * hazard - event
