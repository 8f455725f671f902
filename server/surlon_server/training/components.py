"""Principal components of the scans, by subspace iteration over pooled sums. No covariance matrix is ever formed."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.data.cohort.roles import Selection
from surlon.features.scaling import Components, Scaling
from surlon.models.kinds import kind_of
from surlon.questions.base import Ask
from surlon.questions.components import (
    ONE,
    PAIR_TERMS,
    PATIENT_MEAN,
    SAME_SCAN,
    CovarianceProduct,
    PairSums,
    TrendSums,
    scan_pixels,
)
from surlon.study.schema import Study

Floats = NDArray[np.float64]
_MOST_ITERATIONS, _TOLERANCE = 30, 1e-3
_NUMBERS_IN_A_QUESTION = 2**21
_NEGLIGIBLE = 1e-7
"""A variance that is only rounding. The scans' total variance is about 1."""


def fit_components(ask: Ask, study: Study, training: Selection, scaling: Scaling) -> Components:
    pairs = ask(PairSums(selection=training, scaling=scaling))
    sums = ask(TrendSums(selection=training, scaling=scaling))
    patients, pixels = round(pairs[PATIENT_MEAN, ONE]), scan_pixels(study)
    # With about as many components as patients, each would be close to one patient's scan.
    count = max(1, min(study.model.components, patients // study.privacy.min_cell, pixels))

    def leading(trend: Floats, weights: Floats) -> tuple[Floats, Floats]:
        def product(basis: Floats) -> Floats:
            # Weights times patients are of order 1, which fixed point holds well.
            question = CovarianceProduct(
                selection=training, scaling=scaling, trend=trend, weights=weights * patients, basis=basis
            )
            parts = np.array_split(basis, min(count, -(-basis.size // _NUMBERS_IN_A_QUESTION)))
            return np.concatenate([ask(question.replace(basis=part)) for part in parts]) / patients

        return subspace_iteration(product, np.random.default_rng(study.seed).normal(size=(count, len(weights), pixels)))

    if kind_of(study).components == "mean":
        trend = np.stack([sums[2] / patients, np.zeros(pixels)])
        variance, basis = leading(trend, np.eye(PAIR_TERMS)[None, None, PATIENT_MEAN] / patients)
        visit_variance, visit_basis = np.zeros(0), np.zeros((0, 1, pixels))
    else:
        trend, weights = _moment_estimators(pairs, sums)
        variance, basis = leading(trend, weights[:SAME_SCAN].reshape(2, 2, PAIR_TERMS))
        visit_variance, visit_basis = leading(trend, weights[None, None, SAME_SCAN])
    return Components(
        trend=trend,
        patient=basis.astype(np.float32),
        patient_variance=variance,
        visit=visit_basis[:, 0].astype(np.float32),
        visit_variance=visit_variance,
    )


def _moment_estimators(pairs: Floats, sums: Floats) -> tuple[Floats, Floats]:
    """The mean's intercept and slope, and the weights (5, 6) that estimate K⁰⁰, K⁰¹, K¹⁰, K¹¹ and Kʷ.

    E[Y_j Y_kᵀ] = K⁰⁰ + t_k K⁰¹ + t_j K¹⁰ + t_j t_k K¹¹ + [j = k] Kʷ, which least squares over all pairs inverts.
    """
    design = pairs[:PATIENT_MEAN, :PATIENT_MEAN]
    if np.linalg.cond(design) > 1e10:
        raise UserError(
            '[model] kind = "lofpca-cox" needs patients with three scans by the last landmark, to tell change from '
            "noise. Use later landmarks, or fpca-cox."
        )
    trend = np.linalg.solve(pairs[SAME_SCAN, :SAME_SCAN].reshape(2, 2), sums[:2])
    return trend.astype(np.float64), np.pad(np.linalg.inv(design), ((0, 0), (0, 1)))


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
