"""Made-up people in the format of ADNIMERGE.csv, whose risk of conversion is known. No value comes from ADNI.

Everyone has a hidden level of impairment that changes at their own rate, a degree of atrophy and an amyloid burden.
The columns measure these with noise and gaps. The hazard is neither linear in them nor proportional.
"""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.data.study_file import load_study
from surlon.study.data import DAYS_IN
from surlon.study.schema import Study
from surlon.survival.forecast import Forecast

Conversion = Literal["cn-mci", "mci-ad"]

MONTHS = np.array([0, 6, 12, 18, 24, 36, 48, 60, 72, 84, 96, 108])
"""The planned visits. Those between whole years may be missed."""
SCAN_SIDE, LAST_SCAN = 32, 24
_STATES = np.array(["CN", "MCI", "Dementia"])
_YEARLY_HAZARD = np.array([0.03, 0.06])
_YEARLY_DROPOUT = 0.06

# Each column's mean, its change for a unit of what it measures, its noise in that unit, and its range.
_TESTS = {
    "CDRSB": (1.5, 0.6, 0.35, 0, 18),
    "ADAS11": (9, 2.5, 0.35, 0, 70),
    "ADAS13": (14, 4, 0.3, 0, 85),
    "MMSE": (27, -1.2, 0.5, 0, 30),
    "MOCA": (24, -1.8, 0.45, 0, 30),
    "FAQ": (3, 1.5, 0.5, 0, 30),
    "RAVLT_immediate": (40, -6, 0.4, 0, 75),
    "RAVLT_learning": (5, -1.3, 0.7, -15, 15),
    "RAVLT_forgetting": (4, 0.8, 1.5, -15, 15),
    "LDELTOTAL": (10, -2.5, 0.45, 0, 25),
    "TRABSCOR": (100, 22, 0.7, 20, 300),
    "mPACCdigit": (-2, -2.5, 0.25, -40, 10),
}
_VOLUMES = {
    "Hippocampus": (7000, -700, 0.25, 2000, 12000),
    "Entorhinal": (3600, -400, 0.6, 1000, 7000),
    "Fusiform": (18000, -1300, 0.8, 8000, 30000),
    "MidTemp": (20000, -1600, 0.7, 9000, 32000),
    "Ventricles": (38000, 9000, 0.6, 5000, 150000),
    "WholeBrain": (1_030_000, -50_000, 0.9, 600_000, 1_500_000),
}
_MARKERS = {
    "AV45": (1.2, 0.15, 0.3, 0.8, 2.2),
    "FDG": (1.25, -0.05, 1.5, 0.6, 1.8),
    "ABETA": (1100, -350, 0.4, 200, 1700),
    "TAU": (270, 70, 0.8, 80, 1300),
    "PTAU": (26, 8, 0.8, 8, 120),
}
_DETECTION_LIMITS = ("ABETA", "TAU", "PTAU")

STUDY_FILE = """\
name = "{title}"

[data]
path = "ADNIMERGE.csv"
preset = "adnimerge-{conversion}"   # names the columns, and derives the outcome from DX

[model]
kind = "promise"

[prediction]
landmarks = [12, 24]          # months from the first visit
visit_window = 2              # a visit may come this much late
horizons = [12, 24, 36, 60]   # 1, 2, 3 and 5 years
"""
TITLES: dict[Conversion, str] = {"cn-mci": "From normal cognition to MCI", "mci-ad": "From MCI to dementia"}


@dataclass(frozen=True)
class AdnimergeCohort:
    visits: pd.DataFrame
    """One row a visit, in order of RID and date. RID counts from 1."""
    cumulative_hazard: Floats
    """(people, len(MONTHS)) the true hazard of conversion by each planned visit."""
    scans: NDArray[np.float32] | None = None
    """(scans, side, side) a visit's row here is its `IMAGEUID`."""

    proportional = False

    def forecast(self, records: Records, at: float, device: str = "cpu") -> Forecast:
        """The truth. A conversion shows at the next visit, so it is exact from one yearly visit to another."""
        hazard = self.cumulative_hazard[records.patients.astype(np.int64) - 1]

        def gained(horizons: Floats) -> Floats:
            seen = hazard[:, np.searchsorted(MONTHS, np.append(at, at + horizons), side="right") - 1]
            return seen[:, 1:] - seen[:, :1]

        return Forecast(np.log(gained(np.array([36.0]))[:, 0]), lambda horizons: np.exp(-gained(horizons)))

    def records(self, study: Study) -> Records:
        """What reading the files would give."""
        data = study.data.model_copy(update={"image": None, "numeric": (*study.data.numeric, "IMAGEUID")})
        records = read_records(study.model_copy(update={"data": data}), self.visits)
        records, scan = replace(records, numeric=records.numeric[:, :-1]), records.numeric[:, -1]
        if not study.scan_channels or self.scans is None:
            return records
        return replace(records, scans=self.scans[:, None], scan_index=np.nan_to_num(scan, nan=-1).astype(np.int64))

    def write(self, folder: Path) -> None:
        """ADNIMERGE.csv, and a study file for each conversion."""
        self.visits.to_csv(folder / "ADNIMERGE.csv", index=False)
        for conversion in TITLES:
            (folder / f"{conversion}.toml").write_text(_study_file(conversion), encoding="utf-8")


