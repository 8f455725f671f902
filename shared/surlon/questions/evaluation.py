"""Questions about a finished model: how its predictions fall into groups, and what happened to each group.

An answer joins one part for each ranking, flat, so that all landmarks take one round trip.
"""

from abc import abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, model_validator

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.roles import Selection
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study
from surlon.survival.forecast import Forecast
from surlon.survival.grid import snap
from surlon.survival.metrics.brier import brier_losses
from surlon.survival.metrics.groups import MAX_GROUPS, SCORE_LIMIT
from surlon.survival.outcome import Outcome


@dataclass(frozen=True)
class ScoredCohort:
    """The selected patients of one landmark's cohort at one site, with the model's forecast for them."""

    outcome: Outcome
    forecast: Forecast
    reach: float
    """The longest horizon that the model's baseline supports."""

    def survival(self, horizon: float) -> NDArray[np.float64]:
        return self.forecast.survival(np.array([min(horizon, self.reach)]))[:, 0]

    def log_hazard(self, horizon: float) -> NDArray[np.float64]:
        """log(−log S(horizon)), bounded as scores are. For a Cox model it is the score plus a constant."""
        hazard = -np.log(np.maximum(self.survival(horizon), np.finfo(np.float64).tiny))
        return np.log(np.maximum(hazard, np.exp(-SCORE_LIMIT)))


def scored_cohorts(site: Workspace, model: FittedModel, selection: Selection) -> list[ScoredCohort | None]:
    """One for each landmark, or None where the site has nobody. They are kept for the next question."""

    def score(own: FittedModel, start: float, members: NDArray[np.bool_], follow_up: float) -> ScoredCohort | None:
        if not members.any():
            return None
        records = site.records.take(np.flatnonzero(members))
        forecast = own.forecast(records, start, device=site.device)
        return ScoredCohort(records.outcome, forecast, max(float(snap(follow_up - start)), 0.0))

    def score_all() -> list[ScoredCohort | None]:
        landmarks = site.study.prediction.starts, site.cohort(selection).T, model.baseline.follow_up
        own = model.at_sites([site])
        return [score(own, *landmark) for landmark in zip(*landmarks, strict=True)]

    return site.keep("scored cohorts", (model.digest(), selection), score_all)


class Ranking(Bundle):
    """One landmark's patients in groups: by score, or by predicted risk at `horizon`."""

    landmark: NonNegativeInt
    """A position among the study's landmarks."""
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
        marker = cohort.forecast.score if self.horizon is None else cohort.log_hazard(self.horizon)
        # Equal patients at two sites may differ in the last bits, and must stay tied.
        return np.searchsorted(self.cuts, snap(marker))


