"""Each scan's measures beside the cohort's: which scans failed, and which stand apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import quoted
from surlon.core.wording import number_text
from surlon.data.cohort.records import Records
from surlon.data.cohort.scan_files import VisitScans
from surlon.data.scans.prepared import Quality
from surlon.data.tables.findings import EXAMPLES
from surlon.workflows.cohort_summary import MOST_ROWS, Summary

if TYPE_CHECKING:
    import pandas as pd

OUTLYING = 3.5
"""Iglewicz and Hoaglin's limit for a robust z-score."""
FEWEST_COMPARED = 10
ALL_SITES = "All"
_SD_PER_MAD = 1.482602218505602
_LEAST_SPREAD = 0.01
"""As a share of the median. Most scans cover the whole brain, and 99% is no outlier for that."""


class Measure(NamedTuple):
    title: str
    bad: Literal["low", "high", "either"] = "either"
    by_order: bool = False
    """Whether it means one thing for a patient's first scan and another for later ones."""


_MEASURES = {
    "fit": Measure("Fit", "low", by_order=True),
    "coverage": Measure("Coverage", "low"),
    "voxel_mm": Measure("Voxel, mm", "high"),
    "likeness": Measure("Likeness", "low"),
    "brain_ml": Measure("Brain, ml"),
    "noise": Measure("Noise", "high"),
    "change": Measure("Change", "high", by_order=True),
    "sameness": Measure("Sameness", "low"),
}


def measure(name: str) -> Measure:
    return _MEASURES.get(name) or Measure(name.replace("_", " ").capitalize())


def robust_z(values: NDArray[np.float64], usable: NDArray[np.bool_]) -> NDArray[np.float64]:
    """(x − median) / (1.4826 · MAD), by the usable values. NaN if there are too few, or if most are 0."""
    known = values[usable & np.isfinite(values)]
    if len(known) < FEWEST_COMPARED:
        return np.full(len(values), np.nan)
    median = np.median(known)
    spread = max(_SD_PER_MAD * np.median(np.abs(known - median)), _LEAST_SPREAD * abs(median))
    return (values - median) / (spread or np.nan)


@dataclass(frozen=True, eq=False)
class ScanQuality:
    """Every array has an entry for each row of `scans`."""

    scans: VisitScans
    patient: NDArray[Any]
    time: NDArray[np.float64]
    site: NDArray[Any] | None
    is_later: NDArray[np.bool_]
    """Whether the patient has a usable scan before this one."""
    values: dict[str, NDArray[np.float64]]
    """The fields of `Quality` that any scan has."""
    z: dict[str, NDArray[np.float64]]

    @classmethod
    def of(cls, records: Records, scans: VisitScans) -> Self:
        owner, usable = records.owner[scans.visit], ~scans.failed
        before: NDArray[np.int64] = np.cumsum(usable) - usable
        is_later: NDArray[np.bool_] = before > before[np.searchsorted(owner, owner)]
        columns = zip(Quality._fields, scans.quality.T, strict=True)
        values = {name: column for name, column in columns if np.isfinite(column).any()}
        z = {name: np.full(len(owner), np.nan) for name in values}
        for name, column in values.items():
            for alike in (is_later, ~is_later) if measure(name).by_order else (slice(None),):
                z[name][alike] = robust_z(column[alike], usable[alike])
        site = None if records.site is None else records.site[owner].astype(str)
        return cls(scans, records.patients[owner], records.visit_time[scans.visit], site, is_later, values, z)

    def _badness(self, name: str) -> NDArray[np.float64]:
        z = self.z[name]
        return np.nan_to_num({"low": -z, "high": z, "either": np.abs(z)}[measure(name).bad]) * ~self.scans.failed

    @cached_property
    def flags(self) -> dict[str, NDArray[np.bool_]]:
        """For each measure, the usable scans that are outliers in it."""
        return {name: self._badness(name) > OUTLYING for name in self.values}

    @cached_property
    def worst(self) -> NDArray[np.float64]:
        """Each usable scan's largest z-score in a direction that matters."""
        return np.max([np.zeros(len(self.patient)), *map(self._badness, self.values)], axis=0)

    @property
    def outliers(self) -> NDArray[np.int64]:
        """Their rows, with the furthest first."""
        return np.argsort(-self.worst, kind="stable")[: np.count_nonzero(self.worst > OUTLYING)]

    def verdict(self, row: int) -> str:
        return "failed" if row in self.scans.errors else "outlier" if self.worst[row] > OUTLYING else "ok"

    def flagged(self, row: int) -> str:
        """Such as "low fit, high noise"."""
        return ", ".join(
            f"{'high' if self.z[name][row] > 0 else 'low'} {name}" for name, flags in self.flags.items() if flags[row]
        )

    def file(self, row: int) -> str:
        """The first contrast's, unless another is the one that failed."""
        return self.scans.errors[row].path if row in self.scans.errors else self.scans.files[row].paths[0]

    def by_site(self) -> dict[str, NDArray[np.bool_]]:
        """Each site's scans, with the largest site first."""
        if self.site is None:
            return {}
        names, counts = np.unique(self.site, return_counts=True)
        return {name: self.site == name for name in names[np.argsort(-counts, kind="stable")].tolist()}

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        rows, errors = range(len(self.patient)), self.scans.errors
        return pd.DataFrame(
            {
                "patient": self.patient,
                "visit": self.time,
                "file": list(map(self.file, rows)),
                "site": "" if self.site is None else self.site,
                **{name: values.round(4) for name, values in self.values.items()},
                **{f"{name}_z": z.round(1) + 0.0 for name, z in self.z.items()},
                "outlier": list(map(self.flagged, rows)),
                "verdict": list(map(self.verdict, rows)),
                "cause": [str(errors.get(row, "")) for row in rows],
            }
        )

    def summaries(self) -> Iterator[Summary]:
        failed, outliers = self.scans.failed, self.outliers
        sites = [(quoted(name)[1:-1], own) for name, own in list(self.by_site().items())[:MOST_ROWS]]
        groups = [*(sites if len(sites) > 1 else ()), (ALL_SITES, np.ones(len(failed), bool))]
        yield Summary(
            "Scans",
            ["Site", "Scans", "Failed", "Outliers"],
            [[name, *(f"{n:,}" for n in (own.sum(), failed[own].sum(), own[outliers].sum()))] for name, own in groups],
        )
        if self.values:
            yield Summary(
                "Medians of the usable scans",
                ["Site", *(measure(name).title for name in self.values)],
                [[name, *(self._median(each, own & ~failed) for each in self.values)] for name, own in groups],
                "Where there are two figures, they are of first scans and of later ones."
                * bool("fit" in self.values and self.is_later.any()),
            )
        yield Summary(
            "Outliers" if len(outliers) <= EXAMPLES else f"The furthest {EXAMPLES} of {len(outliers):,} outliers",
            ["Scan", "File", "Stands out by"],
            [[self.scans.labels[row], self.file(row), self.flagged(row)] for row in outliers[:EXAMPLES]],
            "Outliers stay in the study. Look at them on the contact sheet, and blank the path of any that is wrong."
            * bool(len(outliers)),
        )

    def _median(self, name: str, chosen: NDArray[np.bool_]) -> str:
        """Of a measure that depends on the order, the first scans' and then the later ones'."""
        values, parts = self.values[name], (~self.is_later, self.is_later) if measure(name).by_order else (True,)
        known = (values[chosen & part & np.isfinite(values)] for part in parts)
        return " / ".join(number_text(np.median(each), 3) for each in known if len(each))
