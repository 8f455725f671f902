"""Questions about a finished model: how its predictions fall into groups, and what happened to each group.

An answer joins one part for each ranking, flat, so that all landmarks and subgroups take one round trip.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, model_validator

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle, parts_of
from surlon.data.cohort.roles import Selection
from surlon.features.question import Question, split_answer
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.questions.scored_cohorts import ScoredCohort, scored_cohorts, subgroup_names
from surlon.study.schema import Study
from surlon.survival.grid import snap
from surlon.survival.metrics.brier import WeightedPatients, brier_losses
from surlon.survival.metrics.groups import MAX_GROUPS, MAX_RANKS
from surlon.survival.metrics.life_table import exit_cells, table_columns, tabulate

Layout = list[tuple[int, tuple[int, ...]]]
"""The landmark and the shape of each part of an answer."""


class _OfCohort(Bundle):
    landmark: NonNegativeInt
    """A position among the study's landmarks."""
    level: NonNegativeInt | None = None
    """Only this subgroup: a position among the `subgroup_names`."""


class Ranking(_OfCohort):
    """One landmark's patients in groups: by score, or by predicted risk at `horizon`."""

    horizon: float | None = Field(None, gt=0)
    cuts: Array

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if self.cuts.ndim != 1 or (np.diff(self.cuts) <= 0).any():
            raise ValueError("cuts must ascend")
        return self

    @property
    def groups(self) -> int:
        return len(self.cuts) + 1

    def group(self, cohort: ScoredCohort) -> NDArray[np.int64]:
        """That of each of the cohort's `members`."""
        marker = cohort.forecast.score if self.horizon is None else cohort.log_hazard(self.horizon)
        # Equal patients at two sites may differ in the last bits, and must stay tied.
        return np.searchsorted(self.cuts, snap(marker[cohort.members(self.level)]))

    def horizons(self, study: Study) -> tuple[float, ...]:
        """Those whose risks it puts in order."""
        return study.prediction.horizons if self.horizon is None else (self.horizon,)


class Weighting(_OfCohort):
    """The `inverse_weights` of a cohort's pooled life table, on the grid's edges after the landmark."""

    at_exit: Array
    followed: Array

    def edges(self, grid: Floats, study: Study) -> Floats:
        return grid[grid > snap(study.prediction.starts[self.landmark])]

    def lasts(self, grid: Floats, study: Study, horizons: Sequence[float]) -> NDArray[np.int64]:
        """The interval that ends at each horizon."""
        return np.searchsorted(
            self.edges(grid, study), snap(study.prediction.starts[self.landmark] + np.array(horizons))
        )

    def patients(self, cohort: ScoredCohort, grid: Floats, study: Study) -> WeightedPatients:
        members, edges = cohort.members(self.level), self.edges(grid, study)
        outcome = cohort.outcome.take(np.arange(len(cohort.levels))[members])
        cells = exit_cells(outcome, edges)
        return WeightedPatients(members, outcome.first_interval(edges), *cells, self.at_exit, self.followed)


class AboutForecasts(Question):
    model: FittedModel
    selection: Selection

    @classmethod
    def quota(cls, study: Study) -> int:
        """Large tables take a trip each, and a study may also test several models that were trained elsewhere."""
        rankings = len(study.prediction.landmarks) * (len(study.prediction.horizons) + 1)
        return 128 + 4 * rankings * (1 + len(subgroup_names(study)))

    @abstractmethod
    def layout(self, study: Study) -> Layout: ...

    @abstractmethod
    def parts(self, indices: Sequence[int], cohort: ScoredCohort, study: Study) -> Iterable[NDArray[Any]]:
        """Those at these positions of the layout, which are all of one landmark."""

    def check(self, study: Study) -> None:
        subgroups = len(subgroup_names(study)) if self.selection.inner is None else 0
        for each in parts_of(self, _OfCohort):
            if each.landmark >= len(study.prediction.landmarks):
                raise ValueError("it names a landmark that the study does not have")
            if each.level is not None and each.level >= subgroups:
                raise ValueError("it names a subgroup that the study does not have")

    def shape(self, study: Study) -> tuple[int, ...]:
        return (sum(prod(shape) for _, shape in self.layout(study)),)

    def compute(self, site: Workspace) -> NDArray[Any]:
        answer, landmarks = np.zeros(self.shape(site.study)), [landmark for landmark, _ in self.layout(site.study)]
        views = self.split(answer, site.study)
        for landmark, cohort in enumerate(scored_cohorts(site, self.model, self.selection)):
            if cohort is not None and (indices := [at for at, own in enumerate(landmarks) if own == landmark]):
                for index, part in zip(indices, self.parts(indices, cohort, site.study), strict=True):
                    views[index][...] = part
        return answer

    def split(self, answer: Floats, study: Study) -> list[Floats]:
        """Views of the parts of an answer."""
        return split_answer(answer, [shape for _, shape in self.layout(study)])


