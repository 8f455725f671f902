"""Evaluation across sites: the questions to ask, in order. The score tables are used here and kept nowhere."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.question import Ask
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.questions.evaluation import BrierSums, PredictionSums, Ranking, ScoreCounts, ScoreTables, Weighting
from surlon.questions.follow_up import count
from surlon.study.privacy import PrivacySettings
from surlon.study.schema import Study
from surlon.survival.grid import snap
from surlon.survival.metrics.groups import find_cuts, group_size
from surlon.survival.metrics.life_table import EVENT, beyond, censoring_survival, from_exits
from surlon.survival.metrics.results import Evaluation
from surlon.survival.metrics.scoring import HorizonSums, LandmarkSums, ScoreTable, no_estimates

Floats = NDArray[np.float64]
_CELLS_IN_A_QUESTION = 2**20
"""The coordinator holds every site's reply at once, so large tables are asked for one by one."""
_Key = tuple[int, float | None]
"""A landmark's position, and the horizon whose risk ranks its patients: None for the model's own score."""


@dataclass(frozen=True)
class _Cohort:
    """What the pooled counts say about one landmark's evaluated patients."""

    patients: int
    events: int
    edges: Floats
    """The shortest time axis that loses nothing."""
    lasts: NDArray[np.int64]
    """The interval of `edges` that ends at each horizon."""
    weighting: Weighting


def evaluate_held_out(ask: Ask, study: Study, model: FittedModel, selection: Selection, edges: Floats) -> Evaluation:
    """Every metric of `model` on the selected patients of all sites, at each landmark and horizon.

    `edges` is the shared time grid. Nothing is random, and a cohort of fewer than `min_cell` patients is not scored.
    """
    prediction, min_cell = study.prediction, study.privacy.min_cell
    counts = count(ask, edges, [selection])[0, ..., :2].round()
    cohorts = [_describe(index, exits, edges, study, model) for index, exits in enumerate(counts)]
    large = [index for index, cohort in enumerate(cohorts) if cohort.patients >= min_cell]
    sums = _gather(ask, study, model, selection, edges, cohorts, large) if large else {}
    parts = []
    for index, (landmark, cohort) in enumerate(zip(prediction.landmarks, cohorts, strict=True)):
        if index in sums:
            parts.append(sums[index].evaluation())
        else:
            reason = f"there are fewer than {min_cell} patients" if cohort.patients else "there are no patients"
            by_horizon = np.cumsum(counts[index, :, 0])[_horizon_intervals(edges, study, index)]
            events = dict(zip([*prediction.horizons, None], [*map(int, by_horizon), cohort.events], strict=True))
            parts.append(no_estimates(landmark, cohort.patients, events, reason))
    return Evaluation(
        estimates=tuple(row for part in parts for row in part.estimates),
        calibration=tuple(group for part in parts for group in part.calibration),
        curves=tuple(curve for part in parts for curve in part.curves),
    )


def exact_workspace(study: Study, records: Records, device: str = "cpu") -> Workspace:
    """For figures that stay with whoever holds the records. They need no small cells, so `min_cell` is 1."""
    return Workspace(study.model_copy(update={"privacy": PrivacySettings(min_cell=1)}), records, device)


