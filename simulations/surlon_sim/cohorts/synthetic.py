"""A synthetic cohort, as files for a user or as records in memory."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.study.schema import Study

SCAN_COLUMN = "scan"


class Weibull(NamedTuple):
    scale: float
    shape: float = 1

    def cumulative_hazard(self, time: float | NDArray[np.float64]) -> NDArray[np.float64]:
        return np.power(time / self.scale, self.shape)


@dataclass(frozen=True)
class SyntheticCohort:
    visits: pd.DataFrame
    """One row a visit, ordered by patient id and time."""
    scans: NDArray[np.float32]
    """(visits, *size)"""
    risk: NDArray[np.float64]
    """(patients,) the true log hazard ratio."""
    baseline: Weibull | None = None
    regions: NDArray[np.bool_] | None = None
    """(*size) where the scans carry the risk."""
    affine: NDArray[np.float64] | None = None
    """(4, 4) from a voxel to millimetres, for scans that lie in space."""

    def records(self, study: Study) -> Records:
        """What reading the files would give, for scans that already have the study's size."""
        table_only = study.model_copy(update={"data": study.data.model_copy(update={"image": None})})
        records = read_records(table_only, self.visits)
        if not study.scan_channels:
            return records
        return replace(records, scans=self.scans[:, None], scan_index=np.arange(len(self.scans)))

    def write(self, folder: Path) -> None:
        """visits.csv, and each scan as a .npy file under scans/."""
        (folder / "scans").mkdir(parents=True)
        patient = self.visits["patient"]
        names = "scans/" + patient + "_" + patient.groupby(patient).cumcount().astype(str) + ".npy"
        for name, scan in zip(names, self.scans, strict=True):
            np.save(folder / name, scan)
        self.visits.assign(**{SCAN_COLUMN: names}).to_csv(folder / "visits.csv", index=False)