def adnimerge_cohort(
    people: int = 4000, seed: int = 0, *, only: Conversion | None = None, scans: bool = False
) -> AdnimergeCohort:
    """At four sites. Half start with normal cognition and half with MCI, unless `only` one conversion is wanted.

    With `scans`, atrophy shows in a picture and no longer in the volumes, and some visits have only one of the two.
    """
    random = np.random.default_rng(seed)
    stage = random.integers(2, size=people) if only is None else np.full(people, list(TITLES).index(only))
    apoe, site = random.binomial(2, 0.25, people), random.choice(4, people, p=[0.35, 0.3, 0.2, 0.15])
    age, level, rate, atrophy, amyloid = random.standard_normal((5, people))
    age, amyloid, rate = age + 0.2 * (site - 1), amyloid + 0.6 * (apoe - 0.5), rate + 0.2 * amyloid

    years = MONTHS / 12
    impairment = level[:, None] + (0.1 + 0.5 * rate[:, None]) * years
    middle = (years[1:] + years[:-1]) / 2
    steady = 0.8 * np.maximum(rate, 0) + 0.2 * apoe + 0.2 * age + 0.6 * atrophy + 0.7 * (amyloid > 0) * np.tanh(level)
    log_ratio = steady[:, None] + 0.5 * level[:, None] * np.exp(-middle / 4) + 0.12 * amyloid[:, None] * middle
    hazard = np.pad(np.cumsum(_YEARLY_HAZARD[stage, None] * np.exp(log_ratio) * np.diff(years), 1), ((0, 0), (1, 0)))
    converted = hazard > random.exponential(size=(people, 1))

    attends = (MONTHS % 12 == 0) | (random.random(hazard.shape) < 0.8)
    person, visit = np.nonzero(attends & (years <= random.exponential(1 / _YEARLY_DROPOUT, (people, 1))))
    count, months = len(person), MONTHS[visit]
    days = (months + (visit > 0) * random.uniform(-1, 1, count)) * DAYS_IN["months"]
    dates = np.datetime64("2008-01-01") + (random.integers(1500, size=people)[person] + days).astype("timedelta64[D]")
    imaged = (visit == 0) | (random.random(count) < 0.7)
    tested = ~(scans & imaged & (visit > 0) & (random.random(count) < 0.1))
    shrinkage = atrophy[person] + 0.05 * years[visit]

    def measured(columns: dict[str, Any], hidden: Floats, present: NDArray[np.bool_]) -> dict[str, Floats]:
        values = {}
        for name, (mean, unit, noise, low, high) in columns.items():
            value = np.clip(mean + unit * (hidden + noise * random.standard_normal(count)), low, high)
            values[name] = np.where(present & (random.random(count) < 0.95), value.round(2 * (abs(unit) < 1)), np.nan)
        return values

    pictured = scans & imaged & (months <= LAST_SCAN)
    table = pd.DataFrame(
        {
            "RID": person + 1,
            "VISCODE": np.where(visit > 0, np.char.mod("m%02d", months), "bl"),
            "SITE": site[person] + 1,
            "EXAMDATE": dates.astype(str),
            "DX_bl": np.array(["CN", "LMCI"])[stage[person]],
            "DX": _STATES[stage[person] + converted[person, visit]],
            "AGE": (73 + 6 * age).round(1)[person],
            "PTGENDER": random.choice(["Female", "Male"], people)[person],
            "PTEDUCAT": random.integers(10, 21, people)[person],
            "APOE4": apoe[person],
            **measured(_TESTS, impairment[person, visit] + stage[person] - 0.5, tested),
            **measured(_VOLUMES, random.standard_normal(people)[person] if scans else shrinkage, imaged & tested),
            **measured(_MARKERS, amyloid[person], tested & (months % 24 == 0) & (random.random(count) < 0.9)),
            "ICV": np.where(imaged & tested, random.normal(1.5e6, 1.5e5, people).round()[person], np.nan),
            "IMAGEUID": np.where(pictured, np.cumsum(pictured) - 1, np.nan),
        }
    )
    for name in _DETECTION_LIMITS:
        low, high = _MARKERS[name][3:]
        table[name] = table[name].astype("Int64").astype("string").replace({str(low): f"<{low}", str(high): f">{high}"})
    return AdnimergeCohort(table, hazard, _slices(shrinkage[pictured], random) if scans else None)


def _slices(atrophy: Floats, random: np.random.Generator) -> NDArray[np.float32]:
    """A bright disc whose dark centre widens with atrophy, under noise."""
    axis = np.linspace(-1, 1, SCAN_SIDE, dtype=np.float32)
    radius = np.hypot(axis[:, None], axis)
    cavity = (0.35 + 0.05 * atrophy[:, None, None]).astype(np.float32)
    tissue = (radius < 0.9) * np.clip((radius - cavity) / 0.1 + 0.5, 0, 1)
    return tissue + 0.15 * random.standard_normal(tissue.shape, np.float32)


def _study_file(conversion: Conversion) -> str:
    return STUDY_FILE.format(title=TITLES[conversion], conversion=conversion)


def adnimerge_study(conversion: Conversion = "mci-ad", *, scans: bool = False, **settings: Any) -> Study:
    study = load_study(tomllib.loads(_study_file(conversion)))
    if scans:
        study = study.with_settings(data={"image": "scans/{IMAGEUID}.npy"}, scans={"size": [SCAN_SIDE, SCAN_SIDE]})
    return study.with_settings(**settings)
