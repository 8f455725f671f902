"""A baseline hazard for each site. The site fits it, and only its own copy of the model holds it."""

from collections.abc import Sequence

import numpy as np

from surlon.core.arrays import Floats
from surlon.data.cohort.roles import Selection
from surlon.features.cells import Cells, follow_up_counts
from surlon.features.scanners import names_sites
from surlon.features.workspace import Workspace
from surlon.models.objectives.base import objective_of
from surlon.models.predictor import Predictor
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.cox import risk_sets

OWN_SITE = ""
"""The name in a site's own copy. It stands for every patient who is scored with that copy."""


def site_baselines(
    study: Study, predictor: Predictor, pooled: Baseline, training: Selection, sites: Sequence[Workspace]
) -> dict[str, Floats]:
    """The cumulative hazard of each site that has `min_cell` events, on the pooled baseline's grid."""
    # A mixture of hazards stands on the baseline of its linear score.
    predictor = predictor if objective_of(study).proportional else predictor.linear_alone()
    found = {}
    for site in sites:
        parts = site.records.by_site() if names_sites(site.study, site.records) else {OWN_SITE: site.records}
        for name, records in parts.items():
            own = site if len(parts) == 1 else Workspace(site.study, records, site.device)
            if (hazard := _breslow(study, predictor, pooled, training, own)) is not None:
                found[name] = hazard
    return found


def _breslow(
    study: Study, predictor: Predictor, pooled: Baseline, training: Selection, site: Workspace
) -> Floats | None:
    """In cells of `min_cell` patients, since the model may be passed on."""
    starts, min_cell = study.prediction.starts, study.privacy.min_cell
    sets = risk_sets(pooled.edges, follow_up_counts(site, pooled.edges, training), starts, min_cell)
    if sets.distinct_events < min_cell or not sets.enough.all():
        return None
    rows, scores = predictor.row_scores(study, site, training)
    sums = Cells.of(training, sets).place(site).risk_sums(rows, scores).cpu().numpy()
    hazard = sets.baseline(pooled.edges, starts, sets.fit(sums[:-1].reshape(1, len(starts), -1), sums[-1]))
    # Past the site's own follow-up, it goes on in proportion to the pooled one.
    last = (sets.counts[..., 1] > 0).cumsum(axis=1).argmax(axis=1)[:, None]
    by_then = np.take_along_axis(pooled.cumulative_hazard, last, axis=1)
    ratio = np.divide(hazard[:, -1:], by_then, out=np.ones_like(by_then), where=by_then > 0)
    return hazard + ratio * np.maximum(pooled.cumulative_hazard - by_then, 0)
