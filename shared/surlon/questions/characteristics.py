"""The counts and sums behind Table 1: the cohort at the first landmark."""

from abc import abstractmethod
from math import prod
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.blocks import row_blocks
from surlon.core.bundle import Array
from surlon.data.cohort.fingerprint import PARTS
from surlon.data.cohort.leakage import inputs_at
from surlon.data.cohort.roles import EVERYONE, Selection, tests, trainings
from surlon.features.history import latest_values
from surlon.features.question import Question, split_answer
from surlon.features.workspace import Workspace
from surlon.questions.differences import SLOTS, earlier_runs, fingerprint_of
from surlon.study.schema import Study
from surlon.survival.grid import snap

MOST_INPUTS, MOST_CUTS = 200, 160


def described_sets(study: Study) -> tuple[Selection, ...]:
    """The training and the test set if the study has one of each, and otherwise everyone."""
    return (*trainings(study), *tests(study)) if trainings(study)[-1] != EVERYONE else (EVERYONE,)


def described_inputs(study: Study) -> int:
    """How many of the study's inputs, from the first."""
    return min(len(study.data.inputs), MOST_INPUTS)


def _latest_values(site: Workspace, rows: NDArray[np.int64]) -> Floats:
    """(len(rows), described inputs) each number or level's position, as known at the row's landmark, or NaN."""
    records, visits, inputs = site.records, site.rows.latest_visit[rows], slice(described_inputs(site.study))
    if not records.has_repeat_visits:
        return inputs_at(records, visits)[:, inputs]
    records, visits = records.around(visits)
    return latest_values(records, inputs_at(records, np.arange(len(records.owner)))[:, inputs], visits)


class _AboutTheCohort(Question):
    selections: tuple[Selection, ...]

    def check(self, study: Study) -> None:
        if self.selections not in (described_sets(study), (EVERYONE,)):
            raise ValueError("Table 1 has no such sets of patients")

    @abstractmethod
    def layout(self, study: Study) -> dict[str, tuple[int, ...]]:
        """The parts of each selection's answer."""

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(self.selections), sum(map(prod, self.layout(study).values()))

    def split(self, study: Study, answer: Floats) -> list[dict[str, Floats]]:
        """For each selection, views of its parts."""
        layout = self.layout(study)
        return [dict(zip(layout, split_answer(own, layout.values()), strict=True)) for own in answer]


class CharacteristicOverlaps(_AboutTheCohort):
    """The patients who would tell Table 1's sums from others.

    `patients` are in the first landmark's cohort. `inputs` has, for each, those with a value there; those whose value
    is not the same at every landmark, for which `InputSums` has a term each; and those whose value at their last
    landmark, which `RankCounts` takes, is another. `runs` is as in `ChangedPatients`. In those two, a site stops
    counting at `min_cell`.
    """

    reveals: ClassVar[str] = (
        "whether only a few patients have an input, or differ between the first landmark and the others, or between "
        "this run and an earlier one, so that the table of patient characteristics (Table 1) withholds such figures"
    )

    def layout(self, study: Study) -> dict[str, tuple[int, ...]]:
        return {"patients": (1,), "inputs": (described_inputs(study), 3), "runs": (SLOTS, 1 + len(PARTS))}

    def compute(self, site: Workspace) -> Floats:
        answer, number = np.zeros(self.shape(site.study)), site.rows.number
        parts, cohorts = self.split(site.study, answer), [site.cohort(each) for each in self.selections]
        for own, selection, cohort in zip(parts, self.selections, cohorts, strict=True):
            own["patients"][0] = cohort[:, 0].sum()
            for earlier, slots in earlier_runs(site):
                rival = selection if selection.role == "test" else earlier.final
                np.add.at(own["runs"], slots, np.array([fingerprint_of(site).differences(earlier, selection, rival)]))
        members = np.array([cohort.any(axis=1) for cohort in cohorts], np.float32)
        last, inputs = site.at_risk.shape[1] - 1 - site.at_risk[:, ::-1].argmax(axis=1), described_inputs(site.study)
        for patients in row_blocks(len(last), site.at_risk.shape[1] * inputs):
            at_risk = site.at_risk[patients]
            values = np.full((*at_risk.shape, inputs), np.inf)
            values[at_risk] = np.fmin(_latest_values(site, number[patients][at_risk]), np.inf)
            unlike = values != values[:, :1]
            flags = values[:, 0] < np.inf, unlike.any(axis=1), unlike[np.arange(len(values)), last[patients]]
            counts = np.stack([members[:, patients] @ flag.astype(np.float32) for flag in flags], axis=2)
            for own, count in zip(parts, counts, strict=True):
                own["inputs"] += count
        answer[:, 1:] = np.minimum(answer[:, 1:], site.study.privacy.min_cell)
        return answer


