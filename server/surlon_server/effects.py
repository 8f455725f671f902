"""A run's hazard ratios or, for a model that has none, the same check for confounding by site through its score."""

from collections.abc import Iterator, Sequence
from math import isnan

import numpy as np

from surlon.core.spelling import listed
from surlon.estimation.between_sites import between_sites
from surlon.estimation.fit import Fit
from surlon.features.workspace import Workspace
from surlon.questions.within_sites import WithinSiteSums
from surlon.survival.hazard_ratios import HazardRatios, ScoreLoss
from surlon.survival.metrics.results import Evaluation


def effects_of(
    found: HazardRatios, final: Fit, tested: tuple[Fit, Evaluation] | None, simulated: Sequence[Workspace]
) -> HazardRatios:
    """`tested` is a model with its figures on held-out patients, on whom overfitting cannot hide confounding."""
    job, study = final.estimator.job, final.estimator.job.study
    has_ratios = any(not isnan(row.beta) for row in found.coefficients)
    if has_ratios and any(row.baseline == "site" for row in found.coefficients):
        return found.replace(notes=(*found.notes, *_idle_sites(found, simulated)))
    if job.sites > 1 and WithinSiteSums.applies_to(study) and not study.is_private:
        found = found.replace(score_loss=_by_the_score(final, None if study.evaluation.leave_site_out else tested))
    # Whoever trains a network need not hear of missing ratios at the top of the report.
    if study.kind.network is not None and not has_ratios:
        return found.replace(notes=(), method=found.notes + found.method)
    return found


def _by_the_score(final: Fit, tested: tuple[Fit, Evaluation] | None) -> ScoreLoss | None:
    fit = tested[0] if tested else final
    job, study = fit.estimator.job, fit.estimator.job.study
    if tested:
        figures = (tested[1].find("harrell_c", landmark) for landmark in study.prediction.landmarks)
        events = np.array([own.events if own and own.value is not None else 0 for own in figures])
    else:
        (sets,) = job.likelihood("the training patients", [job.training]).risk_sets
        events = sets.events.sum(axis=1)
    if events.max() < study.privacy.min_cell:
        return None
    selection = job.training.replace(role="test") if tested else job.training
    return between_sites(job, fit.model, selection, int(events.argmax()))


def _idle_sites(found: HazardRatios, simulated: Sequence[Workspace]) -> Iterator[str]:
    """A real site's name is never tied to its counts."""
    for cause, count in found.idle_sites.items():
        names = ""
        for site in simulated:
            if idle := site.records.sites_without(cause):
                names = f" ({'among them ' * (len(idle) < count)}{listed(idle)})" * (len(idle) <= count)
        if count:
            sites, they = ("1 site has", "it adds") if count == 1 else (f"{count} sites have", "they add")
            kind = "competing event" if cause == "competing" else "event"
            yield (
                f"{sites} no {kind}{names}, so {they} nothing to the hazard ratios with site baselines. "
                "Check the outcome's coding there."
            )
