"""The time and the memory of whole commands, each in a new process.

python -m benchmarks.commands small|large|shared-cores|prediction
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
import typer

from benchmarks.processes import run_python, run_surlon
from benchmarks.stock import StockModel, stock_batches
from benchmarks.workloads import median_seconds
from surlon.core.terminal import print_table
from surlon.workflows.prediction import predict
from surlon_sim.cohorts.paper import STUDY_FILE, paper_cohort, paper_study
from surlon_sim.simulation import simulate

app = typer.Typer(add_completion=False)

_PATIENTS_IN_A_PART = 5000
_PYTORCH_SPINS = "300000"
_AFTER_THE_DATA = (
    "surlon init visits.csv --out draft.toml",
    "surlon check study.toml",
    "surlon simulate study.toml --out model-run",
    "surlon predict model-run/model one.csv --landmark 12 --out one-prediction.csv",
    "surlon predict model-run/model visits.csv --landmark 12 --out predictions.csv",
    "surlon explain model-run/model visits.csv --patient PATIENT --landmark 12 --out explained",
    "surlon evaluate model-run/model visits.csv --out evaluated",
)


def _measure(folder: Path, command: str, repeats: int = 1) -> tuple[str, str, str]:
    """The command, its least wall time, and its peak resident memory."""
    name, *arguments = command.split()
    program = ["-m", name, *arguments] if name == "surlon" else ["-c", command]
    cost = min(run_python(folder, program) for _ in range(repeats))
    return " ".join(command.split(" --")[0].split()[:4]), f"{cost.seconds:.2f}", f"{cost.peak_gb:.2f}"


def _write_study(folder: Path, patients: int) -> str:
    """The paper's simulation as files, made in parts to keep this process small. Returns one patient's id."""
    parts = []
    for seed, start in enumerate(range(0, patients, _PATIENTS_IN_A_PART)):
        paper_cohort(min(_PATIENTS_IN_A_PART, patients - start), seed, last_visit=18).write(folder / f"part{seed}")
        part = pd.read_csv(folder / f"part{seed}" / "visits.csv")
        parts.append(part.assign(patient=f"{seed}" + part["patient"], scan=f"part{seed}/" + part["scan"]))
    visits = pd.concat(parts)
    patient = visits.loc[visits["month"] == 12, "patient"].iloc[0]
    visits.to_csv(folder / "visits.csv", index=False)
    visits[visits["patient"] == patient].to_csv(folder / "one.csv", index=False)
    (folder / "study.toml").write_text(STUDY_FILE)
    return str(patient)


def _print(title: str, rows: list[tuple[str, str, str]]) -> None:
    print_table(title, ("Command", "Seconds", "Peak GB"), rows)


@app.command()
def small() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        rows = [_measure(folder, command, repeats=3) for command in ("surlon --help", "import torch")]
        patient = _write_study(folder, 700)
        rows += [_measure(folder, command.replace("PATIENT", patient)) for command in _AFTER_THE_DATA]
        _print("700 patients", [*rows, _measure(folder, "surlon demo")])


@app.command()
def large(patients: int = 50_000) -> None:
    with TemporaryDirectory() as name:
        patient = _write_study(Path(name), patients)
        _print(f"{patients:,} patients", [_measure(Path(name), c.replace("PATIENT", patient)) for c in _AFTER_THE_DATA])


@app.command()
def shared_cores(max_steps: int = 10) -> None:
    """One simulation alone and two at once, with surlon's setting for waiting threads and with PyTorch's own."""
    with TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder, rows = Path(name), []
        _write_study(folder, 700)
        (folder / "study.toml").write_text(STUDY_FILE.replace("[training]", f"[training]\nmax_steps = {max_steps}"))
        run_surlon(folder, "check study.toml")
        for spins, environment in (("surlon", {}), ("PyTorch", {"GOMP_SPINCOUNT": _PYTORCH_SPINS})):
            os.environ.update(environment)
            first, *others = (f"simulate study.toml --out run-{spins}-{number}" for number in range(3))
            alone, both = run_surlon(folder, first), pool.map(partial(run_surlon, folder), others)
            rows.append((spins, f"{alone.seconds:.1f}", f"{max(cost.seconds for cost in both):.1f}"))
    print_table("Seconds", ("Setting", "Alone", "Two at once"), rows)


@app.command()
def prediction(patients: int = 10_000, device: str = "cpu") -> None:
    """Scores at three landmarks from scans in memory. The stock models do without a linear score and a baseline."""
    study = paper_study(prediction={"landmarks": [12, 18, 24]}, model={"linear_path": False, "smoothness": 16})
    study = study.with_settings(training={"max_steps": 40})
    studies = [study.with_settings(model={"members": members}) for members in (1, 5)]
    models = [simulate(own, data=paper_cohort().records(own), device=device).model for own in studies]
    assert not any(model.predictor.loaded_network(model.study).is_silent() for model in models), "It would be skipped."
    records, stock = paper_cohort(patients, seed=1).records(study), StockModel(study).to(device).eval()

    @torch.inference_mode()
    def stock_scores() -> list[np.ndarray]:
        scaling, landmarks = models[0].predictor.scaling, study.prediction.landmarks
        return [
            stock(b).cpu().numpy() for at in landmarks for b in stock_batches(study, scaling, records, at, 32, device)
        ]

    jobs = (partial(predict, model, records, device=device) for model in models)
    theirs, *own = median_seconds(stock_scores, *jobs, repeats=2)
    rows = [(n, f"{theirs:.2f}", f"{each:.2f}", f"{theirs / each:.1f}×") for n, each in zip((1, 5), own, strict=True)]
    print_table(f"Predicting {patients:,} patients on {device}", ("Networks", "Stock s", "surlon s", "Ratio"), rows)


if __name__ == "__main__":
    app()
