"""A study where time matters: the speed at which hippocampi shrink and ventricles grow sets the risk.

Patients differ far more in where they start than in how much they change, so one scan says little. The speeds are
several times those of real atrophy, which 700 patients and voxels of a few millimetres could not show.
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

HIPPOCAMPI = Structure((27, -22, -15), (10, 20, 9))
VENTRICLES = Structure((10, -15, 21), (11, 32, 11))
# A structure's state is the logarithm of its linear scale: lost by the hippocampi, and gained by the ventricles.
_START_SPREAD = 0.2
_YEARLY_MEAN, _YEARLY_SPREAD, _CORRELATION = 0.1, 0.05, 0.6
_DARKENING = 0.5
"""Fluid takes the place of lost tissue."""


def atrophy_cohort(patients: int = 700, seed: int = 0, *, size: tuple[int, ...] = SLICE_SIZE) -> SyntheticCohort:
    random, anatomy = np.random.default_rng([seed, 1]), Anatomy(size)
    start = random.normal(0, _START_SPREAD, (patients, 2))
    pace = random.multivariate_normal([0, 0], [[1, _CORRELATION], [_CORRELATION, 1]], patients, method="cholesky")
    risk = RISK_SPREAD * pace.sum(axis=1) / np.sqrt(2 + 2 * _CORRELATION)

    def tissue(patient: int, months: NDArray[np.float64]) -> Tensor:
        state = start[patient] + (_YEARLY_MEAN + _YEARLY_SPREAD * pace[patient]) * months[:, None] / 12
        lost, gained = torch.from_numpy(state.T).float()[..., None, None, None, None]
        points = anatomy.placed(len(months), random)
        (inside, from_hippocampus), (_, from_ventricle) = HIPPOCAMPI.around(points), VENTRICLES.around(points)
        points = points + torch.expm1(lost) * from_hippocampus + torch.expm1(-gained) * from_ventricle
        return anatomy.tissue(points) * torch.exp(-_DARKENING * lost[..., 0] * inside)

    return followed_cohort(anatomy, risk, tissue, anatomy.region([HIPPOCAMPI, VENTRICLES], 1.5), random)


def atrophy_study(size: tuple[int, ...] = SLICE_SIZE, **settings: Any) -> Study:
    return brain_study("Atrophy", size, **settings)
