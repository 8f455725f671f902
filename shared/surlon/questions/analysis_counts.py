"""The counts that say on which patients and columns hazard ratios may be computed."""

from abc import abstractmethod
from math import prod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.blocks import count_patients, first_rows
from surlon.core.bundle import Array
from surlon.data.cohort.roles import EVERYONE, trainings
from surlon.features.covariates import AnalysisRows, AnalysisSet, causes_of
from surlon.features.question import Question, split_answer
from surlon.features.table import column_names
from surlon.features.workspace import Workspace
from surlon.questions.differences import MOST_COLUMNS_COMPARED, differing_patients
from surlon.study.schema import Study
from surlon.survival.outcome import Cause

RUNS = 2
"""The quotas leave room for so many."""
FAR = np.array([6, 12, 24, 48])
"""In standard deviations from the mean."""
_SAME = 1e-9


def has_hazard_ratios(study: Study) -> bool:
    """Whether the study is exact, and its inputs are a table that could be narrow."""
    return not (study.is_private or study.scan_channels) and len(column_names(study)) <= MOST_COLUMNS_COMPARED


class ForHazardRatios(Question):
    """Its answer is several named arrays, end to end."""

    analysis: AnalysisSet
    edges: Array
    """The time grid. Follow-up ends at the last."""

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return has_hazard_ratios(study)

    @classmethod
    def quota(cls, study: Study) -> int:
        return 4 * RUNS

    def check(self, study: Study) -> None:
        if self.analysis.selection not in (EVERYONE, trainings(study)[-1]):
            raise ValueError("hazard ratios are of everyone, or of the final model's training patients")
        covariates, columns = self.analysis.covariates, (len(column_names(study)),)
        if (covariates.mean.shape, covariates.gain.shape) != (columns, columns):
            raise ValueError("its columns are not the study's")
        if not set(covariates.splines) <= set(study.model.splines):
            raise ValueError("its splines are not the study's")

    @abstractmethod
    def shapes(self, study: Study) -> dict[Any, tuple[int, ...]]: ...

    @abstractmethod
    def parts(self, site: Workspace) -> dict[Any, Any]: ...

    def shape(self, study: Study) -> tuple[int, ...]:
        return (sum(map(prod, self.shapes(study).values())),)

    def compute(self, site: Workspace) -> Floats:
        parts = self.parts(site)
        return np.concatenate([np.ravel(parts[name]) for name in self.shapes(site.study)], dtype=np.float64)

    def split(self, study: Study, total: Floats) -> dict[Any, Floats]:
        shapes = self.shapes(study)
        return dict(zip(shapes, split_answer(total, shapes.values()), strict=True))


class AnalysisCounts(ForHazardRatios):
    """For each of `candidates`: its patients, and how many have other rows than in training.

    Those are counted for censored rows, for all rows, and for the rows with each cause's event.
    """

    reveals: ClassVar[str] = "how many patients have no missing value, and how many were not used in training"

    def candidates(self) -> list[AnalysisSet]:
        """Everyone and then the training patients, as complete cases and then with gaps filled."""
        selections = dict.fromkeys([EVERYONE, self.analysis.selection])
        return [self.analysis.replace(selection=own, complete=how) for own in selections for how in (True, False)]

    def shapes(self, study: Study) -> dict[Any, tuple[int, ...]]:
        return dict.fromkeys(range(len(self.candidates())), (3 + len(causes_of(study)),))

    def parts(self, site: Workspace) -> dict[Any, Any]:
        def marks(rows: AnalysisRows) -> Floats:
            """(2 + causes, patients) the same where a patient's rows of that kind are the same."""
            events = [rows.outcome.of(cause).event_by(self.edges[-1]) for cause in causes_of(site.study)]
            return np.stack([rows.marks(site, each) for each in (~np.any(events, axis=0), True, *events)])

        trained = AnalysisRows.at_landmarks(site, self.analysis.landmarks_used)
        before = marks(trained.take(site.chosen(self.analysis.selection)[trained.patient]))
        after = [marks(candidate.rows(site)) for candidate in self.candidates()]
        return {at: [np.count_nonzero(own[1]), *(own != before).sum(1)] for at, own in enumerate(after)}


