"""The counts and sums behind the summaries of the table's inputs."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.blocks import column_major, count_patients, row_blocks
from surlon.core.bundle import Array
from surlon.data.cohort.roles import Selection
from surlon.features.moments import moments
from surlon.features.question import Question, split_answer
from surlon.features.scaling import Scaling
from surlon.features.summaries import raw_summaries, summaries_of, summary_values, summary_width
from surlon.features.table import column_names, table_levels
from surlon.features.workspace import Workspace
from surlon.questions.differences import MOST_COLUMNS_COMPARED, differing_patients
from surlon.study.schema import Study

RANK_ROUNDS, MOST_CUTS = 3, 40
COUNT_CUTS = 2.0 ** np.arange(8)
_SAME = 1e-9


class _AboutSummaries(Question):
    selection: Selection

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.summarises

    @classmethod
    def quota(cls, study: Study) -> int:
        return 2


class RankCounts(_AboutSummaries):
    """(2, numeric columns, cuts) patients whose latest value is below each cut; then those at or below it."""

    reveals: ClassVar[str] = "how many patients lie below some round values of each input, for its ranks or its spline"

    cuts: Array
    """(numeric columns, cuts)"""
    wanted: Array
    """The same shape: which cuts to count at."""

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return bool(cls.columns(study).any())

    @staticmethod
    def columns(study: Study) -> NDArray[np.bool_]:
        """(numeric columns,) those that may be counted."""
        splines = () if study.is_private else study.model.splines
        return np.array([study.summarises or name in splines for name in study.data.numeric], bool)

    @classmethod
    def quota(cls, study: Study) -> int:
        return 2 * RANK_ROUNDS

    def check(self, study: Study) -> None:
        if not self.cuts.shape == self.wanted.shape == self.shape(study)[1:]:
            raise ValueError(f"it needs {MOST_CUTS} cuts for each numeric input")
        if self.wanted[~self.columns(study)].any():
            raise ValueError("it counts an input that has neither ranks nor a spline")

    def shape(self, study: Study) -> tuple[int, ...]:
        return 2, len(study.data.numeric), MOST_CUTS

    def compute(self, site: Workspace) -> Floats:
        visits, firsts = site.landmark_visits(self.selection)
        latest = np.maximum.reduceat(visits, firsts)
        values = column_major(table_levels(site.study, site.records, latest)[:, : len(self.cuts)]).T
        values.sort()
        counts = [
            [np.searchsorted(own, cuts, side) for own, cuts in zip(values, self.cuts, strict=True)]
            for side in ("left", "right")
        ]
        return np.where(self.wanted, counts, 0.0)


class SummaryCounts(_AboutSummaries):
    """The patients in whom a summary is not what the others give. `split` names the parts."""

    reveals: ClassVar[str] = (
        "how many patients have each pattern of gaps, extremes and numbers of measurements, so that rare ones are "
        "left out"
    )

    scaling: Scaling

    @staticmethod
    def compares(study: Study) -> bool:
        return max(len(column_names(study)), len(study.data.inputs)) <= MOST_COLUMNS_COMPARED

    @classmethod
    def pairs(cls, study: Study) -> tuple[NDArray[np.intp], ...]:
        """Among the table's columns and then a summary of each input, each summary with all that come before it."""
        columns = len(column_names(study))
        first, second = np.triu_indices((columns + len(study.data.inputs)) * cls.compares(study), 1)
        return first[second >= columns], second[second >= columns]

    @classmethod
    def layout(cls, study: Study) -> dict[str, tuple[int, ...]]:
        numeric, inputs, pairs = len(study.data.numeric), len(study.data.inputs), len(cls.pairs(study)[0])
        return {
            "patients": (len(study.prediction.starts),),
            "missing": (inputs,),
            "unlike gaps": (2, pairs),
            "measurements": (2, len(COUNT_CUTS), inputs),
            "unlike counts": (2, pairs),
            "extremes": (6, numeric),
        }

    @classmethod
    def split(cls, study: Study, answer: Floats) -> dict[str, Floats]:
        """Views of `answer`. `pairs` are counted as in `LookalikeCounts`.

        `patients` is by landmark. `measurements` has those with at most each of `COUNT_CUTS`, and those with more.
        `extremes` has those whose lowest is not their latest; whose highest is not; whose extremes are not their first
        and their latest; whose mean is not halfway between their extremes; whose lowest is not the lowest rank; and
        whose highest is not the highest rank.
        """
        layout = cls.layout(study)
        return dict(zip(layout, split_answer(answer, layout.values()), strict=True))

    def shape(self, study: Study) -> tuple[int, ...]:
        return (int(sum(map(np.prod, self.layout(study).values()))),)

    def compute(self, site: Workspace) -> Floats:
        study, answer = site.study, np.zeros(self.shape(site.study))
        parts, (visits, firsts) = self.split(study, answer), site.landmark_visits(self.selection)
        found = raw_summaries(study, self.scaling, site.records, visits)

        def patients(flags: NDArray[np.bool_]) -> NDArray[np.int64]:
            return count_patients(flags, firsts)

        def unlike(summary: Floats) -> Floats:
            values = np.hstack([table_levels(study, site.records, visits), summary])
            return differing_patients([(values, firsts)], self.pairs(study), study.privacy.min_cell)

        parts["patients"][:], parts["missing"][:] = site.cohort(self.selection).sum(0), patients(found["missing"] > 0)
        parts["unlike gaps"][:] = unlike(found["missing"])
        if "count" in found:
            counts = np.rint(np.exp(found["count"]))[:, None]
            parts["measurements"][:] = patients(counts <= COUNT_CUTS[:, None]), patients(counts > COUNT_CUTS[:, None])
            parts["unlike counts"][:] = unlike(counts[:, 0])
            lowest, highest, latest = found["lowest"], found["highest"], found["rank"]
            ends, middle = found["first"] + latest, 2 * found["mean"]
            gaps = latest - lowest, highest - latest, lowest + highest - ends, lowest + highest - middle
            scores = summaries_of(study, self.scaling).scores
            inside = lowest - scores[:, 0], highest - scores[:, -1]
            parts["extremes"][:] = [patients(np.abs(gap) > _SAME) for gap in (*gaps, *inside)]
        return answer


class SummarySums(_AboutSummaries):
    """(3, summaries) the count, the sum and the sum of squares, over the rows that have each, as in `FeatureSums`."""

    reveals: ClassVar[str] = "the total and the spread of each input's rank, gaps, extremes and number of measurements"

    scaling: Scaling

    def shape(self, study: Study) -> tuple[int, ...]:
        return 3, summary_width(study)

    def compute(self, site: Workspace) -> Floats:
        study, (visits, _), sums = site.study, site.landmark_visits(self.selection), np.zeros(self.shape(site.study))
        for rows in row_blocks(len(visits), len(study.data.inputs)):
            sums += moments(summary_values(study, self.scaling, site.records, visits[rows]))
        return sums
