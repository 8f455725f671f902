"""Small private studies, and patients who are as awkward as a table allows."""

import numpy as np
import pandas as pd

from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import scramble
from surlon.data.study_file import load_study
from surlon.questions.plan import plan_of
from surlon.survival.baseline import PiecewiseHazard

PRIVACY = {"epsilon": 8, "expected_patients": 600, "bounds": {"x": [-4, 4], "y": [-4, 4]}}
DATA = {"patient": "id", "time": "time", "event": "event", "time_unit": "months", "numeric": ["x", "y"]}


def scan_study(**tables):
    """With visits, a category, and tiny scans."""
    data = DATA | {"visit_time": "month", "image": "scan", "categorical": {"sex": ["f", "m"]}}
    settings = {
        "data": data,
        "scans": {"size": [6, 6]},
        "model": {"width": 4, "patches": 2},
        "prediction": {"landmarks": [6, 12], "horizons": [6, 12]},
        "privacy": PRIVACY | {"image_bounds": [-3, 3], "train_network": True},
    }
    return load_study(settings).with_settings(**tables)


def patient(seed, *, visits=3, size=1.0, time=20.0, event=True, held_out=False):
    """Some values and scans are missing. Visits end by month 12."""
    random = np.random.default_rng(seed)
    numeric = np.where(random.random((visits, 2)) < 0.2, np.nan, random.normal(size=(visits, 2)) * size)
    with np.errstate(over="ignore"):
        scans = np.nan_to_num((random.normal(size=(visits, 1, 6, 6)) * size).astype(np.float32))
    return {
        "key": seed,
        "visit_time": np.linspace(0, min(time, 12), visits, endpoint=False).round(9),
        "numeric": numeric,
        "categorical": random.integers(-1, 2, (visits, 1), np.int32),
        "scans": scans,
        "has_scan": random.random(visits) < 0.7,
        "time": time,
        "event": event,
        "held_out": held_out,
    }


def ordinary_patients(count):
    random = np.random.default_rng(0)
    return [
        patient(
            seed,
            visits=int(random.integers(1, 4)),
            time=round(random.uniform(4, 40), 3),
            event=bool(random.random() < 0.7),
            held_out=seed % 3 == 0,
        )
        for seed in range(count)
    ]


def records_of(patients):
    def joined(name):
        return np.concatenate([each[name] for each in [patient(0, visits=0), *patients]])

    def column(name, kind):
        return np.array([each[name] for each in patients], kind)

    has_scan = joined("has_scan")
    return Records(
        patients=column("key", str),
        keys=scramble(column("key", np.uint64)),
        offsets=np.cumsum([0, *(len(each["visit_time"]) for each in patients)]),
        visit_time=joined("visit_time"),
        numeric=joined("numeric"),
        categorical=joined("categorical"),
        scan_index=np.where(has_scan, np.arange(len(has_scan)), -1),
        scans=joined("scans"),
        time=column("time", float),
        event=column("event", bool),
        held_out=column("held_out", bool),
    )


def baseline_of(study, log_hazard):
    return PiecewiseHazard(plan_of(study).pieces, log_hazard).on_grid(study.prediction)


def table_study(**tables):
    settings = {"data": DATA, "model": {"kind": "cox"}, "prediction": {"landmarks": [0], "horizons": [6, 12]}}
    return load_study(settings | {"privacy": PRIVACY}).with_settings(**tables)


def table(patients, seed=0):
    """The true score is x − y / 2."""
    random = np.random.default_rng(seed)
    x, y = random.normal(size=(2, patients)).round(3)
    onset, leaving = random.exponential(20 / np.exp(x - y / 2)), random.exponential(60, patients)
    outcome = {"time": np.minimum(onset, leaving).round(3) + 0.001, "event": (onset < leaving).astype(int)}
    return pd.DataFrame({"id": [f"{seed}-{index}" for index in range(patients)], "x": x, "y": y} | outcome)
