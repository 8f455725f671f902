"""With start and stop rows, hazard ratios use every row, so their columns are scaled and checked over every row too."""

from types import SimpleNamespace
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array
from surlon.data.cohort.roles import trainings
from surlon.features.covariates import AnalysisRows
from surlon.features.moments import DepartureCounts, InputCounts, InputSquares, InputSums
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.questions.analysis_counts import RUNS, has_hazard_ratios
from surlon.questions.summaries import RANK_ROUNDS, RankCounts
from surlon.study.schema import Study


class OverAllRows(Question):
    """The answer to `question` over everyone's rows, in place of the selected patients' rows at the landmarks.

    Without one, (2,) the training patients whose rows are not those at the first landmark, and those at all of them.
    """

    reveals: ClassVar[str] = (
        "for hazard ratios: the total and the spread of each input over all start and stop rows, and how many patients "
        "have it, differ from its likely values or lie below some round ones"
    )
    wide: ClassVar[bool] = True

    landmarks_used: Array
    question: InputCounts | InputSums | DepartureCounts | InputSquares | RankCounts | None = None

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return has_hazard_ratios(study) and bool(study.data.stop)

    @classmethod
    def quota(cls, study: Study) -> int:
        return RUNS * (5 + RANK_ROUNDS)

    def check(self, study: Study) -> None:
        if self.question is not None:
            self.question.check(study)

    def shape(self, study: Study) -> tuple[int, ...]:
        return (2,) if self.question is None else self.question.shape(study)

    def compute(self, site: Workspace) -> NDArray[Any]:
        rows, records = AnalysisRows.of(site, self.landmarks_used), site.records
        if self.question is None:
            trained = trainings(site.study)[-1].mask(records, site.study)
            before = AnalysisRows.at_landmarks(site, self.landmarks_used)
            others = before.take(before.landmark == 0), before
            return np.array([(rows.marks(site) != own.marks(site))[trained].sum() for own in others])
        patients, firsts = np.unique(rows.patient, return_index=True)
        view = SimpleNamespace(
            study=site.study,
            records=records,
            landmark_visits=lambda _: (rows.visit, firsts),
            selected_visits=lambda _: np.flatnonzero(np.isin(records.owner, patients)),
        )
        return self.question.compute(cast(Workspace, view))
