"""Isotonic calibration, from the validation patients' summed risk groups."""

from functools import cache

import numpy as np

from surlon.core.arrays import Floats
from surlon.data.cohort.roles import Selection
from surlon.estimation.evaluation import evaluate_held_out
from surlon.features.question import Ask
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study
from surlon.survival.isotonic import Calibration, isotonic_knots
from surlon.survival.metrics.intervals import Z
from surlon.survival.metrics.results import Evaluation


def fit_calibration(
    ask: Ask, study: Study, model: FittedModel, selection: Selection, edges: Floats, refit: FittedModel | None = None
) -> Calibration:
    """The maps that mend `model` on the selected patients, or else those for its `refit`, which has trained on them.

    A refit's risks have shifted, and a steep map would magnify the shift. So each knot moves to the refit's risk at the
    same quantile of these patients. Their outcomes play no part in that.
    """
    found = evaluate_held_out(ask, study, model, selection, edges)
    after_refit = cache(lambda: evaluate_held_out(ask, study, refit or model, selection, edges))

    def knots(landmark: float, horizon: float) -> Floats:
        bins = _bins(found, landmark, horizon)
        risks, calibrated = mended = isotonic_knots(*bins)
        if refit is None or not mended.size:
            return mended
        if not (later := _bins(after_refit(), landmark, horizon)).size:
            return np.empty((2, 0))
        quantiles = np.interp(risks, bins[0], _middles(bins[-1]))
        return np.stack([np.interp(quantiles, _middles(later[-1]), later[0]), calibrated])

    prediction = study.prediction
    return Calibration.of([[knots(at, ahead) for ahead in prediction.horizons] for at in prediction.landmarks])


def _bins(evaluation: Evaluation, landmark: float, horizon: float) -> Floats:
    """(4, bins) predicted risk, Kaplan-Meier risk, its error, and the patients: at least `min_cell`."""
    bins = [
        (group.predicted, group.observed, (group.upper - group.lower) / (2 * Z), group.patients)
        for group in evaluation.calibration
        if (group.landmark, group.horizon) == (landmark, horizon)
    ]
    return np.reshape(sorted(bins), (-1, 4)).T


def _middles(sizes: Floats) -> Floats:
    return (sizes.cumsum() - sizes / 2) / sizes.sum()
