"""A small cohort with scans and covariates, and models of it."""

from dataclasses import replace

import numpy as np
import pandas as pd

from surlon import load_study
from surlon.data.cohort.roles import Selection
from surlon.models.predictor import build_network
from surlon_sim.cohorts.synthetic import SyntheticCohort, Weibull
from surlon_sim.subsets import train_on

MONTHS = (0, 5, 12, 17, 30)
SPOT = np.s_[4:8, 8:12]
ODD_NAME = "=<b>$x^$</b>"


def small_study(size=(14, 15), *, scans=None, image="scan", **model):
    data = {"patient": "patient", "visit_time": "month", "time": "end", "event": "ill", "time_unit": "months"}
    inputs = {"numeric": ["age", ODD_NAME], "categorical": {"gene": ["none", "one", "two"], "sex": ["f", "m"]}}
    return load_study(
        {
            "data": data | inputs | ({"image": image} if image else {}),
            "scans": {"size": size} | (scans or {}),
            "model": {"patches": 4, "width": 4, "smoothness": 1} | model,
            "prediction": {"landmarks": [6, 18], "horizons": [12, 24]},
            "training": {"max_steps": 1, "penalizer": 0.02, "l1_ratio": 0},
        }
    )


def small_cohort(size=(14, 15), patients=120):
    """The risk rises with age and with the brightness of `SPOT`. Every fifth patient misses the second scan."""
    random = np.random.default_rng(0)
    anatomy, age = random.normal(size=(patients, *size)), random.normal(70, 5, patients)
    spot = random.normal(size=patients)
    anatomy[:, *SPOT] += spot.reshape(-1, *[1] * len(size))
    risk = 1.5 * spot + (age - 70) / 5
    end = 7 + random.exponential(40 * np.exp(-risk))
    who, month = np.repeat(np.arange(patients), len(MONTHS)), np.tile(MONTHS, patients)
    visits = {
        "patient": np.char.mod("%03d", who),
        "month": month,
        "end": end[who].clip(max=60),
        "ill": (end < 60)[who].astype(int),
        "age": age[who].round(1),
        ODD_NAME: np.where(month == 12, np.nan, random.normal(size=len(who)).round(2)),
        "gene": random.choice(["none", "one", "two"], patients)[who],
        "sex": random.choice(["f", "m"], patients)[who],
    }
    scans = anatomy[who] + 0.3 * random.normal(size=(len(who), *size))
    regions = np.zeros(size, bool)
    regions[SPOT] = True
    return SyntheticCohort(pd.DataFrame(visits), scans.astype(np.float32), risk, Weibull(40), regions)


def small_records(study):
    cohort = small_cohort(study.scans.size)
    records = cohort.records(study)
    if not study.scan_channels:
        return records
    channels = np.stack([np.roll(cohort.scans, shift, axis=1) for shift in range(study.scan_channels)], axis=1)
    missed = (records.owner % 5 == 1) & (records.visit_time == MONTHS[1])
    return replace(records, scans=channels, scan_index=np.where(missed, -1, records.scan_index))


def small_model(study, records):
    """One step of training leaves a network that adds next to nothing, so its weights are shaken."""
    model = train_on(study, {"A": records}, Selection(role="all")).model
    if model.predictor.network is None:
        return model
    weights = build_network(study, model.predictor.smoothness).vector()
    weights = weights + np.random.default_rng(1).normal(0, 0.2, len(weights)).astype(np.float32)
    return model.replace(predictor=model.predictor.replace(network=weights, network_weight=1))
