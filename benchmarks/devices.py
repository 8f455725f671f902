"""Whole studies on a GPU and on the CPU: how long each takes, and how far the results differ.

python -m benchmarks.devices
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import typer
from numpy.typing import NDArray

import surlon
from surlon.core.terminal import print_table
from surlon.data.cohort.records import Records
from surlon.models.insight import is_trained
from surlon.privacy import noise
from surlon.study.schema import Study
from surlon_server.run import Run
from surlon_sim import simulate
from surlon_sim.cohorts.adnimerge import adnimerge_cohort, adnimerge_study
from surlon_sim.cohorts.paper import paper_cohort, paper_study

_PRIVATE = {"epsilon": 8, "expected_patients": 700, "image_bounds": (-0.5, 0.5), "train_network": True}
_DEEP = {"model": {"linear_path": False, "vision_layers": 3, "smoothness": 16}, "training": {"max_steps": 20}}
_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "surlonformer": ("scans", {}),
    "surlonformer, fedavg": ("scans", {"training": {"strategy": "fedavg"}}),
    "surlonformer, ε = 8": ("scans", {"privacy": _PRIVATE}),
    "surlonformer, network alone": ("scans", {"model": {"linear_path": False}}),
    "the same, 3 vision layers, 20 steps": ("scans", _DEEP),
    "cox": ("table", {"model": {"kind": "cox"}}),
    "promise": ("table", {}),
}


def _written(source: str, settings: dict[str, Any], folder: Path) -> tuple[Study, Path]:
    if source == "scans":
        paper_cohort().write(folder)
        return paper_study(**settings), folder / "visits.csv"
    adnimerge_cohort(2000, only="mci-ad").write(folder)
    return adnimerge_study(**settings), folder / "ADNIMERGE.csv"


def _timed_run(study: Study, records: Records, device: str) -> tuple[Run, float]:
    """A private study draws the same samples and noise each time."""
    generator, began = np.random.default_rng(0), perf_counter()
    with patch.object(noise, "_secure_generator", lambda: generator):
        return simulate(study, data=records, device=device), perf_counter() - began


def _auc(run: Run) -> str:
    assert run.summary.evaluation is not None
    return f"{run.summary.evaluation.mean('auc'):.4f}"


def _survival(run: Run, records: Records, device: str) -> NDArray[np.float64]:
    return surlon.predict(run.model, records, device=device)["survival"].dropna().to_numpy()


def _explained(run: Run, table: Path, patient: str, device: str) -> NDArray[np.float64]:
    found = surlon.explain(run.model, table, patient, device=device)
    return np.append(found.contributions["contribution"], found.occlusion.by_region if found.occlusion else [])


def _gap(one: NDArray[np.float64], other: NDArray[np.float64]) -> str:
    return f"{np.abs(one - other).max():.0e}"


def main(device: str = "cuda", only: int | None = None) -> None:
    """The GPU trains twice, and its second run is the one timed. Both devices predict and explain with that model."""
    runs, gaps = [], []
    for name, case in list(_CASES.items())[slice(None) if only is None else slice(only, only + 1)]:
        with TemporaryDirectory() as folder:
            study, table = _written(*case, Path(folder))
            records = surlon.read_records(study, table)
            (first, _), (gpu, gpu_seconds), (cpu, cpu_seconds) = (
                _timed_run(study, records, each) for each in (device, device, "cpu")
            )
            patient = str(records.patients[records.at_risk(study.prediction.starts[-1])][0])
            explained = _gap(*(_explained(gpu, table, patient, each) for each in (device, "cpu")))
        used = is_trained(gpu.model) and not gpu.model.predictor.loaded_network(study).is_silent()
        runs.append((name, "yes" if used else "no", f"{cpu_seconds:.1f}", f"{gpu_seconds:.1f}", _auc(cpu), _auc(gpu)))
        survival = _survival(gpu, records, "cpu")
        others = (_gap(survival, _survival(*other)) for other in [(cpu, records, "cpu"), (first, records, "cpu")])
        gaps.append((name, *others, _gap(survival, _survival(gpu, records, device)), explained))
    print_table(f"Whole studies on {device}", ("Study", "Network kept", "CPU s", "GPU s", "CPU AUC", "GPU AUC"), runs)
    print_table("The largest difference", ("Study", "Trained on the CPU", "Trained again", "predict", "explain"), gaps)


if __name__ == "__main__":
    typer.run(main)