class RowCounts(ForHazardRatios):
    """The analysis's life table, and how many patients each term sets apart. A site counts those up to `min_cell`.

    `cells` has, without that limit, the patients who differ from a usual value in each of two terms.
    """

    reveals: ClassVar[str] = (
        "how many of the patients behind the hazard ratios were at risk or had an event in each time interval, "
        "how many sites have no event, how many patients have each pair of levels, and which inputs set few patients "
        "or events apart"
    )

    def shapes(self, study: Study) -> dict[Any, tuple[int, ...]]:
        terms, grid = len(self.analysis.covariates.terms(study)), (len(study.prediction.landmarks), len(self.edges))
        of_a_cause = {"events": grid, "patients": (), "idle sites": (), "unusual": (3, terms), "unlike site": (terms,)}
        whole = {"at risk": grid, "rows": (), "patients": (), "unusual": (3, terms), "third value": (terms,)}
        whole["far"] = (len(FAR), terms)
        whole["lookalikes"] = (2, terms * (terms - 1) // 2 * (study.privacy.min_cell > 1))
        whole["cells"] = (3, terms * (study.privacy.min_cell > 1)) * 2
        return whole | {(cause, name): shape for cause in causes_of(study) for name, shape in of_a_cause.items()}

    def parts(self, site: Workspace) -> dict[Any, Any]:
        study, rows, min_cell = site.study, self.analysis.rows(site), site.study.privacy.min_cell
        shapes, causes = self.shapes(study), causes_of(study)
        first, stop = (rows.landmark * len(self.edges) + each for each in rows.on_grid(self.edges))
        events = {cause: rows.outcome.of(cause).event_by(self.edges[-1]) for cause in causes}

        def by_slot(slots: NDArray[np.int64]) -> NDArray[np.int64]:
            return np.bincount(slots, minlength=prod(shapes["at risk"]) + 1)[:-1]

        pairs = np.triu_indices(shapes["far"][1] * (min_cell > 1), 1)
        blocks = ((values, firsts) for _, firsts, values in self.analysis.blocks(site, rows))
        parts = self._unusual(site, rows, events) | {
            "at risk": (by_slot(first) - by_slot(stop)).cumsum(),
            "rows": len(rows.patient),
            "patients": min(len(first_rows(rows.patient)), min_cell),
            "lookalikes": differing_patients(blocks, pairs, min_cell),
        }
        for cause, event in events.items():
            earlier = np.append(0, (counts := by_slot(stop[event] - 1)).cumsum())
            parts |= {
                (cause, "events"): counts,
                (cause, "patients"): len(first_rows(rows.patient[event])),
                (cause, "idle sites"): not event.any(),
                (cause, "unlike site"): self._unlike_the_median(site, rows.take(earlier[first] < earlier[stop])),
            }
        return parts

    def _unusual(self, site: Workspace, rows: AnalysisRows, events: dict[Cause, NDArray[np.bool_]]) -> dict[Any, Any]:
        """The parts that compare each term with its usual values."""
        study, covariates, shapes = site.study, self.analysis.covariates, self.shapes(site.study)
        centres, usual, min_cell = covariates.centres(study), covariates.usual(study), study.privacy.min_cell
        names: list[Any] = ["unusual", "third value", *((cause, "unusual") for cause in events)]
        counts = {name: np.zeros(shapes[name]) for name in names}
        cells, lowest, highest = np.zeros((prod(shapes["cells"][:2]),) * 2), centres, centres
        for block, firsts, values in self.analysis.blocks(site, rows):
            differs = np.stack([(values < each - _SAME) | (values > each + _SAME) for each in usual], axis=1)
            unusual = differs & ((values != centres) | (centres % 1 == 0))[:, None]  # A filled gap is no value.
            counts["unusual"] += count_patients(unusual, firsts)
            counts["third value"] += count_patients(differs[:, 0] & differs[:, 1], firsts)
            for cause, event in events.items():
                among = event[block]
                counts[cause, "unusual"] += count_patients(unusual[among], first_rows(rows.patient[block][among]))
            lowest, highest = np.minimum(lowest, values.min(axis=0)), np.maximum(highest, values.max(axis=0))
            if min_cell > 1:
                cells += _cross_cells(unusual.reshape(len(values), -1), firsts)
        farthest = np.maximum(centres - lowest, highest - centres) * covariates.gains(study)
        capped = {name: np.minimum(count, min_cell) for name, count in counts.items()}
        # Rounding up hides each patient's share.
        return capped | {"far": farthest > FAR[:, None], "cells": np.ceil(cells.round(5))}

    def _unlike_the_median(self, site: Workspace, rows: AnalysisRows) -> Floats:
        """(terms,) the patients, up to `min_cell`. Where that many lie on each side of a value, no median is needed."""
        centres, min_cell = self.analysis.covariates.centres(site.study), site.study.privacy.min_cell
        sides, counts = np.zeros((2, len(centres))), np.full(len(centres), float(min_cell))
        for _, firsts, values in self.analysis.blocks(site, rows):
            sides += [count_patients(each > 2 * _SAME, firsts) for each in (values - centres, centres - values)]
            if sides.min(initial=min_cell) >= min_cell:
                return counts
        if not len(rows.patient):
            return 0 * counts
        doubtful = sides.min(axis=0) < min_cell
        values = np.vstack([values[:, doubtful] for *_, values in self.analysis.blocks(site, rows)])
        unlike = np.abs(values - np.median(values, axis=0)) > _SAME
        counts[doubtful] = count_patients(unlike, first_rows(rows.patient))
        return np.minimum(counts, min_cell)


def _cross_cells(unusual: NDArray[np.bool_], firsts: NDArray[np.int64]) -> NDArray[np.floating]:
    """The patients with each pair of flags. One counts by the share of their rows that have both."""
    if len(firsts) == len(unusual):
        flags: NDArray[np.floating] = unusual.astype(np.float32)  # A block's whole numbers are exact in it.
    else:
        rows = np.diff(firsts, append=len(unusual))
        flags = unusual * np.repeat(rows**-0.5, rows)[:, None]
    return flags.T @ flags
