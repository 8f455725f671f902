"""The simulation of the SurLonFormer paper (arXiv 2508.09328, section 3).

The baseline hazard exp(−5) is read as per month, which gives the paper's share of events and true AUC.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon.study.loading import load_study
from surlon.study.schema import Study
from surlon_sim.cohorts.synthetic import SCAN_COLUMN, SyntheticCohort
from surlon_sim.partitions import skewed_sites

SIDE, MONTHS, VISIT_GAP = 64, 120, 6
MONTHLY_HAZARD = float(np.exp(-5))
HOSPITALS = {"A": 0.35, "B": 0.3, "C": 0.2, "D": 0.15}
"""Each hospital's share of the patients, from the lowest risk to the highest."""


def true_coefficients() -> NDArray[np.float64]:
    return np.kron(np.diag(np.arange(8) / 70), np.ones((8, 8)))


def paper_cohort(patients: int = 700, seed: int = 0, *, last_visit: float = 24) -> SyntheticCohort:
    """With visits up to `last_visit` months, in four hospitals that differ in size and in risk."""
    random = np.random.default_rng(seed)
    first = random.random((patients, SIDE, SIDE), np.float32) - np.float32(0.5)
    months = np.arange(0, MONTHS + 1, VISIT_GAP)
    drift = 0.05 * (months / MONTHS + (months / MONTHS) ** 2)
    beta = true_coefficients()
    risk = 4 * np.einsum("pij,ij->p", first, beta) + drift[:4].sum() * beta.sum()

    event_time = random.exponential(size=patients) / (MONTHLY_HAZARD * np.exp(risk))
    censoring = np.where(random.random(patients) < 0.05, random.uniform(0, MONTHS, patients), MONTHS)
    time = np.minimum(event_time, censoring)
    hospital = np.array(list(HOSPITALS))[skewed_sites(risk, list(HOSPITALS.values()), random.random(patients))]

    patient, visit = np.nonzero((months <= time[:, None]) & (months <= last_visit))
    scans = random.standard_normal((len(visit), SIDE, SIDE), np.float32)
    for scan, owner, shift in zip(scans, patient, drift[visit], strict=True):
        scan[:] = first[owner] + shift + scan * 0.001**0.5
    visits = {
        "patient": np.char.mod("P%06d", patient),
        "hospital": hospital[patient],
        "month": months[visit],
        "followup": time[patient].round(3),
        "event": (event_time <= censoring)[patient].astype(int),
    }
    return SyntheticCohort(pd.DataFrame(visits), scans, risk)


def paper_study(**settings: Any) -> Study:
    """Default settings, at the landmarks and horizons of the paper's Table 1."""
    columns = {"site": "hospital", "patient": "patient", "visit_time": "month", "time": "followup", "event": "event"}
    study = {
        "name": "SurLonFormer simulation",
        "data": columns | {"time_unit": "months", "image": SCAN_COLUMN},
        "prediction": {"landmarks": [12, 18], "horizons": [12, 24, 48]},
    }
    return load_study(study).with_settings(**settings)