class _AboutRankings(AboutForecasts):
    rankings: tuple[Ranking, ...] = Field(min_length=1)

    @abstractmethod
    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]: ...

    def parts(self, indices: Sequence[int], cohort: ScoredCohort, study: Study) -> Iterable[NDArray[Any]]:
        return (self.part(index, cohort, study) for index in indices)


class ScoreCounts(_AboutRankings):
    reveals: ClassVar[str] = (
        "How many evaluated patients have a risk score in each of a set of ranges. No outcome is included."
    )

    def layout(self, study: Study) -> Layout:
        return [(ranking.landmark, (ranking.groups,)) for ranking in self.rankings]

    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]:
        return np.bincount(self.rankings[index].group(cohort), minlength=self.rankings[index].groups)


class _AboutGroups(_AboutRankings):
    finest: ClassVar[bool] = False
    """Whether it may have `MAX_RANKS` groups where `min_cell` is 1."""

    def check(self, study: Study) -> None:
        super().check(study)
        most = MAX_RANKS if self.finest and study.privacy.min_cell == 1 else MAX_GROUPS
        most += len(study.evaluation.thresholds) * len(study.prediction.horizons)
        if any(ranking.groups > most for ranking in self.rankings):
            raise ValueError(f"more than {most} score groups")


class SubgroupCounts(_AboutGroups):
    """Each part is (groups, levels, 1 + levels): the patients at each level, and those of them at each other level.

    The pairs serve only to withhold what a difference would show, so they are left out where none could.
    """

    reveals: ClassVar[str] = (
        "For each risk group, how many evaluated patients are in each subgroup, and in each two. No outcome is "
        "included."
    )
    finest: ClassVar[bool] = True

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return bool(study.evaluation.subgroups)

    def check(self, study: Study) -> None:
        super().check(study)
        if self.selection.inner is not None or any(ranking.level is not None for ranking in self.rankings):
            raise ValueError("subgroups are counted only among all the evaluated patients")

    def layout(self, study: Study) -> Layout:
        levels, pairs = len(subgroup_names(study)), len(study.evaluation.subgroups) > 1 and study.privacy.min_cell > 1
        return [(each.landmark, (each.groups, levels, 1 + levels * pairs)) for each in self.rankings]

    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]:
        counts, group = np.zeros(self.layout(study)[index][1]), self.rankings[index].group(cohort)
        others = [np.zeros_like(group), *(1 + cohort.levels.T if counts.shape[2] > 1 else ())]
        for level in cohort.levels.T:
            for other in others:
                np.add.at(counts, (group, level, other), 1)
        return counts


class ScoreTables(_AboutGroups):
    reveals: ClassVar[str] = (
        "For each risk group, how many evaluated patients entered follow-up, had an event or left it in each time "
        "interval: what a Kaplan-Meier plot by risk group shows."
    )

    edges: tuple[Array, ...]
    """The time axis of each ranking."""

    def check(self, study: Study) -> None:
        super().check(study)
        if len(self.edges) != len(self.rankings):
            raise ValueError("a ranking has no time axis")

    def _columns(self, study: Study) -> int:
        return table_columns(competing=self.selection.has_competing(study), entry=bool(study.data.entry))

    def layout(self, study: Study) -> Layout:
        both = zip(self.rankings, self.edges, strict=False)
        return [(each.landmark, (each.groups, len(edges), self._columns(study))) for each, edges in both]

    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]:
        ranking = self.rankings[index]
        outcome = cohort.outcome.take(np.arange(len(cohort.levels))[cohort.members(ranking.level)])
        return tabulate(outcome, self.edges[index], ranking.group(cohort), ranking.groups, self._columns(study))