def compact_axis(needed: NDArray[np.bool_], occupied: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The edges to keep: those `needed`, and the last of each run of others at which someone is censored.

    Between two events only the number censored matters, so no estimate changes.
    """
    marked = np.flatnonzero(needed | occupied)
    return marked[needed[marked] | np.append(needed[marked][1:], True)]


def _horizon_intervals(edges: Floats, study: Study, index: int) -> NDArray[np.int64]:
    return np.searchsorted(edges, snap(study.prediction.starts[index] + np.array(study.prediction.horizons)))


def _describe(index: int, counts: Floats, edges: Floats, study: Study, model: FittedModel) -> _Cohort:
    events, exits = counts.T
    table = from_exits(counts)
    lasts = _horizon_intervals(edges, study, index)
    kept = compact_axis((events > 0) | np.isin(np.arange(len(edges)), lasts), exits > 0)
    supported = (beyond(table).numpy()[lasts] > 0) & (edges[lasts] <= snap(model.baseline.follow_up[index]))
    return _Cohort(
        patients=int(exits.sum()),
        events=int(table[:, EVENT].sum()),
        edges=edges[kept],
        lasts=np.searchsorted(kept, lasts),
        weighting=Weighting(landmark=index, followed=censoring_survival(table).numpy(), lasts=lasts[supported]),
    )


def _gather(
    ask: Ask,
    study: Study,
    model: FittedModel,
    selection: Selection,
    edges: Floats,
    cohorts: list[_Cohort],
    landmarks: list[int],
) -> dict[int, LandmarkSums]:
    horizons = study.prediction.horizons
    keys: list[_Key] = [(index, by) for index in landmarks for by in (None, *(() if model.proportional else horizons))]

    def parts(question: ScoreCounts | ScoreTables | PredictionSums | BrierSums) -> list[Floats]:
        return question.split(ask(question), study)

    def ranked(cuts: list[Floats]) -> tuple[Ranking, ...]:
        return tuple(Ranking(landmark=i, horizon=by, cuts=each) for (i, by), each in zip(keys, cuts, strict=True))

    groupings = find_cuts(
        lambda cuts: parts(ScoreCounts(model=model, selection=selection, rankings=ranked(cuts))),
        [cohorts[i].patients for i, _ in keys],
        [group_size(cohorts[i].patients, len(cohorts[i].edges), study.privacy.min_cell) for i, _ in keys],
    )
    rankings = ranked([grouping.cuts for grouping in groupings])
    varied = [ranking for ranking, grouping in zip(rankings, groupings, strict=True) if not grouping.constant]
    limited = varied if study.privacy.min_cell > 1 else []
    axes = tuple(cohort.edges for cohort in cohorts)
    at_once = max(1, _CELLS_IN_A_QUESTION // max(2 * each.groups * len(axes[each.landmark]) for each in rankings))
    batches = (rankings[first : first + at_once] for first in range(0, len(rankings), at_once))
    asked = (ScoreTables(model=model, selection=selection, rankings=batch, edges=axes) for batch in batches)
    counted = (table for question in asked for table in parts(question))
    tables = {
        key: ScoreTable(torch.tensor(table), torch.tensor(grouping.spread) if study.privacy.min_cell > 1 else 0)
        for key, table, grouping in zip(keys, counted, groupings, strict=True)
    }

    by_risk = tuple(ranking for ranking in rankings if model.proportional or ranking.horizon is not None)
    summed = parts(PredictionSums(model=model, selection=selection, rankings=by_risk))
    predicted = iter([at_horizon for part in summed for at_horizon in part])

    losses: dict[int, Floats] = {}
    if weightings := tuple(cohorts[i].weighting for i in landmarks if len(cohorts[i].weighting.lasts)):
        errors = parts(BrierSums(model=model, selection=selection, edges=edges, weightings=weightings))
        losses = {weighting.landmark: part for weighting, part in zip(weightings, errors, strict=True)}

    return {
        index: LandmarkSums(
            landmark=study.prediction.landmarks[index],
            elapsed=snap(cohorts[index].edges - study.prediction.starts[index]),
            table=tables[index, None],
            group_limit=max((each.groups for each in limited if each.landmark == index), default=None),
            horizons=[
                HorizonSums(
                    horizon=horizon,
                    last=int(cohorts[index].lasts[position]),
                    table=tables[index, None if model.proportional else horizon],
                    predicted=next(predicted),
                    losses=losses[index][position] if position < len(cohorts[index].weighting.lasts) else None,
                )
                for position, horizon in enumerate(horizons)
            ],
        )
        for index in landmarks
    }
