"""Fine patterns that a patch's mean and gradients miss, kept only where the evidence is beyond chance."""

from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.features.patches import Patching
from surlon.features.scaling import Scaling
from surlon.questions.base import Ask
from surlon.questions.detail import DetailSums
from surlon.questions.likelihood import PooledLikelihood
from surlon.study.schema import Study

_FALSE_ALARM = 0.05
"""The chance that scans with no such signal get any pattern at all."""


def fit_detail(ask: Ask, study: Study, training: PooledLikelihood, scaling: Scaling) -> NDArray[np.float32] | None:
    """(patches, channels, pixels) each patch's pattern, of length 1 or 0. None if no patch has one.

    Each cosine component gets a robust score test, with Bonferroni's correction. As |Σ U| ≤ √(n Σ U²), a component
    that only a few patients have cannot pass.
    """
    patching = Patching.of(study)
    question = DetailSums(stratum=training.strata[0], cell_hazard=training.risk_sets[0].null_hazard, scaling=scaling)
    score, variance = ask(question)
    threshold = -NormalDist().inv_cdf(_FALSE_ALARM / 2 / score.size)
    # What is smaller still is the rounding of float32 scans.
    passed = (score**2 > threshold**2 * variance) & (variance > 1e-9) & (patching.squared_frequency() > 1).numpy()
    if not passed.any():
        return None
    steps = torch.from_numpy(np.divide(score, variance, out=np.zeros_like(score), where=passed))
    return patching.from_cosines(torch.nn.functional.normalize(steps, dim=-1)).float().numpy()
