"""The made-up cohort and the studies behind `kinds`. Neither may change: released files were made from them."""

import numpy as np
import pandas as pd

STUDIES = {
    "screened": {"training": {"penalizer": 0.1}},
    "fedavg": {"model": {"kind": "promise"}, "training": {"strategy": "fedavg"}, "data": {"image": None}},
    "cnn-lstm": {"model": {"kind": "cnn-lstm", "convolutions": 2, "filters": 2}},
    "fpca-cox": {"model": {"kind": "fpca-cox", "components": 3}},
    "lofpca-cox": {"model": {"kind": "lofpca-cox", "components": 3}},
    "private": {
        "training": {"max_steps": 4},
        "privacy": {"epsilon": 30, "expected_patients": 200, "bounds": {"age": [40, 100]}, "train_network": True},
        "data": {"image": None},
    },
}


def write_cohort(folder, patients=200):
    """The risk follows age, and the strength of a checkerboard in one corner."""
    random, rows = np.random.RandomState(0), []
    board = (np.indices((8, 8)).sum(0) % 2 * 2 - 1) * (np.indices((8, 8)).max(0) < 4)
    for patient in range(patients):
        age, strength = random.normal(size=2)
        time = 9 + random.exponential(20) / np.exp(0.5 * age + strength)
        for month in (0, 4, 8):
            scan = random.normal(0, 0.3, (8, 8)) + strength * board + 0.05 * month * age
            np.save(folder / f"{patient}-{month}.npy", scan.astype(np.float32))
            rows.append((patient, month, min(time, 60), int(time < 60), 70 + 8 * age, f"{patient}-{month}.npy"))
    pd.DataFrame(rows, columns=["id", "month", "time", "event", "age", "scan"]).to_csv(folder / "visits.csv")
    return folder / "visits.csv"


def study_of(name, table):
    columns = {"patient": "id", "visit_time": "month", "time": "time", "event": "event", "numeric": ["age"]}
    tables = {
        "data": {"path": table, "time_unit": "months", "image": "scan", **columns},
        "scans": {"size": [8, 8]},
        "model": {"width": 4, "patches": 2},
        "prediction": {"landmarks": [8], "horizons": [12], "time_step": 4},
        "training": {"max_steps": 6},
        "simulation": {"sites": 1},
    }
    return {key: tables.get(key, {}) | STUDIES[name].get(key, {}) for key in tables | STUDIES[name]}
