"""Evaluation across sites: the questions to ask, in order. The score tables are used here and kept nowhere."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.lockstep import together
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.estimation.rankings import Key, Tested, group_everyone, group_levels
from surlon.features.question import Ask
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.questions.evaluation import BrierSums, PredictionSums, RankedOutcomes, ScoreTables, Weighting
from surlon.questions.follow_up import count
from surlon.questions.scored_cohorts import subgroup_columns, subgroup_names
from surlon.study.privacy import PrivacySettings
from surlon.study.schema import Study
from surlon.survival.grid import snap
from surlon.survival.metrics import life_table
from surlon.survival.metrics.groups import MAX_RANKS, Grouping, group_size
from surlon.survival.metrics.life_table import ENTERED, EVENT, Outcomes
from surlon.survival.metrics.results import Evaluation
from surlon.survival.metrics.scoring import Blanks, HorizonSums, LandmarkSums, ScoreTable

_Who = tuple[int, int | None]
"""A landmark's position, and a subgroup's: None for everyone."""


@dataclass(frozen=True)
class _Cohort:
    """What the pooled counts say about one landmark's evaluated patients, or about a subgroup of them."""

    tested: Tested
    who: _Who
    grid: Floats
    """The edges after the landmark."""
    counts: Tensor
    """Their life table, with every column that the study can have."""

    @cached_property
    def table(self) -> Tensor:
        """Without the columns that are of no use. Where nobody enters late, the figures are those without entry."""
        late = bool(self.counts[1:, ENTERED:].any())
        return self.counts[:, : life_table.table_columns(competing=self.tested.competing, entry=late)]

    @cached_property
    def weighting(self) -> Weighting:
        at_exit, followed = life_table.inverse_weights(self.table)
        return Weighting(landmark=self.who[0], level=self.who[1], at_exit=at_exit.numpy(), followed=followed.numpy())

    @cached_property
    def lasts(self) -> NDArray[np.int64]:
        return self.weighting.lasts(self.grid, self.tested.study, self.tested.study.prediction.horizons)

    @cached_property
    def kept(self) -> NDArray[np.int64]:
        """The edges of the shortest time axis that loses nothing."""
        needed = (life_table.either_event(self.table).numpy() > 0) | np.isin(np.arange(len(self.grid)), self.lasts)
        return compact_axis(needed, life_table.exits(self.table).numpy() > 0)

    @cached_property
    def blanks(self) -> Blanks:
        study, so_far = self.tested.study, self.table[:, EVENT].cumsum(0)[[*self.lasts, -1]].long().tolist()
        return Blanks(
            landmark=study.prediction.landmarks[self.who[0]],
            patients=round(life_table.exits(self.table).sum().item()),
            events=dict(zip([*study.prediction.horizons, None], so_far, strict=True)),
            competing=self.tested.competing,
            thresholds=study.evaluation.thresholds,
        )

    @property
    def group_size(self) -> int:
        min_cell = self.tested.study.privacy.min_cell
        return group_size(self.blanks.patients, len(self.kept), min_cell, self.counts.shape[1])

    @cached_property
    def doubts(self) -> list[str]:
        """For each horizon, why its predictions cannot be judged, or nothing."""
        min_cell, reach = self.tested.study.privacy.min_cell, snap(self.tested.model.baseline.follow_up[self.who[0]])

        def doubt(last: int) -> str:
            if self.grid[last] > reach:
                return "the horizon is beyond the follow-up that the model was trained on"
            known = life_table.outcomes_known(self.table, last)
            return f"fewer than {min_cell} patients have a known outcome at the horizon" if known < min_cell else ""

        return [doubt(last) for last in self.lasts]


def evaluate_held_out(ask: Ask, study: Study, model: FittedModel, selection: Selection, edges: Floats) -> Evaluation:
    """Every metric of `model` on the selected patients of all sites, at each landmark and horizon.

    `edges` is the shared time grid. Nothing is random, and a cohort of fewer than `min_cell` patients is not scored.
    An inner fold gets no thresholds or subgroups.
    """
    tested = Tested(ask, study if selection.inner is None else only_overall(study), model, selection)
    min_cell, after = study.privacy.min_cell, [edges > start for start in snap(study.prediction.starts)]
    tables = life_table.from_exits(count(ask, edges, [selection])[0].round())
    columns = life_table.table_columns(competing=tested.competing, entry=bool(study.data.entry))
    everyone = [_Cohort(tested, (at, None), edges[own], tables[at, own, :columns]) for at, own in enumerate(after)]

    large = {at: cohort for at, cohort in enumerate(everyone) if cohort.blanks.patients >= min_cell}
    patients = {at: cohort.blanks.patients for at, cohort in large.items()}
    sizes = {at: each.group_size if min_cell > 1 else ceil(patients[at] / MAX_RANKS) for at, each in large.items()}
    groupings = group_everyone(tested, patients, sizes)
    of_levels, level_sizes = group_levels(tested, groupings)
    cohorts = {each.who: each for each in (*large.values(), *_subgroups(tested, everyone, of_levels))}
    found = _evaluations(tested, cohorts, groupings | of_levels, edges)

    def at_landmarks(level: int | None) -> Evaluation:
        parts = []
        for at, cohort in enumerate(everyone):
            size, blanks = cohort.blanks.patients, cohort.blanks
            if level is not None:
                size = level_sizes[at][level] if at in level_sizes else size
                blanks = replace(blanks, patients=0, events=dict.fromkeys(blanks.events, 0))
            parts.append(found.get((at, level)) or blanks.without_values(_why_withheld(size, min_cell)))
        return Evaluation.joined(parts)

    # Missing values are a subgroup only where there are some.
    absent = {column[-1] for column in subgroup_columns(tested.study)}
    absent -= {level for own in level_sizes.values() for level in np.flatnonzero(own)}
    names = {level: name for level, name in enumerate(subgroup_names(tested.study)) if level not in absent}
    return at_landmarks(None).replace(subgroups={name: at_landmarks(level) for level, name in names.items()})


