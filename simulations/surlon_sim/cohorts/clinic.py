"""What the synthetic brain studies share: hospitals, irregular visits, outcomes and the study file."""

import tomllib
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from surlon.data.study_file import load_study
from surlon.study.schema import Study
from surlon_sim.cohorts.brains import SCANNERS, Anatomy
from surlon_sim.cohorts.paper import HOSPITALS
from surlon_sim.cohorts.synthetic import SyntheticCohort, Weibull

BASELINE = Weibull(scale=90, shape=1.3)
RISK_SPREAD = 1.3
_PLANNED_MONTHS = np.array([0, 6, 12, 18])
_OFF_SCHEDULE, _MISSED = 2, 0.15
_DROP_OUT, _LAST_MONTH = 1 / 250, 120

_STUDY_FILE = """\
name = "{name}"

[data]
path = "bids"
site = "hospital"
patient = "participant_id"
visit_time = "month"
time = "followup"
event = "event"
time_unit = "months"
image = "T1w"

[scans]
method = "intensity"
size = {size}
align = false           # the scans are in the template's space already
normalise = "none"      # leave the scanners' differences for the model to cope with

[prediction]
landmarks = [12, 18]
horizons = [12, 24, 48]
visit_window = 2        # visits come up to 2 months late
"""


def study_file(name: str, size: tuple[int, ...]) -> str:
    return _STUDY_FILE.format(name=name, size=list(size))


def brain_study(name: str, size: tuple[int, ...], **settings: Any) -> Study:
    return load_study(tomllib.loads(study_file(name, size))).with_settings(**settings)


def followed_cohort(
    anatomy: Anatomy,
    risk: NDArray[np.float64],
    tissue: Callable[[int, NDArray[np.float64]], Tensor],
    regions: NDArray[np.bool_],
    random: np.random.Generator,
) -> SyntheticCohort:
    """`tissue` gives a patient's brain at each of some months. A hospital says nothing about a patient's risk."""
    patients = len(risk)
    hospital = random.choice(list(HOSPITALS), patients, p=list(HOSPITALS.values()))
    onset = BASELINE.scale * (random.exponential(size=patients) / np.exp(risk)) ** (1 / BASELINE.shape)
    leaving = np.minimum(random.exponential(1 / _DROP_OUT, patients), _LAST_MONTH)
    time = np.maximum(np.minimum(onset, leaving).round(3), 0.001)

    later, plan = _PLANNED_MONTHS > 0, (patients, len(_PLANNED_MONTHS))
    months = (_PLANNED_MONTHS + later * random.uniform(-_OFF_SCHEDULE, _OFF_SCHEDULE, plan)).round(2)
    came = (months < time[:, None]) & ~(later & (random.random(plan) < _MISSED))
    owner = np.nonzero(came)[0]
    scans = np.empty((len(owner), *anatomy.size), np.float32)
    for patient, own in enumerate(np.split(scans, np.cumsum(came.sum(axis=1))[:-1])):
        own[:] = anatomy.scanned(tissue(patient, months[patient, came[patient]]), SCANNERS[hospital[patient]], random)
    visits = {
        "participant_id": np.char.mod("sub-%06d", owner),
        "hospital": hospital[owner],
        "month": months[came],
        "followup": time[owner],
        "event": (onset <= leaving)[owner].astype(int),
    }
    return SyntheticCohort(pd.DataFrame(visits), scans, risk, BASELINE, regions, anatomy.affine)
