"""What every stage of one private model needs."""

from dataclasses import dataclass
from math import sqrt

from surlon.core.terminal import Watcher
from surlon.data.cohort.roles import Selection
from surlon.estimation.checkpoint import Checkpoint
from surlon.privacy.accounting import Release
from surlon.privacy.plan import Plan, Stage, plan_of, planned
from surlon.questions.base import Ask
from surlon.study.schema import Study


@dataclass(frozen=True)
class PrivateJob:
    study: Study
    ask: Ask
    sites: int
    checkpoint: Checkpoint
    watch: Watcher
    selection: Selection

    @property
    def plan(self) -> Plan:
        return plan_of(self.study)

    def has(self, stage: Stage) -> bool:
        return planned(self.study, stage, self.selection) is not None

    def release(self, stage: Stage) -> Release:
        release = planned(self.study, stage, self.selection)
        assert release is not None
        return release

    def noise(self, stage: Stage) -> float:
        """The standard deviation of the noise in one step's sum over the sites."""
        return self.release(stage).noise * sqrt(self.sites)

    def begin(self, stage: Stage, step: int = 0) -> str:
        """Show the progress, and give the stage's name."""
        release = self.release(stage)
        self.watch(release.name.capitalize(), step, release.answers)
        return release.name
