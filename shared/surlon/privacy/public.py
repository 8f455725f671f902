"""What a private study knows before it has asked anything, and the forms that its models may take."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Bundle
from surlon.features.design import feature_groups
from surlon.features.history import view_count
from surlon.features.scaling import Scaling
from surlon.features.table import column_names
from surlon.models.kinds import kind_of
from surlon.models.predictor import Predictor, build_network
from surlon.privacy.plan import plan_of
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.grid import snap, time_grid

_SPREADS_IN_A_RANGE = 4


def public_scaling(study: Study) -> Scaling:
    """From the public bounds alone: the middle of each range, and a quarter of its width."""
    ranges = [study.privacy.bounds[name] for name in study.data.numeric]
    low, high = np.reshape(ranges + [(0, 1)] * (len(column_names(study)) - len(ranges)), (-1, 2)).astype(np.float64).T
    dark, bright = study.privacy.image_bounds or study.scans.normalised_range or (0, 1)
    views, features = view_count(study), len(feature_groups(study))
    return Scaling(
        table_mean=(low + high) / 2,
        table_gain=np.tile(_SPREADS_IN_A_RANGE / (high - low), (views, 1)),
        scan_mean=np.full((study.scan_channels, *study.scans.size), (dark + bright) / 2, np.float32),
        scan_gain=np.full((views, study.scan_channels), _SPREADS_IN_A_RANGE / (bright - dark)),
        feature_mean=np.zeros(features),
        feature_gain=np.ones(features),
    )


def blank_predictor(study: Study, smoothness: float = 0) -> Predictor:
    """A model that has learnt nothing."""
    network = None if kind_of(study).network is None else build_network(study, smoothness).vector()
    linear = np.zeros(len(feature_groups(study)))
    return Predictor(scaling=public_scaling(study), linear=linear, network=network, smoothness=smoothness)


def blank_log_hazard(study: Study) -> NDArray[np.float64]:
    """(landmarks, pieces)"""
    return np.zeros((len(study.prediction.landmarks), len(plan_of(study).pieces) - 1))


def baseline_of(study: Study, log_hazard: NDArray[np.float64]) -> Baseline:
    """The pieces' hazards (landmarks, pieces) on the study's time grid. Being exponentials, they always rise."""
    prediction, pieces = study.prediction, plan_of(study).pieces
    end = prediction.starts[-1] + prediction.horizons[-1]
    edges = np.union1d(time_grid(prediction, end), snap(np.add.outer(prediction.starts, pieces[1:])))
    at_pieces = np.pad(np.exp(log_hazard).cumsum(1), ((0, 0), (1, 0)))
    hazard = [np.interp(edges - start, pieces, row) for start, row in zip(prediction.starts, at_pieces, strict=True)]
    return Baseline(edges=edges, cumulative_hazard=np.array(hazard), follow_up=np.full(len(hazard), snap(end)))


def form(value: Any) -> Hashable:
    """The shapes and types of the arrays in a value.

    An array of another shape could broadcast along the patients, or fail only at a site that has some.
    """
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str
    if isinstance(value, Bundle):
        return tuple(form(item) for _, item in value)
    return tuple(map(form, value)) if isinstance(value, tuple) else value is None
