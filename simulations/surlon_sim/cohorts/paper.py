"""The simulation of the SurLonFormer paper (arXiv 2508.09328, section 3).

The baseline hazard exp(−5) is read as per month, which gives the paper's share of events and true AUC.
"""

import tomllib
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon.data.study_file import load_study
from surlon.study.schema import Study
from surlon_sim.cohorts.synthetic import SyntheticCohort, Weibull
from surlon_sim.partitions import skewed_sites

SIDE, MONTHS, VISIT_GAP = 64, 120, 6
MONTHLY_HAZARD = float(np.exp(-5))
HOSPITALS = {"A": 0.35, "B": 0.3, "C": 0.2, "D": 0.15}
"""Each hospital's share of the patients, from the lowest risk to the highest."""

STUDY_FILE = """\
name = "SurLonFormer simulation"
seed = 0

[data]
path = "visits.csv"     # one row a visit
site = "hospital"
patient = "patient"
visit_time = "month"
time = "followup"       # the time of the event or of censoring
event = "event"
time_unit = "months"
image = "scan"          # a column of paths; inputs from the table would go in `numeric` and `categorical`

[model]
kind = "surlonformer"   # add preset = "paper" for the model as published

[prediction]
landmarks = [12, 18]    # predict from the visits up to these months
horizons = [12, 24, 48] # this far beyond each landmark

[training]
strategy = "exact"      # or fedavg, fedprox, fedadam

[evaluation]
test_fraction = 0.25    # or folds = 4
"""


def true_coefficients() -> NDArray[np.float64]:
    return np.kron(np.diag(np.arange(8) / 70), np.ones((8, 8))).astype(np.float64)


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
    return SyntheticCohort(pd.DataFrame(visits), scans, risk, Weibull(1 / MONTHLY_HAZARD), beta > 0)


def paper_study(**settings: Any) -> Study:
    """Default settings, at the landmarks and horizons of the paper's Table 1."""
    return load_study(tomllib.loads(STUDY_FILE)).with_settings(**settings)
