"""The global Breslow baseline, from the sites' risk sets."""

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.features.question import Ask
from surlon.models.fitted import FittedModel
from surlon.models.predictor import Predictor
from surlon.questions.follow_up import count
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.scorers import ModelScorer
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline


def breslow_baseline(
    ask: Ask, study: Study, predictor: Predictor, selection: Selection, edges: NDArray[np.float64]
) -> Baseline:
    """H(t) = Σ_{k ≤ t} D_k / R_k at each landmark. One with fewer than `min_cell` patients gets no follow-up."""
    likelihood = PooledLikelihood.from_counts(ask, study, edges, [selection], count(ask, edges, [selection]))
    return baseline_of(likelihood, study, predictor, edges)


def baseline_of(
    likelihood: PooledLikelihood, study: Study, predictor: Predictor, edges: NDArray[np.float64]
) -> Baseline:
    (sets,), (fit,), starts = (
        likelihood.risk_sets,
        likelihood.fits(ModelScorer(predictor=predictor)),
        study.prediction.starts,
    )
    follow_up = np.maximum(((sets.counts[..., 1] > 0) * edges).max(axis=1, initial=0) * sets.enough, starts)
    followed = slice(np.searchsorted(edges, follow_up.max()) + 1)
    return Baseline(
        edges=edges[followed], cumulative_hazard=sets.baseline(edges, starts, fit)[:, followed], follow_up=follow_up
    )


def fit_baseline(ask: Ask, model: FittedModel, selection: Selection, edges: NDArray[np.float64]) -> Baseline:
    """A new baseline for a trained model's scores."""
    return breslow_baseline(ask, model.study, model.predictor, selection, edges)