class _AboutForecasts(Question):
    model: FittedModel
    selection: Selection

    @classmethod
    def quota(cls, study: Study) -> int:
        """Large tables take a trip each, and a study may also test several models that were trained elsewhere."""
        return 128 + 4 * len(study.prediction.landmarks) * (len(study.prediction.horizons) + 1)

    @abstractmethod
    def layout(self, study: Study) -> list[tuple[int, tuple[int, ...]]]:
        """The landmark and the shape of each part of the answer."""

    @abstractmethod
    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]: ...

    def check(self, study: Study) -> None:
        try:
            landmarks = [landmark for landmark, _ in self.layout(study)]
        except IndexError as error:
            raise ValueError("a landmark has no time axis") from error
        if max(landmarks) >= len(study.prediction.landmarks):
            raise ValueError("it names a landmark that the study does not have")

    def shape(self, study: Study) -> tuple[int, ...]:
        return (sum(prod(shape) for _, shape in self.layout(study)),)

    def compute(self, site: Workspace) -> NDArray[Any]:
        cohorts = scored_cohorts(site, self.model, self.selection)
        answer = np.zeros(self.shape(site.study))
        views = self.split(answer, site.study)
        for index, (landmark, shape) in enumerate(self.layout(site.study)):
            if (cohort := cohorts[landmark]) is not None:
                views[index][...] = self.part(index, cohort, site.study).reshape(shape)
        return answer

    def split(self, answer: NDArray[np.float64], study: Study) -> list[NDArray[np.float64]]:
        """Views of the parts of an answer."""
        shapes = [shape for _, shape in self.layout(study)]
        parts = np.split(answer, np.cumsum([prod(shape) for shape in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


class ScoreCounts(_AboutForecasts):
    reveals: ClassVar[str] = (
        "How many evaluated patients have a risk score in each of a set of ranges. No outcome is included."
    )

    rankings: tuple[Ranking, ...] = Field(min_length=1)

    def layout(self, study: Study) -> list[tuple[int, tuple[int, ...]]]:
        return [(ranking.landmark, (ranking.groups,)) for ranking in self.rankings]

    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]:
        return np.bincount(self.rankings[index].group(cohort), minlength=self.rankings[index].groups)


class _AboutGroups(_AboutForecasts):
    rankings: tuple[Ranking, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _few_groups(self) -> Self:
        if any(ranking.groups > MAX_GROUPS for ranking in self.rankings):
            raise ValueError(f"more than {MAX_GROUPS} score groups")
        return self


class ScoreTables(_AboutGroups):
    reveals: ClassVar[str] = (
        "For each risk group, how many evaluated patients had the event or left follow-up in each time interval: "
        "what a Kaplan-Meier plot by risk group shows."
    )

    edges: tuple[Array, ...]
    """The time axis of each of the study's landmarks."""

    def layout(self, study: Study) -> list[tuple[int, tuple[int, ...]]]:
        return [(each.landmark, (each.groups, len(self.edges[each.landmark]), 2)) for each in self.rankings]

    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]:
        ranking = self.rankings[index]
        return cohort.outcome.life_table(self.edges[ranking.landmark], ranking.group(cohort), ranking.groups)


class PredictionSums(_AboutGroups):
    reveals: ClassVar[str] = (
        "For each risk group and horizon, the sum of the evaluated patients' predicted risks, on two scales."
    )

    def horizons(self, ranking: Ranking, study: Study) -> tuple[float, ...]:
        return study.prediction.horizons if ranking.horizon is None else (ranking.horizon,)

    def layout(self, study: Study) -> list[tuple[int, tuple[int, ...]]]:
        return [(each.landmark, (len(self.horizons(each, study)), 2, each.groups)) for each in self.rankings]

    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]:
        ranking = self.rankings[index]
        group = ranking.group(cohort)
        scales = [(1 - cohort.survival(at), cohort.log_hazard(at)) for at in self.horizons(ranking, study)]
        return np.array([[np.bincount(group, values, ranking.groups) for values in both] for both in scales])


class Weighting(Bundle):
    """The pooled censoring curve of one landmark's cohort, and the horizons that it supports."""

    landmark: NonNegativeInt
    followed: Array
    """(intervals,) G at each edge."""
    lasts: Array
    """(horizons,) the interval that ends at each horizon."""


class BrierSums(_AboutForecasts):
    reveals: ClassVar[str] = (
        "For each landmark and horizon, the sum of the evaluated patients' prediction errors, and of the squares."
    )

    edges: Array
    weightings: tuple[Weighting, ...] = Field(min_length=1)

    def layout(self, study: Study) -> list[tuple[int, tuple[int, ...]]]:
        return [(each.landmark, (len(each.lasts), 2, 2)) for each in self.weightings]

    def part(self, index: int, cohort: ScoredCohort, study: Study) -> NDArray[Any]:
        each = self.weightings[index]
        start = snap(study.prediction.starts[each.landmark])
        later = self.edges > start
        losses = brier_losses(
            cohort.forecast.survival,
            *cohort.outcome.on_grid(self.edges[later]),
            snap(self.edges[later] - start),
            each.followed[later],
            each.lasts - np.count_nonzero(~later),
        )
        return np.stack([losses.sum(0), (losses**2).sum(0)], -1)
