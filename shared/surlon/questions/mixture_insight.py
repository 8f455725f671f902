"""What PROMISE-AD leans on, summed over the patients of the last landmark."""

from typing import ClassVar, NamedTuple

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.bundle import Array
from surlon.data.cohort.roles import Selection
from surlon.features.history import view_count
from surlon.features.question import Question, split_answer
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.models.insight import Insight, insight
from surlon.study.schema import Study

RECENCY = ("The latest", "One before", "Two before", "Earlier")
CHANGE_CUTS = (0.5, 1.0, 1.5)
VISIT_BINS = len(RECENCY) + len(CHANGE_CUTS) + 1
"""By recency, and then by size of change."""


class InsightSums(NamedTuple):
    attributions: Floats
    """(views, inputs) of their sizes."""
    attention: Floats
    """(VISIT_BINS,) of each patient's mean attention to their visits in the bin, over an even share."""
    weights: Floats
    """(components,)"""
    risks: Floats
    """(components, horizons) weighted."""


class _AboutInsight(Question):
    batched: ClassVar[bool] = True

    model: FittedModel
    selection: Selection

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.kind.insight

    def _insight(self, site: Workspace) -> tuple[Insight, Floats] | None:
        """With each patient's attention (n, VISIT_BINS), NaN where they have no visit. None without patients."""

        def build() -> tuple[Insight, Floats] | None:
            prediction, records = site.study.prediction, site.records
            if not len(patients := np.flatnonzero(site.cohort(self.selection)[:, -1])):
                return None
            history = records.take(patients, records.visits_by(prediction.starts[-1])[patients])
            model = self.model.at_sites([site])
            found = insight(model, history, prediction.starts[-1], np.array(prediction.horizons), site.device)
            owner, visit = history.owner, np.arange(len(history.owner))
            recency = np.minimum(history.offsets[owner + 1] - 1 - visit, len(RECENCY) - 1)
            change = len(RECENCY) + np.searchsorted(CHANGE_CUTS, found.change, side="right")
            relative = found.attention * np.diff(history.offsets)[owner]
            total, visits = np.zeros((2, len(history), VISIT_BINS))
            # A first visit has no change to measure.
            for bins, counted in ((recency, visit >= 0), (change, visit > history.offsets[owner])):
                np.add.at(total, (owner, bins), relative * counted)
                np.add.at(visits, (owner, bins), counted)
            return found, np.divide(total, visits, out=np.full(total.shape, np.nan), where=visits > 0)

        return site.keep("insight", (self.model.digest(), self.selection), build)


class VisitCounts(_AboutInsight):
    """The patients, and then those with a visit in each bin."""

    reveals: ClassVar[str] = "how many patients have a visit of each recency, and of each size of change"

    def shape(self, study: Study) -> tuple[int, ...]:
        return (1 + VISIT_BINS,)

    def compute(self, site: Workspace) -> Floats:
        if (found := self._insight(site)) is None:
            return np.zeros(self.shape(site.study))
        return np.append(len(found[1]), (~np.isnan(found[1])).sum(0))


class MixtureInsight(_AboutInsight):
    reveals: ClassVar[str] = (
        "how much each input moves the risk scores, how much attention each kind of visit gets, and each component's "
        "weight and risks, summed over patients"
    )

    bins: Array
    """(VISIT_BINS,) whether enough patients stand behind a bin to ask for it."""

    def shape(self, study: Study) -> tuple[int, ...]:
        return (sum(int(np.prod(shape)) for shape in _shapes(study)),)

    def compute(self, site: Workspace) -> Floats:
        if (kept := self._insight(site)) is None:
            return np.zeros(self.shape(site.study))
        found, attention = kept
        asked = np.nan_to_num(attention) * self.bins.astype(bool)
        parts = np.abs(found.attributions), asked, found.weights, found.weights[..., None] * found.risks
        return np.concatenate([part.sum(0).ravel() for part in parts])

    @staticmethod
    def split(answer: Floats, study: Study) -> InsightSums:
        return InsightSums(*split_answer(answer, _shapes(study)))


def _shapes(study: Study) -> list[tuple[int, ...]]:
    components, horizons = study.model.promise.components, len(study.prediction.horizons)
    return [(view_count(study), len(study.data.inputs)), (VISIT_BINS,), (components,), (components, horizons)]
