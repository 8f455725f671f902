"""Questions in which one patient's part is bounded. They are the only ones that a private study may ask."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from pydantic import NonNegativeInt

from surlon.core.arrays import Floats
from surlon.core.bundle import form
from surlon.data.cohort.roles import EVERYONE, Selection
from surlon.features.design import Design
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.models.predictor import Predictor
from surlon.privacy.release import Release
from surlon.questions.allocation import Stage
from surlon.questions.plan import plan_of
from surlon.study.schema import Study


class BoundedQuestion(Question):
    """One step of one stage of the plan. Any clipping, sampling and noise are the plan's, never the asker's.

    `check` refuses whatever could fail, before any patient is looked at: a later error would depend on the data.
    """

    stage: ClassVar[Stage]

    selection: Selection = EVERYONE
    step: NonNegativeInt = 0

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return plan_of(study).has(cls.stage)

    @abstractmethod
    def total(self, site: Workspace, release: Release) -> Floats:
        """Before noise. Under a private plan, one patient added or removed moves it by at most the sensitivity."""

    def identity(self) -> str:
        """A hash of what is asked. A model's study is known by its own hash, and its text varies with the roster."""
        return self.digest(exclude={"model": {"study"}})

    def planned_stage(self) -> Stage:
        """The stage that pays for it."""
        return self.stage

    def release(self, study: Study) -> Release:
        return plan_of(study).release(self.planned_stage(), self.selection, self.step)

    def restored(self, stored: Floats, study: Study) -> Floats:
        """The answer, from the flat array that a site's ledger holds."""
        return stored.reshape(self.shape(study))

    def check(self, study: Study) -> None:
        self.release(study)

    def compute(self, site: Workspace) -> Floats:
        release = self.release(site.study).share(site.honest_sites)
        with np.errstate(all="ignore"):
            return release.noised(self.total(site, release))


def require_form(name: str, given: object, expected: object) -> None:
    if form(given) != form(expected):
        raise ValueError(f"its {name} does not have the study's shape")


def blank_predictor(study: Study) -> Predictor:
    """The form that a model must have."""
    return Predictor.untrained(study, Design.blank(study).scaling)
