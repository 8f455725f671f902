"""What splines gain on a real table and cost where nothing bends, and the time that Table 1 takes.

python -m benchmarks.splines gain FOLDER    # the folder that holds rotterdam.csv
python -m benchmarks.splines table1
"""

from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import pandas as pd
import typer

from surlon import load_study, predict, read_records
from surlon.core.terminal import print_table
from surlon.estimation.characteristics import describe
from surlon.features.scaling import public_scaling
from surlon.features.workspace import Workspace
from surlon.questions.characteristics import described_sets
from surlon.study.schema import Study
from surlon_sim import simulate

app = typer.Typer(add_completion=False)
_NUMERIC = ["age", "nodes", "pgr", "er"]
_TEST_PATIENTS = 982
_SPLINES = {"model": {"splines": _NUMERIC}}


def _study(numeric: list[str], **data: Any) -> Study:
    outcome = {"time": "rfstime", "event": "status", "time_unit": "days"}
    prediction = {"landmarks": [0], "horizons": [1825]}
    return load_study(
        {"data": outcome | {"numeric": numeric} | data, "model": {"kind": "cox"}, "prediction": prediction}
    )


def _likelihood(study: Study, training: pd.DataFrame, test: pd.DataFrame) -> float:
    """The test patients' log partial likelihood for each event, above that of no model."""
    test = test.sort_values("rfstime", ascending=False)
    score, event = predict(simulate(study, data=training).model, test)["risk_score"].to_numpy(), test["status"] == 1
    at_risk = np.searchsorted(-test["rfstime"], -test["rfstime"], side="right")
    return float((score - np.log(np.exp(score).cumsum()[at_risk - 1] / at_risk))[event].mean())


def _without_bends(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The same inputs, with outcomes that are drawn from a straight-line model."""
    hazard = np.exp(table[_NUMERIC] @ np.array([0.01, 0.08, -0.0005, 0]))
    time = np.ceil(np.random.default_rng(seed).exponential(8000 / hazard))
    return table.assign(rfstime=time.clip(max=3500), status=1 * (time < 3500))


@app.command()
def gain(folder: Path, seeds: int = 10) -> None:
    """On random splits of the Rotterdam cohort."""
    whole, rows = pd.read_csv(folder / "rotterdam.csv"), []
    base = _study(_NUMERIC, categorical={"size": ["<=20", "20-50", ">50"]})
    base = base.with_settings(evaluation={"test_fraction": 0})
    private = base.with_settings(privacy={"epsilon": 3, "expected_patients": 2000})
    for outcomes, patients, study in [
        *((outcomes, patients, base) for outcomes in ("real", "straight") for patients in (200, 2000)),
        ("real", 2000, private),
    ]:
        unpenalised = [] if study.is_private else [study.with_settings(**_SPLINES, training={"penalizer": 0})]
        found = []
        for seed in range(seeds):
            table = (whole if outcomes == "real" else _without_bends(whole, seed)).sample(frac=1, random_state=seed)
            parts = table[:patients], table[-_TEST_PATIENTS:]
            found.append([_likelihood(each, *parts) for each in (study, study.with_settings(**_SPLINES), *unpenalised)])
        line, *others = np.transpose(found)
        gains = [f"{np.mean(own - line):+.3f} ± {np.std(own - line, ddof=1) / seeds**0.5:.3f}" for own in others]
        rows.append((outcomes + ", ε = 3" * study.is_private, patients, f"{line.mean():.3f}", *gains, "")[:5])
    header = "Outcomes", "Patients", "Lines", "Gain of splines", "Unpenalised"
    print_table(f"Held-out log partial likelihood for each event, {seeds} splits", header, rows)


@app.command()
def table1(patients: int = 1_000_000, columns: int = 50) -> None:
    """Both round trips at one site, without the reading."""
    random, names = np.random.default_rng(0), [f"x{number}" for number in range(columns)]
    table = pd.DataFrame(random.random((patients, columns)), columns=names)
    study = _study(names)
    outcomes = {"rfstime": random.integers(1, 3650, patients), "status": random.integers(2, size=patients)}
    site, start = Workspace(study, read_records(study, table.assign(**outcomes))), process_time()
    describe(site.ask, study, described_sets(study), public_scaling(study), np.arange(30.0, 3700, 30))
    print_table(
        "Table 1", ("Patients", "Columns", "CPU seconds"), [(patients, columns, f"{process_time() - start:.1f}")]
    )


if __name__ == "__main__":
    app()
