"""Isotonic calibration, from the validation patients' summed risk groups."""

import numpy as np
from numpy.typing import NDArray

from surlon.cohort.roles import Selection
from surlon.evaluation.federated import evaluate_held_out
from surlon.evaluation.intervals import Z
from surlon.models.fitted import FittedModel
from surlon.questions.base import Ask
from surlon.study.schema import Study
from surlon.survival.isotonic import Calibration, isotonic_knots


def fit_calibration(
    ask: Ask, study: Study, model: FittedModel, selection: Selection, edges: NDArray[np.float64]
) -> Calibration:
    """A bin is a calibration group of at least `min_cell` patients. Kaplan-Meier weights them for censoring."""
    groups = evaluate_held_out(ask, study, model, selection, edges).calibration

    def knots(landmark: float, horizon: float) -> NDArray[np.float64]:
        bins = [
            (group.predicted, group.observed, (group.upper - group.lower) / (2 * Z), group.patients)
            for group in groups
            if (group.landmark, group.horizon) == (landmark, horizon)
        ]
        return isotonic_knots(*np.reshape(sorted(bins), (-1, 4)).T)

    prediction = study.prediction
    return Calibration.of([[knots(at, ahead) for ahead in prediction.horizons] for at in prediction.landmarks])
