"""A study whose signal is fine texture in the deep white matter, which no local mean or gradient shows.

There are two kinds. Speckle is random, and its strength counts. Grain is a fixed pattern that alternates from voxel to
voxel, and its signed amplitude counts, so that a measure of roughness cannot see it either.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.study.schema import Study
from surlon_sim.cohorts.brains import SLICE_SIZE, Anatomy, Structure
from surlon_sim.cohorts.clinic import RISK_SPREAD, brain_study, followed_cohort
from surlon_sim.cohorts.synthetic import SyntheticCohort

WHITE_MATTER = Structure((28, -22, 32), (10, 30, 14))
_SPECKLE, _SPECKLE_SPREAD = 0.12, 0.35
_GRAIN = 0.08


def texture_cohort(
    patients: int = 700, seed: int = 0, *, size: tuple[int, ...] = SLICE_SIZE, grain: float = 0.5
) -> SyntheticCohort:
    """`grain` is its share of the variance of the risk. Speckle has the rest."""
    random, anatomy = np.random.default_rng([seed, 2]), Anatomy(size)
    traits = random.standard_normal((patients, 2))
    risk = RISK_SPREAD * traits @ np.sqrt([1 - grain, grain])
    alternating = torch.from_numpy(1 - 2 * (np.indices(anatomy.shape)[0] % 2))

    def tissue(patient: int, months: NDArray[np.float64]) -> Tensor:
        points = anatomy.placed(len(months), random)
        speckle = torch.from_numpy(random.standard_normal(anatomy.shape, np.float32))
        strength, amplitude = _SPECKLE * np.exp(_SPECKLE_SPREAD * traits[patient, 0]), _GRAIN * traits[patient, 1]
        texture = float(strength) * speckle + float(amplitude) * alternating
        return anatomy.tissue(points) + WHITE_MATTER.around(points)[0] * texture

    return followed_cohort(anatomy, risk, tissue, anatomy.region([WHITE_MATTER], 1.5), random)


def texture_study(size: tuple[int, ...] = SLICE_SIZE, **settings: Any) -> Study:
    return brain_study("Texture", size, **settings)
