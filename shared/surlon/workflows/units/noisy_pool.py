"""In a private study: a site's exact data beside the noisy means and hazard over all sites.

What follows from exact data must change no reply. So none of these doubts is plain, and they only warn.
"""

from collections.abc import Iterator

import numpy as np

from surlon.core.bundle import parts_of
from surlon.features.scaling import Scaling
from surlon.features.site_profile import first_values
from surlon.features.workspace import Workspace
from surlon.questions.gradients import Gradient
from surlon.questions.plan import plan_of
from surlon.workflows.units.doubt import Doubt, scale_remedy, time_column

_FEWEST_DIFFERENT, _TAIL, _ODD_FACTOR = 10, 0.025, 1.5
_ODD_RATE, _ERRORS = 3, 2
_MOST_FOLLOW_UPS = 0.9


def noisy_pool_doubts(site: Workspace, gradient: Gradient) -> list[Doubt]:
    return [*_of_the_inputs(site, next(parts_of(gradient, Scaling))), *_of_the_outcome(site, gradient)]


def _of_the_inputs(site: Workspace, scaling: Scaling) -> Iterator[Doubt]:
    """A private mean is clipped, so it is compared with the bulk of the values, and not with their mean."""
    columns = first_values(site.study, site.records).T
    for name, column, centre in zip(site.study.data.numeric, columns, scaling.table_mean, strict=False):
        values = column[~np.isnan(column)]
        if len(np.unique(values)) < _FEWEST_DIFFERENT:
            continue
        low, median, high = np.quantile(values, [_TAIL, 0.5, 1 - _TAIL])
        small, large = sorted([abs(median), abs(centre)])
        if not low <= centre <= high and large > _ODD_FACTOR * small:
            finding = (
                f"'{name}' is mostly {low:.3g} to {high:.3g} here, and its noisy mean over all sites is {centre:.3g}, "
                "as if a site had it in another unit."
            )
            yield Doubt(name, finding, scale_remedy(name), plain=False)


def _of_the_outcome(site: Workspace, gradient: Gradient) -> Iterator[Doubt]:
    study, rows = site.study, site.rows
    starts, horizon = np.array(study.prediction.starts), study.prediction.horizons[0]
    outcome = rows.outcome.of(gradient.selection.cause).since(starts[rows.landmark])
    exposure, events = outcome.exposure(plan_of(study).pieces)
    observed, expected = np.sum([events, exposure * np.exp(gradient.log_hazard)[rows.landmark]], (1, 2)) / len(starts)
    fewer, more = sorted([observed, expected])
    if (reach := np.quantile(outcome.time, _MOST_FOLLOW_UPS)) < horizon / 2:
        finding = (
            f"Nine in ten follow-ups end within {reach:.3g} {study.data.time_unit} here, and the first horizon is "
            f"{horizon:g}, as if times were in another unit."
        )
        yield Doubt(time_column(study), finding, "`time_unit`", plain=False)
    elif more > _ODD_RATE * (fewer + _ERRORS * np.sqrt(fewer + 1)):
        finding = (
            f"This site has {observed:.0f} events where the hazard over all sites gives {expected:.0f}, as if a site "
            "had its times in another unit, or its codes for the event and for censoring swapped."
        )
        yield Doubt(time_column(study), finding, "`time_unit` or `recode`", plain=False)
