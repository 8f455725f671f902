"""The counts that say on which patients and columns hazard ratios may be computed."""

from abc import abstractmethod
from math import prod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.bundle import Array
from surlon.data.cohort.roles import EVERYONE, trainings
from surlon.features.covariates import AnalysisRows, AnalysisSet, Floats, causes_of
from surlon.features.question import Question, split_answer
from surlon.features.table import column_names
from surlon.features.workspace import Workspace
from surlon.questions.differences import MOST_COLUMNS_COMPARED, differing_patients
from surlon.study.schema import Study

RUNS = 2
"""The quotas leave room for so many."""
FAR = np.array([6, 12, 24, 48])
"""In standard deviations from the mean."""
_ROWS_IN_A_BLOCK = 4096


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
            events = [rows.outcome.of(cause).on_grid(self.edges)[1] for cause in causes_of(site.study)]
            return np.stack([rows.marks(site, each) for each in (~np.any(events, axis=0), True, *events)])

        trained = AnalysisRows.at_landmarks(site, self.analysis.landmarks_used)
        before = marks(trained.take(self.analysis.selection.mask(site.records, site.study)[trained.patient]))
        after = [marks(candidate.rows(site)[0]) for candidate in self.candidates()]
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
        study, (rows, table), min_cell = site.study, self.analysis.rows(site), site.study.privacy.min_cell
        values, grid = self.analysis.covariates.values(study, table), self.shapes(study)["at risk"]
        first, stop = (rows.landmark * len(self.edges) + each for each in rows.on_grid(self.edges))
        centres = self.analysis.covariates.centres(study)
        differs = np.stack([np.abs(values - usual) > 1e-9 for usual in self.analysis.covariates.usual(study)])
        unusual = differs & ((values != centres) | (centres % 1 == 0))  # A filled gap is no value of its own.

        def patients(where: NDArray[np.bool_], among: Any = slice(None)) -> Floats:
            firsts = np.flatnonzero(np.diff(rows.patient[among], prepend=-1))
            return np.minimum(np.logical_or.reduceat(where[..., among, :], firsts, axis=-2).sum(-2), min_cell)

        def by_slot(slots: NDArray[np.int64]) -> NDArray[np.int64]:
            return np.bincount(slots, minlength=prod(grid) + 1)[:-1]

        farthest = np.abs(values - centres).max(axis=0, initial=0) * self.analysis.covariates.gains(study)
        pairs = np.triu_indices(values.shape[1] * (min_cell > 1), 1)
        parts: dict[Any, Any] = {
            "at risk": (by_slot(first) - by_slot(stop)).cumsum(),
            "rows": len(values),
            "patients": min(len(np.unique(rows.patient)), min_cell),
            "unusual": patients(unusual),
            "far": farthest > FAR[:, None],
            "third value": patients(differs[0] & differs[1]),
            "cells": _cross_cells(unusual, rows.patient) if min_cell > 1 else (),
            "lookalikes": differing_patients(
                values, np.flatnonzero(np.diff(rows.patient, prepend=-1)), pairs, min_cell
            ),
        }
        for cause in causes_of(study):
            event = rows.outcome.of(cause).on_grid(self.edges)[1]
            times = np.sort(stop[event] - 1)
            compared = np.searchsorted(times, first) < np.searchsorted(times, stop)
            typical = np.median(values[compared], axis=0) if compared.any() else 0
            parts |= {
                (cause, "events"): by_slot(times),
                (cause, "patients"): len(np.unique(rows.patient[event])),
                (cause, "idle sites"): not event.any(),
                (cause, "unusual"): patients(unusual, event),
                (cause, "unlike site"): patients(np.abs(values - typical) > 1e-9, compared),
            }
        return parts


def _cross_cells(unusual: NDArray[np.bool_], patient: NDArray[np.int64]) -> Floats:
    """A patient counts by the share of their rows that are in a cell. Rounding up hides that share."""
    share, cells = 1 / np.bincount(patient)[patient], np.zeros((3 * unusual.shape[2],) * 2)
    for start in range(0, len(patient), _ROWS_IN_A_BLOCK):
        rows = slice(start, start + _ROWS_IN_A_BLOCK)
        block = np.hstack(list(unusual[:, rows])) * np.sqrt(share[rows, None])
        cells += block.T @ block
    return np.ceil(cells.round(5))
