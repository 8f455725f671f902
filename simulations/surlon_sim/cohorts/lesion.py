"""A study where neither place nor size matters: the rate at which one small lesion grows sets the risk.

The lesion lies somewhere else in each patient, so no fixed weighting of the voxels finds it. Its first size varies
over twice as much as a year's growth does, so one scan says little.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from surlon.data.scans.sampling import lengths
from surlon.study.schema import Study
from surlon_sim.cohorts.brains import SLICE_SIZE, Anatomy
from surlon_sim.cohorts.clinic import RISK_SPREAD, brain_study, followed_cohort
from surlon_sim.cohorts.synthetic import SyntheticCohort

# A lesion's state is the logarithm of its radius.
_RADIUS_MM, _START_SPREAD = 6.0, 0.35
_YEARLY_MEAN, _YEARLY_SPREAD = 0.2, 0.15
_BRIGHTNESS = 1.5
"""Beside white matter's 1, as with a contrast agent."""
_BRAIN, _DEPTH_MM = 0.5, 6
"""A lesion's centre lies this deep in tissue that is at least this bright."""


def lesion_cohort(patients: int = 700, seed: int = 0, *, size: tuple[int, ...] = SLICE_SIZE) -> SyntheticCohort:
    random, anatomy = np.random.default_rng([seed, 3]), Anatomy(size)
    voxel_mm = lengths(anatomy.affine)
    brain = anatomy.tissue(anatomy.points[None])[0].numpy() > _BRAIN
    deep = ndimage.distance_transform_edt(brain, voxel_mm) > _DEPTH_MM
    within_voxel = random.uniform(-0.5, 0.5, (patients, 3)) * voxel_mm * (np.array(anatomy.shape) > 1)
    centres = torch.from_numpy(random.choice(anatomy.points.numpy()[deep], patients) + within_voxel).float()
    start, pace = random.normal(0, _START_SPREAD, patients), random.standard_normal(patients)

    def tissue(patient: int, months: NDArray[np.float64]) -> Tensor:
        state = start[patient] + (_YEARLY_MEAN + _YEARLY_SPREAD * pace[patient]) * months / 12
        radius = _RADIUS_MM * torch.from_numpy(state).float().exp()[:, None, None, None]
        points = anatomy.placed(len(months), random)
        # The edge is about a voxel wide, as partial volumes make it.
        inside = torch.sigmoid(4 * (radius - (points - centres[patient]).norm(dim=-1)) / voxel_mm.max())
        return anatomy.tissue(points).lerp(torch.tensor(_BRIGHTNESS), inside)

    return followed_cohort(anatomy, RISK_SPREAD * pace, tissue, anatomy.as_read(brain), random)


def lesion_study(size: tuple[int, ...] = SLICE_SIZE, **settings: Any) -> Study:
    return brain_study("Lesion", size, **settings)
