"""The global Breslow baseline, from the sites' risk sets."""

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.features.question import Ask
from surlon.features.rounding import rounded_mean
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import VisitLags, count
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.scorers import Scorer, StoredScorer
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.cox import CoxFit, RiskSets


def breslow_baseline(
    ask: Ask, study: Study, scorer: Scorer, selection: Selection, edges: NDArray[np.float64]
) -> Baseline:
    """H(t) = Σ_{k ≤ t} D_k / R_k at each landmark. One with fewer than `min_cell` patients gets no follow-up."""
    likelihood = PooledLikelihood.from_counts(ask, study, edges, [selection], count(ask, edges, [selection]))
    return baseline_of(likelihood, study, scorer, edges).replace(advance=usual_advance(ask, study, likelihood))


def usual_advance(ask: Ask, study: Study, likelihood: PooledLikelihood) -> NDArray[np.float64]:
    """`Baseline.advance`. Only a prediction between landmarks needs it."""
    (sets,), starts = likelihood.risk_sets, np.array(study.prediction.starts)
    gaps, used = np.diff(starts), np.flatnonzero(sets.landmarks_used)
    if not (VisitLags.applies_to(study) and len(used)):
        return gaps
    lags = ask(VisitLags(selection=likelihood.selections[0], landmarks_used=sets.landmarks_used))
    patients = sets.exits.sum(axis=1)
    summed = used[np.searchsorted(used[:-1], np.arange(len(starts)))]  # A later landmark stands for one that is not.
    latest_visit = starts[summed] - lags[summed] / patients[summed]
    # Visits are spread over about a quarter of the gap.
    return rounded_mean(study, np.diff(latest_visit), 4 / gaps, patients[summed[1:]]).clip(0)


def baseline_of(likelihood: PooledLikelihood, study: Study, scorer: Scorer, edges: NDArray[np.float64]) -> Baseline:
    return _on_the_grid(likelihood.risk_sets[0], likelihood.fits(scorer)[0], study.prediction.starts, edges)


def null_baseline(sets: RiskSets, study: Study, edges: NDArray[np.float64]) -> Baseline:
    """Nelson and Aalen's estimate, which takes no question."""
    return _on_the_grid(sets, sets.null_fit, study.prediction.starts, edges)


def _on_the_grid(sets: RiskSets, fit: CoxFit, starts: tuple[float, ...], edges: NDArray[np.float64]) -> Baseline:
    follow_up = np.maximum(((sets.counts[..., 1] > 0) * edges).max(axis=1, initial=0) * sets.enough, starts)
    followed = slice(np.searchsorted(edges, follow_up.max()) + 1)
    return Baseline(
        edges=edges[followed], cumulative_hazard=sets.baseline(edges, starts, fit)[:, followed], follow_up=follow_up
    )


def fit_baseline(ask: Ask, model: FittedModel, selection: Selection, edges: NDArray[np.float64]) -> Baseline:
    """A new baseline for a trained model's scores."""
    return breslow_baseline(ask, model.study, StoredScorer(model=model), selection, edges)
