"""From the pooled hyperparameters to the effects that a model keeps of some sites' scanners."""

from collections.abc import Sequence

import numpy as np

from surlon.features.design import Design
from surlon.features.harmonisation import ScannerEffects
from surlon.features.rounding import rounded_mean
from surlon.features.scaling import gain_of
from surlon.features.scanners import names_sites
from surlon.features.workspace import Workspace
from surlon.models.predictor import Predictor
from surlon.study.schema import Study

_FINER = 4
"""Than a centre's rounding, since an effect changes predictions. A step is still what four usual patients move it."""


def predictor_at(study: Study, predictor: Predictor, sites: Sequence[Workspace]) -> Predictor:
    """With the effects of these sites' scanners in place of the hyperparameters, if it has any.

    An effect is rounded, and a scanner with fewer than `min_cell` training patients has none.
    """
    if (pooled := predictor.scaling.harmonisation) is None:
        return predictor
    design = Design(study, predictor.scaling.replace(harmonisation=None))
    weights, shifts = predictor.linear[design.scan_columns], {}
    for site in sites:
        features = design.of_rows(site, missing=np.nan)[:, design.scan_columns]
        for scanner, effect in pooled.effects(site, features):
            if (patients := len(scanner.firsts)) >= study.privacy.min_cell:
                gain = gain_of((np.nan_to_num(features[scanner.training]) @ weights).std(keepdims=True), 1e-9)
                shifts[scanner.name] = rounded_mean(study, np.array([effect @ weights]), gain, _FINER * patients).item()
    effects = ScannerEffects(
        by_site=any(names_sites(site.study, site.records) for site in sites),
        shifts=shifts,
        unit=weights / (weights @ weights or 1),
    )
    return predictor.replace(scaling=design.scaling.replace(scanner_effects=effects if len(weights) else None))
