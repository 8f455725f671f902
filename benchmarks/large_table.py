"""`surlon simulate` with `cox` on one large CSV, beside pooled Cox models, each as a whole process.

python -m benchmarks.large_table [--patients N] [--times exact|days] [--peers lifelines,scikit-survival] [--limit S]

Every tool reads the same file, trains on the same three quarters of it, and gives Harrell's C of the rest. surlon also
checks the data, chooses a penalty, fits hazard ratios with their errors, and writes its report. lifelines is much
faster where many patients share a time, so `--times days` rounds follow-up up to whole days.
"""

from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv
import tomli_w
import typer

from benchmarks.processes import COST_COLUMNS, run_python, run_surlon
from surlon.core.terminal import print_table

MEASUREMENTS, INDICATORS = 40, 10
INPUTS = [f"x{number}" for number in range(MEASUREMENTS + INDICATORS)]
_PATIENTS_IN_A_PART = 50_000

_READ = """
import pandas as pd
table = pd.read_csv("patients.csv", index_col="id", engine="pyarrow")
tested = table.pop("split") == "test"
train, test = table[~tested], table[tested]
"""
PEERS = {
    "lifelines": """
from lifelines import CoxPHFitter
print(CoxPHFitter().fit(train, "days", "died").score(test, "concordance_index"))
""",
    "scikit-survival": """
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv
def xy(rows):
    return rows.drop(columns=["days", "died"]), Surv.from_arrays(rows["died"] == 1, rows["days"])
print(CoxPHSurvivalAnalysis().fit(*xy(train)).score(*xy(test)))
""",
}


class Times(StrEnum):
    exact = "exact"
    days = "days"


def _part(ids: np.ndarray, times: Times) -> pa.Table:
    """Correlated inputs, proportional hazards, and up to ten years of follow-up."""
    random, count = np.random.default_rng([1, ids[0]]), len(ids)
    latent = random.normal(size=(len(INPUTS), count)) + 0.3 * random.normal(size=count)
    latent[MEASUREMENTS:] = latent[MEASUREMENTS:] > 0.5
    score = np.random.default_rng(0).normal(0, 0.12, len(INPUTS)) @ latent
    event, end = random.exponential(5000 * np.exp(-score)), random.uniform(0, 3650, count)
    days = np.minimum(event, end)
    inputs = [*(50 + 10 * latent[:MEASUREMENTS]).round(2), *latent[MEASUREMENTS:].astype(int)]
    return pa.table(
        {
            "id": ids,
            "split": np.where(random.random(count) < 0.25, "test", "train"),
            "days": np.ceil(days).astype(int) if times == Times.days else days,
            "died": (event <= end).astype(int),
            **dict(zip(INPUTS, inputs, strict=True)),
        }
    )


def write_study(folder: Path, patients: int, times: Times) -> None:
    """In parts, because this process's memory counts towards the peak of those that it starts."""
    with pyarrow.csv.CSVWriter(folder / "patients.csv", _part(np.arange(1), times).schema) as file:
        for first in range(0, patients, _PATIENTS_IN_A_PART):
            file.write(_part(np.arange(first, min(first + _PATIENTS_IN_A_PART, patients)), times))
    roles = {"patient": "id", "split": "split", "time": "days", "event": "died", "time_unit": "days"}
    study = {
        "data": {"path": "patients.csv", **roles, "numeric": INPUTS},
        "model": {"kind": "cox"},
        "prediction": {"landmarks": [0], "horizons": [365, 1825]},
    }
    (folder / "study.toml").write_text(tomli_w.dumps(study))


def _own_concordance(run: Path) -> float:
    rows = pyarrow.csv.read_csv(run / "metrics.csv").to_pylist()
    return next(row["value"] for row in rows if row["metric"] == "harrell_c" and row["horizon"] is None)


def main(patients: int = 1_000_000, times: Times = Times.exact, peers: str = "lifelines", limit: float = 600) -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_study(folder, patients, times)
        # So that no tool pays for reading its libraries from the disk.
        run_python(folder, ["-c", "import surlon_sim.simulation, lifelines"])
        own = run_surlon(folder, "simulate study.toml --out run")
        rows = [["surlon", *own.cells(), f"{_own_concordance(folder / 'run'):.4f}", ""]]
        for peer in filter(None, peers.split(",")):
            cost = run_python(folder, ["-c", _READ + PEERS[peer]], limit)
            concordance = f"{float(cost.output.split()[-1]):.4f}" if cost.finished else ""
            rows.append(
                [peer, *cost.cells(), concordance, f"{'> ' * (not cost.finished)}{cost.seconds / own.seconds:.2f}×"]
            )
    title = f"{patients:,} patients × {len(INPUTS)} columns, times: {times}"
    print_table(title, ["Tool", *COST_COLUMNS, "C-index", "surlon's lead"], rows)


if __name__ == "__main__":
    typer.run(main)
