"""Principal components of scans, by subspace iteration over pooled sums. No covariance matrix is ever formed.

Every covariance here is Σ_patients Σ_jk w(j, k) Y_j Y_kᵀ over pairs of one patient's scans. Each weight is a
combination of six terms of the pair: 1, t_k, t_j, t_j·t_k, [j = k], and 1 / (the patient's number of scans)².
"""

from collections.abc import Callable, Iterator
from math import ceil, prod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.fft import dctn, idctn
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.core.devices import to_device
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.history import time_scale
from surlon.features.patches import Patching, in_blocks, read_scans
from surlon.features.question import Ask, Question
from surlon.features.scaling import Scaling
from surlon.features.scanners import scan_shares
from surlon.features.workspace import Workspace
from surlon.study.schema import Study

_NUMBERS_IN_A_QUESTION = 2**21
_NEGLIGIBLE = 1e-7
"""A variance that is only rounding. The scans' total variance is about 1."""
_MOST_ITERATIONS, _TOLERANCE = 30, 1e-3
PAIR_TERMS = 6
SAME_SCAN, PATIENT_MEAN = 4, 5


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


class Schedule(NamedTuple):
    """When the patients were scanned."""

    pairs: Floats
    """(5, 5) over the pairs of a patient's scans, the sum of each product of two of the first five terms."""
    powers: Floats
    """(3,) over the patients, the sum of the mean of 1, t and t² over each one's scans."""
    with_three_scans: int

    @property
    def patients(self) -> int:
        return round(self.powers[0])


class PairSums(_AboutScans):
    """The numbers of a `Schedule`."""

    reveals: ClassVar[str] = "how many pairs of scans there are, and sums of powers of their times"
    wide: ClassVar[bool] = True

    def shape(self, study: Study) -> tuple[int, ...]:
        return (PATIENT_MEAN**2 + 4,)

    @staticmethod
    def split(sums: Floats) -> Schedule:
        return Schedule(sums[:-4].reshape(PATIENT_MEAN, -1), sums[-4:-1], round(sums[-1]))

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        _, owner, time = self.scans(site)
        sums = np.zeros(self.shape(site.study))
        for own in np.split(time, np.flatnonzero(np.diff(owner)) + 1) if len(time) else []:
            j, k = np.indices((len(own), len(own))).reshape(2, -1)
            terms = np.stack([np.ones(len(j)), own[k], own[j], own[j] * own[k], j == k])
            sums += np.concatenate([(terms @ terms.T).ravel(), [1, own.mean(), (own**2).mean(), len(own) >= 3]])
        return sums


class TrendSums(_AboutScans):
    """(1 or 2, pixels) over the patients, the sum of each one's mean of Y and, if `timed`, of t·Y.

    Beside a plain sum of the scans, it would show a patient who has one scan fewer than all the others.
    """

    reveals: ClassVar[str] = "the sum of the patients' mean scans, and for a longitudinal model also weighted by time"

    timed: bool

    def shape(self, study: Study) -> tuple[int, ...]:
        return 1 + self.timed, scan_pixels(study)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        visits, _, time = self.scans(site)
        weights = torch.tensor(scan_shares(site, self.selection)[visits] * time ** np.arange(1 + self.timed)[:, None])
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


def smoothed(study: Study, images: Floats) -> Floats:
    """(…, pixels) with each cosine component of a scan scaled by 1 / (1 + smoothness · frequency²).

    That minimises the squared error plus a penalty on the gradient. Frequencies count half cycles in a patch.
    """
    patching = Patching.of(study)
    frequencies = (np.arange(side) * patch / side for side, patch in zip(patching.size, patching.patch, strict=True))
    gain = 1 / (1 + study.smoothness * sum(each**2 for each in np.ix_(*frequencies)))
    axes = range(1, 1 + len(patching.size))
    cosines = dctn(images.reshape(-1, *patching.size), axes=axes, norm="ortho")
    return np.reshape(idctn(cosines * gain, axes=axes, norm="ortho"), images.shape)


def principal_components(ask: Ask, study: Study, start: CovarianceProduct, patients: int) -> tuple[Floats, Floats]:
    """The leading directions of the covariance that `start` describes, once it is smoothed, and their variances.

    With fewer patients than pixels, the covariance as it is would give the training patients' own noise. `start`'s
    basis is ignored.
    """
    pixels = scan_pixels(study)
    # With about as many components as patients, each would be close to one patient's scan.
    count = max(1, min(study.model.components, patients // study.privacy.min_cell, pixels))
    # Weights times patients are of order 1, which fixed point holds well.
    question = start.replace(weights=start.weights * patients)

    def product(basis: Floats) -> Floats:
        parts = np.array_split(smoothed(study, basis), min(count, -(-basis.size // _NUMBERS_IN_A_QUESTION)))
        return smoothed(study, np.concatenate([ask(question.replace(basis=part)) for part in parts])) / patients

    first = np.random.default_rng(study.seed).normal(size=(count, len(start.weights), pixels))
    eigenvalues, directions = subspace_iteration(product, first)
    # Scores are taken of the scans as they are, so they have the variance that smoothing took away.
    variance = eigenvalues / (smoothed(study, directions) ** 2).sum((1, 2))
    # A moment estimate of a covariance can have negative eigenvalues.
    kept = variance > _NEGLIGIBLE
    return variance[kept], directions[kept]


def subspace_iteration(product: Callable[[Floats], Floats], start: Floats) -> tuple[Floats, Floats]:
    """The leading eigenvalues and eigenvectors of a symmetric operator, from `start` (vectors, …), largest first."""
    image: Floats = start.reshape(len(start), -1)
    variance = np.zeros(len(start))
    for _ in range(_MOST_ITERATIONS):
        basis = np.linalg.qr(image.T)[0].T
        image = product(basis.reshape(start.shape)).reshape(basis.shape)
        earlier, (variance, rotation) = variance, np.linalg.eigh(basis @ image.T)
        if np.abs(variance - earlier).sum() <= _TOLERANCE * np.abs(variance).sum():
            break
    return variance[::-1], (rotation.T[::-1] @ basis).reshape(start.shape)