class CharacteristicSums(_AboutTheCohort):
    """Over the first landmark's cohort.

    `follow-up` has those who leave in each interval of time under observation: by the event, by a competing event, and
    censored. `moments` has each numeric input's count, sum and sum of squares, about its `centre` and in units of
    its `spread`. `ranks` has those below each cut, and those at or below it. `levels` has those at each level.
    """

    reveals: ClassVar[str] = (
        "for Table 1: the mean, the spread and a histogram of each input at the first landmark, and how long patients "
        "were followed"
    )
    wide: ClassVar[bool] = True

    wanted: Array
    """(selections, 1 + inputs) whether to describe the set at all, and then each input."""
    edges: Array
    """Counted from the landmark."""
    centre: Array
    spread: Array
    cuts: Array
    """(numeric inputs, cuts) ascending, and the last repeated to fill the row."""

    def check(self, study: Study) -> None:
        super().check(study)
        numeric = min(len(study.data.numeric), MOST_INPUTS)
        shapes = self.wanted.shape, self.centre.shape, self.spread.shape, self.cuts.shape[:1]
        if shapes != ((len(self.selections), 1 + described_inputs(study)), *[(numeric,)] * 3) or self.edges.ndim != 1:
            raise ValueError("it does not have the study's inputs")
        if self.cuts.ndim != 2 or self.cuts.shape[1] > MOST_CUTS:
            raise ValueError(f"it may have at most {MOST_CUTS} cuts for each numeric input")

    def layout(self, study: Study) -> dict[str, tuple[int, ...]]:
        numeric, cuts = self.cuts.shape
        categories = list(study.data.categorical.values())[: described_inputs(study) - numeric]
        levels = {f"levels {numeric + at}": (len(own),) for at, own in enumerate(categories)}
        return {"follow-up": (len(self.edges), 3), "moments": (numeric, 3), "ranks": (numeric, 2, cuts)} | levels

    def compute(self, site: Workspace) -> Floats:
        answer = np.zeros(self.shape(site.study))
        parts = self.split(site.study, answer)
        rows = [site.rows.number[site.cohort(each)[:, 0], 0] for each in self.selections]
        for own, chosen, wanted in zip(parts, rows, self.wanted[:, 0], strict=True):
            own["follow-up"][:] = self._follow_up(site, chosen) * bool(wanted)
        for own, chosen, wanted in zip(parts, rows, self.wanted[:, 1:], strict=True):
            columns = np.empty((len(wanted), len(chosen)))
            for block in row_blocks(len(chosen), len(wanted)):
                columns[:, block] = _latest_values(site, chosen[block]).T
            columns.sort()
            for at in np.flatnonzero(wanted).tolist():
                values = columns[at, : np.searchsorted(columns[at], np.nan)]
                if at >= len(self.cuts):
                    own[f"levels {at}"][:] = np.bincount(values.astype(np.int64), minlength=len(own[f"levels {at}"]))
                    continue
                scaled = (values - self.centre[at]) / self.spread[at] if self.spread[at] else values[:0]
                own["moments"][at] = len(values), scaled.sum(), scaled @ scaled
                if self.spread[at]:
                    own["ranks"][at] = [np.searchsorted(values, self.cuts[at], side) for side in ("left", "right")]
        return answer

    def _follow_up(self, site: Workspace, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        outcome, start = site.rows.outcome.take(rows), site.study.prediction.starts[0]
        observed = snap(outcome.time - (start if outcome.entry is None else np.maximum(outcome.entry, start)))
        interval = np.minimum(np.searchsorted(self.edges, observed), len(self.edges) - 1)
        end = np.select([outcome.event, outcome.of("competing").event], [0, 1], 2)
        return np.bincount(3 * interval + end, minlength=3 * len(self.edges)).reshape(-1, 3)