def only_overall(study: Study) -> Study:
    """The study without thresholds and subgroups."""
    settings = study.evaluation.model_copy(update={"thresholds": (), "subgroups": ()})
    return study.model_copy(update={"evaluation": settings})


def exact_workspace(study: Study, records: Records, device: str = "cpu") -> Workspace:
    """For figures that stay with whoever holds the records. They need no small cells, so `min_cell` is 1."""
    return Workspace(study.model_copy(update={"privacy": PrivacySettings(min_cell=1)}), records, device)


def compact_axis(needed: NDArray[np.bool_], occupied: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The edges to keep: those `needed`, and the last of each run of others at which someone is censored.

    Between two events only the numbers who enter and are censored matter, so no estimate changes.
    """
    marked = np.flatnonzero(needed | occupied)
    return marked[needed[marked] | np.append(needed[marked][1:], True)]


def _why_withheld(patients: float, min_cell: int) -> str:
    if patients >= min_cell:
        return (
            f"its sums and those of other groups would differ by fewer than {min_cell} patients, which would reveal "
            "them"
        )
    return f"there are fewer than {min_cell} patients" if patients else "there are no patients"


def _subgroups(tested: Tested, everyone: list[_Cohort], groupings: Mapping[Key, Grouping]) -> list[_Cohort]:
    whos = list(dict.fromkeys(key[:2] for key in groupings))
    rankings, grids = [Key(*who, None).at(np.empty(0)) for who in whos], [everyone[at].grid for at, _ in whos]
    tables = tested.parts(ScoreTables, rankings=rankings, edges=grids)
    counts = (torch.tensor(table[0]) for table in tables)
    return [_Cohort(tested, *each) for each in zip(whos, grids, counts, strict=True)]


def _evaluations(
    tested: Tested, cohorts: Mapping[_Who, _Cohort], finest: Mapping[Key, Grouping], edges: Floats
) -> dict[_Who, Evaluation]:
    study, proportional, exact = tested.study, tested.model.proportional, tested.study.privacy.min_cell == 1
    horizons, of = study.prediction.horizons, {key: cohorts[key[:2]] for key in finest}
    groupings = {key: each.coarser(of[key].group_size, 1) if exact else each for key, each in finest.items()}
    rankings = {key: key.at(grouping.cuts) for key, grouping in groupings.items()}
    axes = [cohort.grid[cohort.kept] for cohort in of.values()]
    by_risk = [key for key in finest if proportional or key.horizon is not None]
    fine = by_risk if exact else []
    weightings = [of[key].weighting for key in fine]
    counted, predictions, outcomes, losses = together(
        lambda: tested.parts(ScoreTables, rankings=[*rankings.values()], edges=axes),
        lambda: tested.parts(PredictionSums, rankings=[rankings[key] for key in by_risk]),
        lambda: tested.parts(
            RankedOutcomes, {"edges": edges}, rankings=[key.at(finest[key].cuts) for key in fine], weightings=weightings
        ),
        lambda: _brier_sums(tested, cohorts, edges),
    )
    tables = {
        key: ScoreTable(
            torch.tensor(counts[..., : of[key].table.shape[1]]), 0 if exact else torch.tensor(groupings[key].spread)
        )
        for key, counts in zip(of, counted, strict=True)
    }
    predicted, ranked = dict(zip(by_risk, predictions, strict=True)), dict(zip(fine, outcomes, strict=True))

    def at_horizon(who: _Who, position: int) -> HorizonSums:
        key, own = (Key(*who, None), position) if proportional else (Key(*who, horizons[position]), 0)
        cohort, thresholds = cohorts[who], len(study.evaluation.thresholds)
        return HorizonSums(
            horizon=horizons[position],
            last=int(np.searchsorted(cohort.kept, cohort.lasts[position])),
            table=tables[key],
            predicted=predicted[key][own],
            losses=cohort.doubts[position] or losses[who][position],
            marks=groupings[key].marks[own * thresholds :][:thresholds].tolist(),
            ranked=Outcomes(*torch.tensor(ranked[key][own])) if exact else None,
        )

    def sums(who: _Who, cohort: _Cohort) -> LandmarkSums:
        limited = [
            len(each.sizes) for key, each in groupings.items() if key[:2] == who and not (exact or each.constant)
        ]
        return LandmarkSums(
            blanks=cohort.blanks,
            elapsed=snap(cohort.grid[cohort.kept] - study.prediction.starts[who[0]]),
            table=tables.get(Key(*who, None)),
            horizons=[at_horizon(who, position) for position in range(len(horizons))],
            group_limit=max(limited, default=None),
        )

    return {who: sums(who, cohort).evaluation() for who, cohort in cohorts.items()}


def _brier_sums(tested: Tested, cohorts: Mapping[_Who, _Cohort], edges: Floats) -> dict[_Who, dict[int, Floats]]:
    """By the position of each horizon that is beyond doubt."""
    wanted = {who: [at for at, doubt in enumerate(cohort.doubts) if not doubt] for who, cohort in cohorts.items()}
    wanted = {who: horizons for who, horizons in wanted.items() if horizons}
    weightings = [cohorts[who].weighting for who in wanted]
    parts = tested.parts(BrierSums, {"edges": edges}, weightings=weightings, horizons=[*wanted.values()])
    return {who: dict(zip(wanted[who], part, strict=True)) for who, part in zip(wanted, parts, strict=True)}
