"""A site's figures on its own patients: the only results that leave it without being summed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.roles import Selection
from surlon.estimation.baseline import fit_baseline
from surlon.estimation.evaluation import evaluate_held_out, only_overall
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import count
from surlon.survival.metrics.folds import combine
from surlon.survival.metrics.results import Evaluation, Metric

if TYPE_CHECKING:
    from surlon.features.workspace import Workspace

SHARED_METRICS: tuple[Metric, ...] = ("auc", "harrell_c", "uno_c", "antolini_c", "brier", "observed_over_expected")
_HANDFUL = 5
_FEWEST_WITHHOLDING = 3
_MOST_HAZARD_POINTS = 20


class FiguresRequest(Bundle):
    model: FittedModel
    test: Selection | None
    """None for a model that was trained on everyone: only its baseline is wanted."""
    training: Selection
    edges: Array


class HazardCurve(Bundle):
    """A site's own Breslow baseline at one landmark, at a few times counted from the patients' origin."""

    landmark: float
    time: tuple[float, ...]
    cumulative_hazard: tuple[float, ...]


class SiteFigures(Bundle):
    evaluation: Evaluation
    baseline: tuple[HazardCurve, ...]


def site_figures(workspace: "Workspace", request: FiguresRequest) -> SiteFigures | None:
    """The site's own metrics and baseline, or None if it has too few events for either.

    Every metric, and every step of the baseline, rests on at least `min_cell` events and never on five or fewer.
    """
    fewest = max(workspace.study.privacy.min_cell, _HANDFUL + 1)
    trained = count(workspace.ask, request.edges, [request.training])[0, ..., 0]
    evaluation = _own_metrics(workspace, request, fewest)
    baseline = _coarse_baseline(workspace, request, trained, fewest) if trained.sum(1).max() >= fewest else ()
    return SiteFigures(evaluation=evaluation, baseline=baseline) if evaluation.estimates or baseline else None


def _own_metrics(workspace: "Workspace", request: FiguresRequest, fewest: int) -> Evaluation:
    if request.test is None or count(workspace.ask, request.edges, [request.test])[0, ..., 0].sum(1).max() < fewest:
        return Evaluation()
    own = evaluate_held_out(workspace.ask, only_overall(workspace.study), request.model, request.test, request.edges)
    rows = [row for row in own.estimates if row.metric in SHARED_METRICS and row.value is not None]
    return Evaluation(estimates=tuple(row for row in rows if min(row.events, row.support) >= fewest))


def _coarse_baseline(
    workspace: "Workspace", request: FiguresRequest, events: NDArray[np.float64], fewest: int
) -> tuple[HazardCurve, ...]:
    baseline = fit_baseline(workspace.ask, request.model, request.training, request.edges)
    curves = []
    for index, landmark in enumerate(workspace.study.prediction.landmarks):
        if steps := _steps(events[index], max(fewest, events[index].sum() / _MOST_HAZARD_POINTS)):
            time = request.edges[steps]
            hazard = np.interp(time, baseline.edges, baseline.cumulative_hazard[index])
            curves.append(HazardCurve(landmark=landmark, time=time.tolist(), cumulative_hazard=hazard.tolist()))
    return tuple(curves)


def _steps(events: NDArray[np.float64], size: float) -> list[int]:
    """The intervals by which another `size` events have happened."""
    so_far = np.cumsum(events)
    steps = [int(np.searchsorted(so_far, size))]
    while steps[-1] < len(events):
        steps.append(int(np.searchsorted(so_far, so_far[steps[-1]] + size)))
    return steps[:-1]


def shown(replies: Mapping[str, SiteFigures | None]) -> dict[str, SiteFigures]:
    """The figures that may be published: those that no site withholds, or that at least three do.

    Otherwise the global figure, less the others, would give away what one or two sites withheld. The rule holds
    for each metric, landmark and horizon by itself, and for each landmark's baseline.
    """
    given = {site: figures for site, figures in replies.items() if figures is not None}
    rows = {site: figures.evaluation.estimates for site, figures in given.items()}
    metrics = Counter((row.metric, row.landmark, row.horizon) for own in rows.values() for row in own)
    baselines = Counter(curve.landmark for figures in given.values() for curve in figures.baseline)

    def safe(sharing: int) -> bool:
        return not 0 < len(replies) - sharing < _FEWEST_WITHHOLDING

    published = {}
    for site, figures in given.items():
        estimates = tuple(row for row in rows[site] if safe(metrics[row.metric, row.landmark, row.horizon]))
        baseline = tuple(curve for curve in figures.baseline if safe(baselines[curve.landmark]))
        if estimates or baseline:
            published[site] = SiteFigures(evaluation=Evaluation(estimates=estimates), baseline=baseline)
    return published


def combine_figures(
    folds: Sequence[Mapping[str, SiteFigures]], final: Mapping[str, SiteFigures]
) -> dict[str, SiteFigures]:
    """Each site's metrics over the folds, with its baseline under the final model. All are as `shown` leaves them.

    Observed/expected needs every fold: a mean over only those in which the site had enough events would be too high.
    """
    nothing = SiteFigures(evaluation=Evaluation(), baseline=())

    def over_the_folds(site: str) -> Evaluation:
        own = [fold.get(site, nothing).evaluation for fold in folds]
        rows = (
            row
            for row in combine(own).estimates
            if row.metric != "observed_over_expected"
            or all(each.find(row.metric, row.landmark, row.horizon) for each in own)
        )
        return Evaluation(estimates=tuple(rows))

    return {
        site: SiteFigures(evaluation=over_the_folds(site), baseline=final.get(site, nothing).baseline)
        for site in dict.fromkeys(site for figures in (*folds, final) for site in figures)
    }