class PredictionSums(_AboutGroups):
    """Each part is (horizons, 2, groups): the risk, and its log(−log(1 − risk)) or, if there is one, the competing."""

    reveals: ClassVar[str] = (
        "For each risk group and horizon, the sum of the evaluated patients' predicted risks: on two scales, or for "
        "each of two competing events."
    )

    def layout(self, study: Study) -> Layout:
        return [(each.landmark, (len(each.horizons(study)), 2, each.groups)) for each in self.rankings]

    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]:
        ranking = self.rankings[index]
        group, members = ranking.group(cohort), cohort.members(ranking.level)
        scales = cohort.risk, cohort.competing_risk if self.selection.has_competing(study) else cohort.log_hazard
        sums = [
            [np.bincount(group, of(at)[members], ranking.groups) for of in scales] for at in ranking.horizons(study)
        ]
        return np.array(sums)


def _require_weights_on(grid: Floats, weightings: Sequence[Weighting], study: Study) -> None:
    if any(not each.at_exit.shape == each.followed.shape == each.edges(grid, study).shape for each in weightings):
        raise ValueError("its weights are not on its time axis")


class RankedOutcomes(_AboutGroups):
    """Each part is (horizons, 3, groups), the `Outcomes`. Without a time axis, every patient can have a group."""

    reveals: ClassVar[str] = (
        "In order of risk score, whether each evaluated patient had the event by each horizon, and roughly when, or "
        "was censored before it."
    )
    finest: ClassVar[bool] = True

    edges: Array
    weightings: tuple[Weighting, ...]
    """That of each ranking's cohort."""

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.privacy.min_cell == 1

    def check(self, study: Study) -> None:
        super().check(study)
        if [(each.landmark, each.level) for each in self.weightings] != [(r.landmark, r.level) for r in self.rankings]:
            raise ValueError("its weights are not those of its rankings")
        _require_weights_on(self.edges, self.weightings, study)

    def layout(self, study: Study) -> Layout:
        return [(each.landmark, (len(each.horizons(study)), 3, each.groups)) for each in self.rankings]

    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]:
        ranking, weighting = self.rankings[index], self.weightings[index]
        lasts, group = weighting.lasts(self.edges, study, ranking.horizons(study)), ranking.group(cohort)
        case, weight = weighting.patients(cohort, self.edges, study).at(lasts)
        terms = np.stack([weight * case, weight * ~case, case]).transpose(2, 0, 1)
        return np.array([[np.bincount(group, values, ranking.groups) for values in three] for three in terms])


class BrierSums(AboutForecasts):
    """Each part is (horizons, 2, 2): the loss and its integral, each as a sum and a sum of squares.

    With both delayed entry and competing events there is a third: the weighted predicted risk of a competing event.
    """

    reveals: ClassVar[str] = (
        "For each landmark and horizon, the sum of the evaluated patients' prediction errors, and of the squares."
    )
    wide: ClassVar[bool] = True

    edges: Array
    weightings: tuple[Weighting, ...] = Field(min_length=1)
    horizons: tuple[tuple[NonNegativeInt, ...], ...]
    """For each weighting, the positions among the study's horizons of those to sum."""

    def check(self, study: Study) -> None:
        super().check(study)
        _require_weights_on(self.edges, self.weightings, study)
        known = [own and max(own) < len(study.prediction.horizons) for own in self.horizons]
        if len(known) != len(self.weightings) or not all(known):
            raise ValueError("it names a horizon that the study does not have")

    def _terms(self, study: Study) -> int:
        return 2 + bool(self.selection.has_competing(study) and study.data.entry)

    def layout(self, study: Study) -> Layout:
        both = zip(self.weightings, self.horizons, strict=False)
        return [(each.landmark, (len(horizons), self._terms(study), 2)) for each, horizons in both]

    def parts(self, indices: Sequence[int], cohort: ScoredCohort, study: Study) -> Iterable[NDArray[Any]]:
        first, horizons = self.weightings[indices[0]], study.prediction.horizons
        horizons = horizons[: 1 + max(max(self.horizons[index]) for index in indices)]
        lasts = first.lasts(self.edges, study, horizons)
        elapsed = snap(first.edges(self.edges, study) - study.prediction.starts[first.landmark])
        weighted = [self.weightings[index].patients(cohort, self.edges, study) for index in indices]
        losses = brier_losses(cohort.forecast.risk, weighted, elapsed, lasts)
        for index, patients, terms in zip(indices, weighted, losses, strict=True):
            sums = np.stack([terms.sum(0), (terms**2).sum(0)], -1)
            if self._terms(study) > 2:
                other = np.column_stack([cohort.competing_risk(at)[patients.members] for at in horizons])
                total = (other * patients.at(lasts)[1]).sum(0)
                sums = np.concatenate([sums, np.outer(total, [1, 0])[:, None]], axis=1)
            yield sums[list(self.horizons[index])]
