"""Patients and their visits as arrays: what every table, folder and data frame is turned into."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.threads import side_by_side
from surlon.study.scans import Method
from surlon.survival.grid import snap
from surlon.survival.outcome import Cause, Outcome

_BY_VISIT = ("visit_time", "numeric", "categorical", "scan_index", "scan_failed", "had_input", "scanner")
_BY_PATIENT = ("patients", "keys", "time", "event", "competing", "entry", "site", "held_out")

NO_USABLE_SCAN = "no usable scan by the landmark"
"""Why a patient of `Records.only_failed_scans_by` is left out."""


class Reason(IntEnum):
    """Why a patient who is in the table is not in the records."""

    INELIGIBLE = 0
    NO_DIAGNOSIS = 1
    OTHER_DIAGNOSIS = 2
    ENDED_BEFORE_ORIGIN = 3
    NOT_IN_PATIENT_TABLE = 4
    NO_VISIT = 5
    NO_TIME_AT_RISK = 6

    @property
    def text(self) -> str:
        return (
            "not eligible",
            "no diagnosis at the start",
            "another diagnosis at the start",
            "follow-up ended before the origin",
            "not in the table of patients",
            "no visit by the landmark",
            "no time at risk",
        )[self]


@dataclass(frozen=True, eq=False)
class LeftOut:
    patients: NDArray[Any] = field(default_factory=lambda: np.empty(0, object))
    """(m,) ids, as text."""
    reason: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """(m,) values of `Reason`."""
    site: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.patients)

    def take(self, chosen: NDArray[Any]) -> "LeftOut":
        return LeftOut(self.patients[chosen], self.reason[chosen], None if self.site is None else self.site[chosen])


@dataclass(frozen=True, eq=False)
class Records:
    """n patients, ordered by id, and their v visits, ordered by patient and time. Every patient has a visit.

    Times are in the study's unit, counted from the patient's origin, and have passed through `snap`.
    """

    patients: NDArray[Any]
    """(n,) ids, as text."""
    keys: NDArray[np.uint64]
    """(n,) a hash of the id, or of the row's content without ids. It depends on no other patient and on no site."""
    offsets: NDArray[np.int64]
    """(n + 1,) patient i's visits are offsets[i]:offsets[i + 1]."""
    visit_time: NDArray[np.float64]
    """(v,)"""
    numeric: NDArray[np.float64]
    """(v, numeric columns) in the study's order; NaN where missing."""
    categorical: NDArray[np.int32]
    """(v, categorical columns) the position among the study's levels; -1 where missing."""
    scan_index: NDArray[np.int64]
    """(v,) the visit's row in `scans`; -1 without a scan."""
    scans: NDArray[np.float32] | None = None
    """(rows, channels, *size) memory-mapped, with two or three axes in `size`. Subsets share it."""
    scan_method: Method = "intensity"
    """How `scans` were prepared."""
    descriptors: NDArray[np.float32] | None = None
    """(rows, descriptors) what each row of `scans` shows anywhere in it: texture, or an encoder's features."""
    scan_failed: NDArray[np.bool_] | None = None
    """(v,) whether the visit's scan failed and was left out; None if none did."""
    had_input: NDArray[np.bool_] | None = None
    """(v,) `has_input` before some inputs were dropped, so that the records keep their cohort."""
    scanner: NDArray[Any] | None = None
    """(v,) the name of the scanner or site whose effect the visit's scan has."""
    time: NDArray[np.float64] | None = None
    """(n,) the time of the event or of censoring; None when outcomes were not read."""
    event: NDArray[np.bool_] | None = None
    competing: NDArray[np.bool_] | None = None
    """(n,) whether follow-up ended in a competing event; None in a study without any."""
    entry: NDArray[np.float64] | None = None
    """(n,) from `[data] entry`."""
    episodes: Outcome | None = None
    """(v,) with `[data] stop`: each visit's row, entered at the visit. `time` is then the first event or gap."""
    site: NDArray[Any] | None = None
    """(n,) from `[data] site`."""
    held_out: NDArray[np.bool_] | None = None
    """(n,) from `[data] split`."""
    own_fold: int | None = None
    """Under `[evaluation] leave_site_out`: the fold that tests these patients, if any does."""
    draw: int = 0
    """Another number deals the patients anew into inner folds and batches. Test sets stay as they are."""
    left_out: LeftOut = field(default_factory=LeftOut)
    """Patients who are in the table but not here. `take` drops them; `by_site` shares them out."""
    notes: tuple[str, ...] = ()
    """What the user should know about how the data was read. They name rows and patients, so they stay local."""
    scan_failures: tuple[str, ...] = ()
    """Those of the notes that are about failed scans."""

    def __len__(self) -> int:
        return len(self.patients)

    @cached_property
    def owner(self) -> NDArray[np.int64]:
        """(v,) the patient of each visit."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def has_repeat_visits(self) -> bool:
        return len(self.visit_time) > len(self)

    @property
    def has_input(self) -> NDArray[np.bool_]:
        """(v,) whether the visit has a usable scan or any value."""
        if self.had_input is not None:
            return self.had_input
        return (self.scan_index >= 0) | ~np.isnan(self.numeric).all(axis=1) | (self.categorical >= 0).any(axis=1)

    @property
    def outcome(self) -> Outcome:
        if self.time is None or self.event is None:
            raise ValueError("these records were read without outcomes")
        return Outcome(self.time, self.event, self.competing, self.entry)

    def visits_by(self, at: float | NDArray[np.float64]) -> NDArray[np.int64]:
        """(n,) how many visits each patient has at or before `at`, which is one time or one for each patient."""
        return self._count_by(at, True)

    def latest_input_by(self, at: float | NDArray[np.float64]) -> NDArray[np.float64]:
        """(n,) the time of the latest of those visits that has any input, or NaN."""
        has_input = self.has_input
        seen, earlier = self._count_by(at, has_input), np.append(0, has_input.cumsum())[self.offsets[:-1]]
        return np.append(np.nan, self.visit_time[has_input])[(earlier + seen) * (seen > 0)]

    def failed_scans_by(self, at: float | NDArray[np.float64]) -> NDArray[np.int64]:
        """(n,) how many of those visits have a scan that failed."""
        return np.zeros(len(self), np.int64) if self.scan_failed is None else self._count_by(at, self.scan_failed)

    def only_failed_scans_by(self, at: float | NDArray[np.float64]) -> NDArray[np.bool_]:
        """(n,) whose visits hold a failed scan and no input at all. A model would take them for an average patient."""
        failed = self.failed_scans_by(at) > 0
        if not failed.any():
            return failed
        return failed & (self._count_by(at, self.has_input) == 0)

    def _count_by(self, at: float | NDArray[np.float64], counted: NDArray[np.bool_] | bool) -> NDArray[np.int64]:
        limit = snap(at) if np.ndim(at) == 0 else np.broadcast_to(snap(at), len(self))[self.owner]
        return np.bincount(self.owner[(self.visit_time <= limit) & counted], minlength=len(self))

    def at_risk(self, at: float) -> NDArray[np.bool_]:
        """(n,) the landmark cohort: follow-up beyond `at`, and by then a visit, with more than a failed scan."""
        has_visit = self.visit_time[self.offsets[:-1]] <= snap(at)
        return self.outcome.at_risk(at) & has_visit & ~self.only_failed_scans_by(at)

    def take(self, patients: NDArray[np.int64], visits: NDArray[np.int64] | None = None) -> Self:
        """These patients, each with only the first `visits` of their visits if that is given."""
        counts = self.offsets[patients + 1] - self.offsets[patients] if visits is None else visits
        offsets = np.concatenate([[0], np.cumsum(counts)])
        rows = np.repeat(self.offsets[patients] - offsets[:-1], counts) + np.arange(offsets[-1])
        subset = {name: column.take(rows, axis=0) for name in _BY_VISIT if (column := getattr(self, name)) is not None}
        subset["episodes"] = self.episodes and self.episodes.take(rows)
        for name in _BY_PATIENT:
            if (column := getattr(self, name)) is not None:
                subset[name] = column[patients]
        return replace(self, offsets=offsets, left_out=LeftOut(), **subset)

    def around(self, visits: NDArray[np.int64]) -> tuple[Self, NDArray[np.int64]]:
        """The patients who made these visits, and the visits' places among theirs."""
        patients, place = np.unique(self.owner[visits], return_inverse=True)
        if len(patients) == len(self):
            return self, visits
        own = self.take(patients)
        return own, visits + (own.offsets[:-1] - self.offsets[patients])[place]

    def without(self, patients: NDArray[np.bool_]) -> Self:
        """As if the table had never had these patients."""
        rest = self.take(np.flatnonzero(~patients))
        has_failed = rest.scan_failed is not None and rest.scan_failed.any()
        return replace(rest, left_out=self.left_out, scan_failed=rest.scan_failed if has_failed else None)

    def sites_without(self, cause: Cause) -> list[str]:
        """Those of `[data] site` at which no patient had that event, in order."""
        if self.site is None:
            return []
        return sorted(map(str, set(self.site) - set(self.site[self.outcome.of(cause).event])))

    def by_site(self, site: NDArray[Any] | None = None) -> dict[str, Self]:
        """The records of each site, by `[data] site` or by one label for each patient.

        Every left-out patient goes to exactly one site: their own, or the first if theirs has no other patient.
        """
        labels = self.site if site is None else site
        if labels is None:
            raise ValueError("these records have no sites")
        own = (labels if labels.dtype == object else labels.astype(str)).tolist()
        number = {name: position for position, name in enumerate(sorted(set(own)))}
        home = np.fromiter(map(number.__getitem__, own), np.int32, len(own))
        theirs = self.left_out.site if site is None and self.left_out.site is not None else [""] * len(self.left_out)
        left_home = np.array([number.get(name, 0) for name in theirs], np.int64)
        members = np.split(np.argsort(home, kind="stable"), np.bincount(home).cumsum()[:-1])
        parts = side_by_side(self.take, members, len(self) // max(len(number), 1))
        return {name: replace(parts[at], left_out=self.left_out.take(left_home == at)) for name, at in number.items()}
