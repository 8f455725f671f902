"""Three small hospitals. Every patient id and every file name holds a marker that must never leave."""

import numpy as np
import pandas as pd
import pytest
import tomli_w

from surlon_server.nginx import nginx_program

MARKER = "XQZMARKER"
SITES = ("east", "north", "west")
STUDY = {
    "name": "small",
    "data": {
        "path": "everyone.csv",
        "site": "hospital",
        "patient": "id",
        "visit_time": "month",
        "time": "followup",
        "event": "event",
        "time_unit": "months",
        "image": "scan",
        "numeric": ["age"],
    },
    "scans": {"size": [8, 8]},
    # Without the linear path, every prediction depends on every step of the network's training.
    "model": {"width": 8, "patches": 2, "smoothness": 1.0, "linear_path": False},
    "prediction": {"landmarks": [6], "horizons": [12, 24]},
    "training": {"penalizer": 0.05, "l1_ratio": 0.0, "max_steps": 40, "patience": 40},
}

needs_nginx = pytest.mark.skipif(nginx_program() is None, reason="nginx is not installed")


def write_cohort(root, patients=240):
    """Each site's table, and beside them everyone.csv for the simulation."""
    random, data, rows = np.random.default_rng(0), root / f"{MARKER}-data", []
    data.mkdir()
    for index in range(patients):
        risk, age = random.normal(index % 3 / 2), random.normal(70, 8)
        event, censoring = 6 + random.exponential(30) / np.exp(risk + (age - 70) / 16), random.uniform(8, 80)
        for month in (0, 6):
            scan = data / f"{MARKER}-{index}-{month}.npy"
            np.save(scan, random.normal(risk * (1 + month / 6), 2, (8, 8)).astype(np.float32))
            outcome = round(min(event, censoring), 1), int(event < censoring)
            rows.append((f"{MARKER}{index}", SITES[index % 3], month, *outcome, round(age, 1), str(scan)))
    table = pd.DataFrame(rows, columns=["id", "hospital", "month", "followup", "event", "age", "scan"])
    table.to_csv(root / "everyone.csv", index=False)
    for name, own in table.groupby("hospital"):
        own.drop(columns="hospital").to_csv(data / f"{name}.csv", index=False)
    return {name: data / f"{name}.csv" for name in SITES}


def write_study(path, **tables):
    changed = {key: STUDY.get(key, {}) | value if isinstance(value, dict) else value for key, value in tables.items()}
    path.write_text(tomli_w.dumps(STUDY | changed))
    return path
