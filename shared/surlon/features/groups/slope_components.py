"""The patterns in which patients' scans change most steadily. Scans show them more precisely than outcomes can.

Each patient's patch summaries get a least-squares line over time. The slopes vary by progression and by noise, and the
departures from the lines by noise alone.
"""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.data.cohort.roles import Selection
from surlon.features.patches import scan_summaries
from surlon.features.question import Ask, Question
from surlon.features.workspace import Workspace
from surlon.study.schema import Study

DIRECTIONS = 4
_PATIENTS_IN_A_BLOCK = 128
_TRIPS = 10
_RIDGE = 0.5
"""The noise's covariance comes from few departures for its size, so this much of its diagonal is added."""
_LEAST_NOISE = 0.02
"""A summary that never varied in training, such as empty background, must not be blown up."""
_SPARSITY = 6
"""Most entries of a pattern are noise. One whose square is this many times the median is halved."""


class _AboutSlopes(Question):
    selection: Selection

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.model.changes

    def scans(self, site: Workspace) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Among the visits that a landmark sees, the scans of patients who have several; and how many each has."""
        seen = site.seen
        scanned = (seen.scan_index >= 0) & site.cohort(self.selection)[seen.owner].any(axis=1)
        counts = np.bincount(seen.owner[scanned], minlength=len(seen))
        return np.flatnonzero(scanned & (counts > 1)[seen.owner]), counts[counts > 1]


class SlopeCounts(_AboutSlopes):
    """(3,) patients with a line, those who can depart from it, and the departures' degrees of freedom."""

    reveals: ClassVar[str] = "how many patients have two scans or more, and three or more, and how many scans they have"

    def shape(self, study: Study) -> tuple[int, ...]:
        return (3,)

    def compute(self, site: Workspace) -> NDArray[np.int64]:
        counts = self.scans(site)[1]
        return np.array([len(counts), (counts > 2).sum(), (counts - 2).sum()])


class SlopeCovariances(_AboutSlopes):
    """(2, 1 + vectors, summaries) the diagonal of Σ y yᵀ, then its product with each vector.

    First y is a patient's slope, scaled to hold one scan's noise, and then a scan's departure from its patient's line.
    Summaries are in the units of their standardised change.
    """

    reveals: ClassVar[str] = "how the patches' summaries vary together, along each patient's trend and about it"
    wide: ClassVar[bool] = True

    unit: Array
    """(summaries,)"""
    drift: Array
    vectors: Array

    def check(self, study: Study) -> None:
        if self.vectors.ndim != 2 or len(self.vectors) > DIRECTIONS:
            raise ValueError(f"it asks for more than {DIRECTIONS} directions")

    def shape(self, study: Study) -> tuple[int, ...]:
        return 2, 1 + len(self.vectors), self.vectors.shape[1]

    def compute(self, site: Workspace) -> Floats:
        seen, (visits, counts), sums = site.seen, self.scans(site), np.zeros(self.shape(site.study))
        # The slot in which the patches' feature group keeps the same summaries.
        summaries = site.keep(("encoded", "patches"), None, lambda: scan_summaries(site.study, seen))
        unit, drift, offsets = self.unit, self.drift, np.append(0, counts.cumsum())
        for start in range(0, len(counts), _PATIENTS_IN_A_BLOCK):
            own = counts[start : start + _PATIENTS_IN_A_BLOCK]
            block = visits[offsets[start] : offsets[start + len(own)]]
            time = seen.visit_time[block, None]
            for total, y in zip(sums, _lines(time, (summaries[block] - time * drift) * unit, own), strict=True):
                total += np.vstack([np.einsum("ij,ij->j", y, y), self.vectors @ y.T @ y])
        return sums


def _lines(time: Floats, values: Floats, counts: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """The scaled slope of each run of `counts` rows, and each row's departure from its line."""

    def total(rows: Floats) -> Floats:
        return np.add.reduceat(rows, counts.cumsum() - counts)

    def centred(rows: Floats) -> Floats:
        return rows - np.repeat(total(rows) / counts[:, None], counts, axis=0)

    time, values = centred(time), centred(values)
    time /= np.repeat(np.sqrt(total(time**2)), counts, axis=0)
    slopes = total(time * values)
    return slopes, values - time * np.repeat(slopes, counts, axis=0)


def steady_patterns(ask: Ask, study: Study, selection: Selection, unit: Floats, drift: Floats) -> Floats:
    """(patterns, summaries) those that maximise the variance of patients' slopes over that of the noise.

    `unit` standardises each summary's change. A pattern's own change then has a variance of about 1.
    """
    none = np.zeros((0, len(unit)))
    lines, departing, freedom = ask(SlopeCounts(selection=selection))
    # With fewer, a pattern would be close to one patient's own change.
    if departing < DIRECTIONS * max(study.privacy.min_cell, 2):
        return none

    def covariances(vectors: Floats) -> Floats:
        sums = ask(SlopeCovariances(selection=selection, unit=unit, drift=drift, vectors=vectors))
        return sums / np.array([lines, freedom])[:, None, None]

    of_slopes, of_noise = covariances(np.zeros((1, len(unit))))[:, 0]
    if not (varies := of_slopes > 1e-12).any():
        return none
    whitening = 1 / np.sqrt(of_noise + _LEAST_NOISE * of_slopes.mean())

    def products(vectors: Floats) -> Floats:
        signal, noise = covariances(vectors * whitening)[:, 1:] * whitening
        return np.stack([signal, noise + _RIDGE * vectors])

    ratio, vectors = leading_ratios(products, np.random.default_rng(study.seed).normal(size=(DIRECTIONS, len(unit))))
    squares = vectors**2
    vectors *= squares / (squares + _SPARSITY * np.median(squares[:, varies], axis=1, keepdims=True) + 1e-300)
    # A change is the difference of two scans, so it holds twice the variance of a scaled slope.
    return vectors[ratio > 1] * whitening / np.sqrt(2 * ratio[ratio > 1, None])


def leading_ratios(products: Callable[[Floats], Floats], start: Floats) -> tuple[Floats, Floats]:
    """The largest vᵀAv / vᵀBv and their v, with vᵀBv = 1, by Davidson's method. `products` stacks vA and vB."""
    from scipy.linalg import eigh  # Slow to import, and `predict` loads this module.

    basis, images, wanted = start[:0], np.stack([start[:0]] * 2), start
    for _ in range(_TRIPS):
        _, sizes, new = np.linalg.svd(wanted - wanted @ basis.T @ basis, full_matrices=False)
        if not len(new := new[sizes > 1e-7]):
            break
        basis, images = np.vstack([basis, new]), np.hstack([images, products(new)])
        ratio, mix = (found.T[::-1][: len(start)] for found in eigh(*(images @ basis.T)))
        wanted = mix @ images[0] - ratio[:, None] * (mix @ images[1])
    return ratio, mix @ basis
