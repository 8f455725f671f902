"""One site's patients for one study, with what it keeps warm between questions."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from surlon.core.blocks import first_rows
from surlon.core.devices import within_memory
from surlon.data.cohort.fingerprint import Fingerprint
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.outcome import Cause

Kept = TypeVar("Kept")


class Rows:
    """One row for each patient and landmark at which the patient is in the cohort."""

    def __init__(self, study: Study, records: Records, at_risk: NDArray[np.bool_]) -> None:
        self.patient, self.landmark = np.nonzero(at_risk)
        self.outcome = records.outcome.take(self.patient)
        self.number = np.cumsum(at_risk).reshape(at_risk.shape) - 1
        """(patients, landmarks) the row, where there is one."""
        visits = np.stack([records.visits_by(start) for start in study.prediction.starts], axis=1)
        self.visible = visits * at_risk
        """(patients, landmarks) how many visits the row sees."""
        self.latest_visit = records.offsets[self.patient] + visits[at_risk] - 1

    def events(self, baseline: Baseline, cause: Cause | None) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """(rows,) expected at a score of 0, and observed. One after the baseline's end is censored."""
        outcome = self.outcome.of(cause)
        entered, left = outcome.hazard_bounds(baseline.edges, baseline.cumulative_hazard, self.landmark)
        return left - entered, outcome.on_grid(baseline.edges)[1]


class _Answerable(Protocol):
    def compute(self, site: "Workspace") -> NDArray[Any]: ...


class Workspace:
    def __init__(self, study: Study, records: Records, device: str = "cpu", honest_sites: int = 1) -> None:
        self.study = study.with_scans_found(records.scan_method)
        self.honest_sites = honest_sites
        """How many sites' shares make up a shared noise. It comes from the approved roster, never from a message."""
        self.records = records
        self.device = device
        self.at_risk = np.stack([records.at_risk(start) for start in study.prediction.starts], axis=1)
        """(patients, landmarks) who is in each landmark's cohort."""
        self.earlier: Mapping[str, Fingerprint] = {}
        """The patients of a real site's earlier exact runs with the same sites, by run."""
        self._kept: dict[Hashable, tuple[Hashable, Any]] = {}

    def ask(self, question: _Answerable) -> NDArray[np.float64]:
        """Answer for these patients alone. The result stays at the site: only the gate may send anything."""
        answer = within_memory(lambda: question.compute(self), self.device, self._kept.clear)
        return np.asarray(answer, np.float64)

    def keep(self, slot: Hashable, key: Hashable, build: Callable[[], Kept]) -> Kept:
        """The value in `slot` if it was built for `key`; otherwise build it, in place of the old one."""
        if slot not in self._kept or self._kept[slot][0] != key:
            self._kept.pop(slot, None)
            self._kept[slot] = key, build()
        return self._kept[slot][1]

    def keep_for(self, name: str, selection: Selection, build: Callable[[], Kept]) -> Kept:
        """`keep`, for a value as long as the cohort. A set's batches share a slot, or every step would add one."""
        return self.keep((name, selection.replace(batch=0) if selection.batch else selection), selection.batch, build)

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.study, self.records, self.at_risk)

    @cached_property
    def seen(self) -> Records:
        """Every patient's visits as far as a landmark sees them, and at least the first."""
        visits = np.maximum(self.rows.visible.max(axis=1), 1)
        sees_all = visits.sum() == len(self.records.visit_time)
        return self.records if sees_all else self.records.take(np.arange(len(self.records)), visits)

    def chosen(self, selection: Selection) -> NDArray[np.bool_]:
        """(patients,) read-only: who is selected."""
        mask = self.keep_for("mask", selection, lambda: selection.mask(self.records, self.study))
        mask.flags.writeable = False
        return mask

    def cohort(self, selection: Selection) -> NDArray[np.bool_]:
        """(patients, landmarks) who is both selected and in each landmark's cohort."""
        return self.at_risk & self.chosen(selection)[:, None]

    def selected_rows(self, selection: Selection) -> NDArray[np.int64]:
        return self.keep(("rows", selection), None, lambda: self.rows.number[self.cohort(selection)])

    def is_selected(self, selection: Selection) -> NDArray[np.bool_]:
        """(rows,) true at `selected_rows`."""
        return self.chosen(selection)[self.rows.patient]

    def landmark_visits(self, selection: Selection) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The latest visit of each selected row, and where each patient's rows start among them.

        Every total of the table is over these. Two that weighed a few patients differently would give those away.
        """
        rows = self.selected_rows(selection)
        return self.rows.latest_visit[rows], first_rows(self.rows.patient[rows])

    def selected_visits(self, selection: Selection) -> NDArray[np.int64]:
        """The visits that some landmark's cohort sees."""
        records = self.records
        visible = self.rows.visible.max(axis=1) * self.chosen(selection)
        return np.flatnonzero(np.arange(len(records.owner)) < (records.offsets[:-1] + visible)[records.owner])
