"""Principal components of scans, by subspace iteration over pooled sums. No covariance matrix is ever formed.

Every covariance here is Σ_patients Σ_jk w(j, k) Y_j Y_kᵀ over pairs of one patient's scans. Each weight is a
combination of six terms of the pair: 1, t_k, t_j, t_j·t_k, [j = k], and 1 / (the patient's number of scans)².
"""

from collections.abc import Callable, Iterator
from math import ceil, prod
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.bundle import Array
from surlon.core.devices import to_device
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.history import time_scale
from surlon.features.patches import in_blocks, read_scans
from surlon.features.question import Ask, Question
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.study.schema import Study

Floats = NDArray[np.float64]

_NUMBERS_IN_A_QUESTION = 2**21
_NEGLIGIBLE = 1e-7
"""A variance that is only rounding. The scans' total variance is about 1."""
_MOST_ITERATIONS, _TOLERANCE = 30, 1e-3
PAIR_TERMS = 6
ONE, SAME_SCAN, PATIENT_MEAN = 0, 4, 5


def scan_pixels(study: Study) -> int:
    return study.scan_channels * prod(study.scans.shape)


def curves(
    study: Study, scaling: Scaling, records: Records, visits: NDArray[np.int64], device: str = "cpu"
) -> Iterator[tuple[slice, Tensor]]:
    """The scans of `visits` in blocks: their positions, and each scan as a vector whose length is about 1."""
    mean = torch.tensor(scaling.scan_mean, dtype=torch.float64, device=device).flatten(1)
    gain = torch.tensor(scaling.scan_gain[0, :, None] / mean.numel() ** 0.5, device=device)
    start = 0
    for block in in_blocks(study, visits):
        scans = to_device(read_scans(records, block), device).flatten(2)
        yield slice(start, start + len(block)), (scans - mean).mul_(gain).flatten(1)
        start += len(block)


class _AboutScans(Question):
    selection: Selection
    scaling: Scaling

    def scans(self, site: Workspace) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
        """The visits that have a scan, each one's patient counted from 0, and its time."""
        records, visits = site.records, site.selected_visits(self.selection)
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

    @classmethod
    def quota(cls, study: Study) -> int:
        return 4 * _MOST_ITERATIONS * ceil(2 * study.model.components * scan_pixels(study) / _NUMBERS_IN_A_QUESTION)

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


def principal_components(ask: Ask, study: Study, start: CovarianceProduct, patients: int) -> tuple[Floats, Floats]:
    """The leading variances and directions of the covariance that `start` describes. Its basis is ignored."""
    pixels = scan_pixels(study)
    # With about as many components as patients, each would be close to one patient's scan.
    count = max(1, min(study.model.components, patients // study.privacy.min_cell, pixels))
    # Weights times patients are of order 1, which fixed point holds well.
    question = start.replace(weights=start.weights * patients)

    def product(basis: Floats) -> Floats:
        parts = np.array_split(basis, min(count, -(-basis.size // _NUMBERS_IN_A_QUESTION)))
        return np.concatenate([ask(question.replace(basis=part)) for part in parts]) / patients

    return subspace_iteration(
        product, np.random.default_rng(study.seed).normal(size=(count, len(start.weights), pixels))
    )


def subspace_iteration(product: Callable[[Floats], Floats], start: Floats) -> tuple[Floats, Floats]:
    """The leading eigenvalues and eigenvectors of a symmetric operator, from `start` (vectors, …).

    A moment estimate of a covariance can have negative eigenvalues. They are left out, as are those near zero.
    """
    image: Floats = start.reshape(len(start), -1)
    variance = np.zeros(len(start))
    for _ in range(_MOST_ITERATIONS):
        basis = np.linalg.qr(image.T)[0].T
        image = product(basis.reshape(start.shape)).reshape(basis.shape)
        earlier, (variance, rotation) = variance, np.linalg.eigh(basis @ image.T)
        if np.abs(variance - earlier).sum() <= _TOLERANCE * np.abs(variance).sum():
            break
    kept = np.flatnonzero(variance > _NEGLIGIBLE)[::-1]
    return variance[kept], (rotation.T[kept] @ basis).reshape(-1, *start.shape[1:])
