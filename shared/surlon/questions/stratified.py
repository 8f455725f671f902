"""The partial likelihood with a baseline for each site. A site's risk sets hold its own patients, and stay there."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array
from surlon.data.cohort.roles import Selection
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.questions.cox import most_steps
from surlon.questions.follow_up import count
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.scorers import LinearScorer
from surlon.study.schema import Study


def own_likelihood(site: Workspace, edges: NDArray[np.float64], selections: tuple[Selection, ...]) -> PooledLikelihood:
    """The site as a federation of one. Its risk sets stay here, so no cell needs merging."""

    def build() -> PooledLikelihood:
        counts = np.concatenate([count(site.ask, edges, [selection]) for selection in selections])
        return PooledLikelihood.from_counts(site.ask, site.study, edges, selections, counts, min_cell=1)

    return site.keep(("own likelihood", selections), edges.tobytes(), build)


class StratifiedLoss(Question):
    """(1 + features,) the negative log partial likelihood within the site, and its gradient."""

    reveals: ClassVar[str] = "the linear score's loss and gradient when patients are compared only within their site"
    wide: ClassVar[bool] = True

    scorer: LinearScorer
    selection: Selection
    edges: Array

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.model.baseline == "site" and study.training.strategy == "exact" and study.model.linear_path

    @classmethod
    def quota(cls, study: Study) -> int:
        return 2 * most_steps(study)

    def check(self, study: Study) -> None:
        if self.scorer.weights.shape[:2] != (1, 1) or self.selection.inner is not None:
            raise ValueError("it is for one linear score, on all of a model's training patients")

    def shape(self, study: Study) -> tuple[int, ...]:
        return (1 + self.scorer.shape[1],)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        likelihood = own_likelihood(site, self.edges, (self.selection,))
        return likelihood.terms * np.append(*likelihood.loss_and_gradient(self.scorer))
