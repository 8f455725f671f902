"""A study's plan: how each of its sums is released. It follows from the study alone, so every site makes its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from surlon.core.errors import UserError
from surlon.data.cohort.roles import EVERYONE, Selection, hazards, tests
from surlon.privacy.budget import Budget
from surlon.privacy.release import Exact, Gaussian, Release
from surlon.questions.allocation import TEST_SHARES, Stage, budget_of, hazard_pieces, release_name
from surlon.study.schema import Study
from surlon.survival.baseline import PiecewiseHazard


@dataclass(frozen=True, eq=False)
class Plan(ABC):
    study: Study

    @abstractmethod
    def has(self, stage: Stage) -> bool:
        """Whether the study asks that stage's bounded questions."""

    @abstractmethod
    def release(self, stage: Stage, selection: Selection, step: int = 0) -> Release:
        """Raises `ValueError` if the plan has no such step for exactly these patients."""

    @abstractmethod
    def label(self, what: str, selection: Selection) -> str:
        """Tells one model's steps from those of the study's other folds, in a checkpoint and on the screen."""

    @property
    @abstractmethod
    def pieces(self) -> tuple[float, ...]:
        """The edges of the full likelihood's baseline, counted from each landmark."""

    def blank_hazard(self) -> PiecewiseHazard:
        return PiecewiseHazard(self.pieces, np.zeros((len(self.study.prediction.landmarks), len(self.pieces) - 1)))


class ExactPlan(Plan):
    def has(self, stage: Stage) -> bool:
        return stage == "cohort flow"

    def release(self, stage: Stage, selection: Selection, step: int = 0) -> Release:
        return Exact()

    def label(self, what: str, selection: Selection) -> str:
        what = f"competing event: {what}" if selection.cause else what
        if selection.role == "all":
            return f"Final model: {what}"
        return f"Fold {selection.fold + 1}: {what}" if self.study.folds else f"Model: {what}"

    @property
    def pieces(self) -> tuple[float, ...]:
        return hazard_pieces(self.study, plenty=1)


class PrivatePlan(Plan):
    @cached_property
    def budget(self) -> Budget:
        return budget_of(self.study)

    def has(self, stage: Stage) -> bool:
        return any(release.name.endswith(stage) for release in self.budget.releases)

    def release(self, stage: Stage, selection: Selection, step: int = 0) -> Gaussian:
        study, name = self.study, self.label(stage, selection)
        allowed = [EVERYONE] if stage == "cohort flow" else tests(study) if stage in TEST_SHARES else hazards(study)
        release = next((each for each in self.budget.releases if each.name == name), None)
        if release is None or selection not in allowed:
            raise ValueError(f"the plan has no {stage} for these patients")
        if step >= release.answers:
            raise ValueError(f"the plan has only {release.answers} of them")
        return release

    def label(self, what: str, selection: Selection) -> str:
        return release_name(self.study, what, selection)

    @property
    def pieces(self) -> tuple[float, ...]:
        return self.budget.pieces


def plan_of(study: Study) -> Plan:
    return PrivatePlan(study) if study.is_private else ExactPlan(study)


def private_plan(study: Study) -> PrivatePlan:
    if not study.is_private:
        raise UserError("The study sets no [privacy] epsilon, so it has no privacy plan. Add epsilon.")
    return PrivatePlan(study)
