"""Three small hospitals, and a study of a few seconds in keys that every release knows.

Every patient id and every file name holds a marker that must never leave.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w
from numpy.typing import NDArray

import surlon

MARKER = "XQZMARKER"
EVERYONE = "everyone.csv"
SITES = ("east", "north", "west")
STUDY: dict[str, Any] = {
    "name": "small",
    "data": {
        "path": EVERYONE,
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


def write_cohort(root: Path, patients: int = 240, seed: int = 0) -> dict[str, Path]:
    """Each site's table, and beside them everyone.csv for the simulation."""
    random, data, rows = np.random.default_rng(seed), root / f"{MARKER}-data", []
    data.mkdir(parents=True)
    for index in range(patients):
        risk, age = random.normal(index % 3 / 2), random.normal(70, 8)
        event, censoring = 6 + random.exponential(30) / np.exp(risk + (age - 70) / 16), random.uniform(8, 80)
        for month in (0, 6):
            scan = data / f"{MARKER}-{index}-{month}.npy"
            np.save(scan, random.normal(risk * (1 + month / 6), 2, (8, 8)).astype(np.float32))
            outcome = round(min(event, censoring), 1), int(event < censoring)
            rows.append((f"{MARKER}{index}", SITES[index % 3], month, *outcome, round(age, 1), str(scan)))
    table = pd.DataFrame(rows, columns=["id", "hospital", "month", "followup", "event", "age", "scan"])
    table.to_csv(root / EVERYONE, index=False)
    for name, own in table.groupby("hospital"):
        own.drop(columns="hospital").to_csv(data / f"{name}.csv", index=False)
    return {name: data / f"{name}.csv" for name in SITES}


def write_study(path: Path, **tables: Any) -> Path:
    changed = {key: STUDY.get(key, {}) | value if isinstance(value, dict) else value for key, value in tables.items()}
    path.write_text(tomli_w.dumps(STUDY | changed), encoding="utf-8")
    return path


def private(epsilon: float) -> dict[str, Any]:
    """The `[privacy]` table that makes the study private."""
    bounds = {"bounds": {"age": [40, 100]}, "image_bounds": [-8, 8]}
    return {"epsilon": epsilon, "delta": 1e-6, "expected_patients": 2000} | bounds


def predictions(root: Path, model: Any) -> NDArray[np.float64]:
    """Each patient's risk score and survival, for the cohort in `root`."""
    frame = surlon.predict(model, root / EVERYONE, landmark=6, horizons=[12, 24])
    return frame[["risk_score", "survival"]].to_numpy(float)
