"""Small cohorts for the tests of training."""

from dataclasses import replace

import numpy as np
import pandas as pd

import surlon
from surlon.core.terminal import unwatched
from surlon.data.cohort.roles import Selection
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.job import Job
from surlon.estimation.scaling import fit_scaling
from surlon.features.workspace import Workspace

EVERYONE = Selection(role="all")


def study(**settings):
    data = {"patient": "id", "visit_time": "month", "time": "end", "event": "died", "time_unit": "months"}
    inputs = {"numeric": ["a", "b"], "categorical": {"arm": ["x", "y", "z"]}}
    base = {"data": data | inputs, "prediction": {"landmarks": [4, 8], "horizons": [6, 12]}}
    return surlon.load_study(base).with_settings(**settings)


def scan_study(**settings):
    return study(data={"image": "scan"}, scans={"size": [9, 12]}, model={"patches": 3}).with_settings(**settings)


def table(patients=150, seed=0, risk=lambda a, b: a - b / 2):
    """Irregular visits, some before time zero, with missing values and tied whole-month outcomes."""
    random = np.random.default_rng(seed)
    rows = []
    for number in range(patients):
        a, b = random.normal(size=2)
        end = np.ceil(random.exponential(25) / np.exp(risk(a, b)))
        months = np.unique(
            np.append(random.uniform(-2, 12, random.integers(0, 5)).round(1), random.choice([0, 0, 0, 5]))
        )
        outcome = {"id": f"p{number:04}", "end": min(end, 60), "died": int(end < 60 and random.random() < 0.85)}
        for month in months:
            b_seen = b if random.random() < 0.9 else np.nan
            arm = "xyz"[number % 3]
            rows.append(outcome | {"month": month, "a": a + random.normal() / 10, "b": b_seen, "arm": arm})
    return pd.DataFrame(rows)


def with_scans(settings, frame, seed=0):
    """Records in which a fifth of the visits have no scan."""
    table_only = settings.model_copy(update={"data": settings.data.model_copy(update={"image": None})})
    records = surlon.read_records(table_only, frame)
    random, visits = np.random.default_rng(seed), len(records.visit_time)
    scans = random.normal(3, 2, (visits, settings.scan_channels, *settings.scans.size)).astype(np.float32)
    scans[:, 0, :3] += records.numeric[:, 0].reshape(-1, *[1] * len(settings.scans.size))
    return replace(records, scans=scans, scan_index=np.where(random.random(visits) < 0.8, np.arange(visits), -1))


def scaling_of(settings, records):
    return fit_scaling(Workspace(settings, records).ask, settings, EVERYONE).scaling


def job_of(settings, records, asked=None):
    """Training on everyone at one site. Each question is added to the list `asked`."""
    site = Workspace(settings, records)

    def ask(question):
        if asked is not None:
            asked.append(question)
        return site.ask(question)

    return Job(settings, ask, 1, Checkpoint(), unwatched, EVERYONE)
