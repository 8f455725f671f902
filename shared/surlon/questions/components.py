"""The sums behind principal components of scans.

Every covariance here is Σ_patients Σ_jk w(j, k) Y_j Y_kᵀ over pairs of one patient's scans. Each weight is a
combination of six terms of the pair: 1, t_k, t_j, t_j·t_k, [j = k], and 1 / (the patient's number of scans)².
"""

from math import prod
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.bundle import Array
from surlon.data.cohort.roles import Selection
from surlon.features.components import curves
from surlon.features.history import time_scale
from surlon.features.scaling import Scaling
from surlon.features.site_inputs import selected_visits
from surlon.features.workspace import Workspace
from surlon.models.kinds import kind_of
from surlon.questions.base import Question
from surlon.study.schema import Study

PAIR_TERMS = 6
ONE, SAME_SCAN, PATIENT_MEAN = 0, 4, 5


def scan_pixels(study: Study) -> int:
    return study.scan_channels * prod(study.scans.size)


class _AboutScans(Question):
    selection: Selection
    scaling: Scaling

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return super().applies_to(study) and kind_of(study).components is not None

    def scans(self, site: Workspace) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
        """The visits that have a scan, each one's patient counted from 0, and its time."""
        records, visits = site.records, selected_visits(site, self.selection)
        visits = visits[records.scan_index[visits] >= 0]
        owner = np.unique(records.owner[visits], return_inverse=True)[1]
        return visits, owner, records.visit_time[visits] / time_scale(site.study)


class PairSums(_AboutScans):
    """(6, 6) the sum of each product of two terms."""

    reveals: ClassVar[str] = "how many pairs of scans there are, and sums of powers of their times"
    wide: ClassVar[bool] = True

    def shape(self, study: Study) -> tuple[int, ...]:
        return PAIR_TERMS, PAIR_TERMS

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        _, owner, time = self.scans(site)
        sums = np.zeros(self.shape(site.study))
        for own in np.split(time, np.flatnonzero(np.diff(owner)) + 1) if len(time) else []:
            j, k = np.indices((len(own), len(own))).reshape(2, -1)
            terms = np.stack([np.ones(len(j)), own[k], own[j], own[j] * own[k], j == k, np.full(len(j), 1 / len(j))])
            sums += terms @ terms.T
        return sums


class TrendSums(_AboutScans):
    """(3, pixels) Σ Y, Σ t·Y, and the sum of each patient's mean scan."""

    reveals: ClassVar[str] = "the sum of all scans, also weighted by their times"

    def shape(self, study: Study) -> tuple[int, ...]:
        return 3, scan_pixels(study)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        visits, owner, time = self.scans(site)
        weights = torch.tensor(np.stack([np.ones(len(time)), time, 1 / np.bincount(owner)[owner]]))
        sums = torch.zeros(self.shape(site.study), dtype=torch.float64)
        for rows, block in curves(site.study, self.scaling, site.records, visits):
            sums += weights[:, rows] @ block
        return sums.numpy()


class CovarianceProduct(_AboutScans):
    """(vectors, blocks, pixels) a covariance of the scans about `trend`, applied to each vector of `basis`."""

    reveals: ClassVar[str] = "weighted sums of scans, from which the main ways in which scans differ are found"

    trend: Array
    """(2, pixels) the mean at time 0, and its slope."""
    weights: Array
    """(blocks, blocks, 6) the combination of terms for each block of the covariance."""
    basis: Array

    def check(self, study: Study) -> None:
        if self.basis.ndim != 3 or len(self.basis) > study.model.components or self.basis.shape[1] > 2:
            raise ValueError("it asks for more components than the study has")

    def shape(self, study: Study) -> tuple[int, ...]:
        return *self.basis.shape[:2], scan_pixels(study)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        def tensor(values: NDArray[np.generic]) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=site.device)

        visits, owner, times = self.scans(site)
        basis, trend = tensor(self.basis).flatten(0, 1), tensor(self.trend)
        design = tensor(np.column_stack([np.ones(len(times)), times]))
        projected = -design @ (trend @ basis.T)
        for rows, block in curves(site.study, self.scaling, site.records, visits, site.device):
            projected[rows] += block @ basis.T

        patient, time = torch.tensor(owner, device=site.device), design[:, 1:]
        total, timed = (
            torch.zeros_like(of).index_add_(0, patient, of)[patient] for of in (projected, time * projected)
        )
        mean = total / tensor(np.bincount(owner)[owner, None]) ** 2
        terms = torch.stack([total, timed, time * total, time * timed, projected, mean])
        shares = torch.einsum("abm,mjkb->jka", tensor(self.weights), terms.unflatten(2, self.basis.shape[:2])).flatten(
            1
        )
        product = -(shares.T @ design) @ trend
        for rows, block in curves(site.study, self.scaling, site.records, visits, site.device):
            product.addmm_(shares[rows].T, block)
        return product.view(self.shape(site.study)).cpu().numpy()
