"""The patterns in which patients' scans change most steadily. Scans show them more precisely than outcomes can."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from surlon.data.cohort.roles import Selection
from surlon.features.design import view_columns
from surlon.features.history import VIEWS
from surlon.features.scaling import Scaling
from surlon.questions.base import Ask
from surlon.questions.progression import DIRECTIONS, ProgressionCounts, ProgressionSums
from surlon.study.schema import Study

Floats = NDArray[np.float64]
_TRIPS = 10
_RIDGE = 0.5
"""The noise's covariance comes from few departures for its size, so this much of its diagonal is added."""
_LEAST_NOISE = 0.02
"""A summary that never varied in training, such as empty background, must not be blown up."""
_SPARSITY = 6
"""Most entries of a pattern are noise. One whose square is this many times the median is halved."""


def fit_progression(ask: Ask, study: Study, training: Selection, scaling: Scaling) -> Floats:
    """(patterns, 2, features) each pattern as a mix of the change features, and of the slope features.

    A pattern maximises the variance of patients' slopes over that of the noise. Its mixes have a variance of about 1.
    """
    none = np.zeros((0, 2, len(scaling.feature_gain)))
    if not ProgressionSums.applies_to(study):
        return none
    lines, departing, freedom = ask(ProgressionCounts(selection=training, scaling=scaling))
    # With fewer, a pattern would be close to one patient's own change.
    if departing < DIRECTIONS * max(study.privacy.min_cell, 2):
        return none
    columns = [view_columns(study, scaling, view) for view in VIEWS[1:]]
    summaries = len(scaling.feature_gain[columns[0]])

    def covariances(vectors: Floats) -> Floats:
        sums = ask(ProgressionSums(selection=training, scaling=scaling, vectors=vectors))
        return sums / np.array([lines, freedom])[:, None, None]

    of_slopes, of_noise = covariances(np.zeros((1, summaries)))[:, 0]
    if not (varies := of_slopes > 1e-12).any():
        return none
    unit = 1 / np.sqrt(of_noise + _LEAST_NOISE * of_slopes.mean())

    def products(vectors: Floats) -> Floats:
        signal, noise = covariances(vectors * unit)[:, 1:] * unit
        return np.stack([signal, noise + _RIDGE * vectors])

    ratio, vectors = leading_ratios(products, np.random.default_rng(study.seed).normal(size=(DIRECTIONS, summaries)))
    squares = vectors**2
    vectors *= squares / (squares + _SPARSITY * np.median(squares[:, varies], axis=1, keepdims=True) + 1e-300)
    # A change is the difference of two scans, so it holds twice the variance of a scaled slope.
    patterns = vectors[ratio > 1] * unit / np.sqrt(2 * ratio[ratio > 1, None])
    mixes = np.zeros((len(patterns), *none.shape[1:]))
    for view, own in enumerate(columns):
        mixes[:, view, own] = patterns
    return mixes


def leading_ratios(products: Callable[[Floats], Floats], start: Floats) -> tuple[Floats, Floats]:
    """The largest vᵀAv / vᵀBv and their v, with vᵀBv = 1, by Davidson's method. `products` stacks vA and vB."""
    basis, images, wanted = start[:0], np.stack([start[:0]] * 2), start
    for _ in range(_TRIPS):
        _, sizes, new = np.linalg.svd(wanted - wanted @ basis.T @ basis, full_matrices=False)
        if not len(new := new[sizes > 1e-7]):
            break
        basis, images = np.vstack([basis, new]), np.hstack([images, products(new)])
        ratio, mix = (found.T[::-1][: len(start)] for found in eigh(*(images @ basis.T)))
        wanted = mix @ images[0] - ratio[:, None] * (mix @ images[1])
    return ratio, mix @ basis
