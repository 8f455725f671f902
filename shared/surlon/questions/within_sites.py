"""How a risk score goes with the outcome among the patients of one site, beside how it does among all."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import EVERYONE, Selection, tests
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.questions.scorers import StoredScorer
from surlon.study.schema import Study


class WithinSiteSums(Question):
    """(7,) Σ observed·rᵏ for k = 0, 1; Σ expected·rᵏ for k = 0, 1, 2; and at the site's own level of risk, two more.

    Those are Σ (observed − expected)·r and its variance. Events are expected as the model predicts them.
    """

    reveals: ClassVar[str] = "how well the risk score tells patients apart within sites, and overall"
    wide: ClassVar[bool] = True

    model: FittedModel
    selection: Selection
    landmark: int

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.model.baseline == "pooled"

    @classmethod
    def quota(cls, study: Study) -> int:
        return 2

    def check(self, study: Study) -> None:
        if self.selection not in (EVERYONE, *tests(study)) or self.landmark not in range(len(study.prediction.starts)):
            raise ValueError("it is for a test set or everyone, at one of the study's landmarks")

    def shape(self, study: Study) -> tuple[int, ...]:
        return (7,)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        score, chosen = np.zeros(len(site.rows.patient)), site.is_selected(self.selection)
        for rows, scores in StoredScorer(model=self.model).score(site, 0, self.selection, []):
            score[rows.cpu().numpy()] = scores[:, 0].detach().cpu().numpy()
        chosen = chosen & (site.rows.landmark == self.landmark)
        expected, observed = (each[chosen] for each in site.rows.events(self.model.baseline, "event"))
        powers = score[chosen] ** np.arange(3)[:, None]
        of_events, of_everyone = powers[:2] @ observed, powers @ (expected * np.exp(score[chosen]))
        return np.concatenate([of_events, of_everyone, score_test(of_events, of_everyone)])


def score_test(of_events: NDArray[np.float64], of_everyone: NDArray[np.float64]) -> tuple[float, float]:
    """The score statistic for a further slope on r, and its variance, with as many events expected as observed."""
    if of_everyone[0] <= 0:
        return 0, 0
    mean, square = of_everyone[1:] / of_everyone[0]
    return of_events[1] - of_events[0] * mean, of_events[0] * (square - mean**2)
