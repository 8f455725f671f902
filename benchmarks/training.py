"""Training throughput beside the stock stack, and how a step's cost grows.

python -m benchmarks.training throughput|growth|compiled
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import typer
from flwr.app import ArrayRecord

from benchmarks.stock import StockModel, fedavg_round, stock_batches
from benchmarks.workloads import exact_gradient, median_seconds, random_records
from surlon.core.terminal import print_table
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.scaling import fit_scaling
from surlon.features.batches import Batch
from surlon.features.chunks import prepared_chunks
from surlon.features.workspace import Workspace
from surlon.models.networks import onednn
from surlon.models.predictor import build_network
from surlon.study.schema import Study
from surlon_server.federation import Federation
from surlon_sim.cohorts.paper import paper_study
from surlon_sim.in_process import federate
from surlon_sim.partitions import partition

Job = Callable[[], object]

app = typer.Typer(add_completion=False)

_LARGE = {"width": 64, "heads": 4, "vision_layers": 4, "sequence_layers": 4}
_CASES: dict[str, tuple[int, dict[str, Any], int]] = {
    "default, 64×64": (700, {}, 5),
    "4 layers of width 64, 128×128": (200, {"model": _LARGE, "scans": {"size": [128, 128]}}, 4),
    "4 layers of width 64, 48×56×48": (24, {"model": _LARGE, "scans": {"size": [48, 56, 48]}}, 4),
    "default, 48×56×48": (100, {"scans": {"size": [48, 56, 48]}}, 5),
}
"""The patients, the settings and the target ratio."""


def _study(**settings: Any) -> Study:
    return paper_study(prediction={"landmarks": [12, 18, 24]}, **settings)


def _stock_round(study: Study, records: Records, size: int, device: str) -> Job:
    scaling = fit_scaling(Workspace(study, records).ask, study, Selection(role="all")).scaling
    model, rounds = StockModel(study).to(device), []
    for landmark in study.prediction.landmarks:
        cohorts = [site.take(np.flatnonzero(site.at_risk(landmark))) for site in partition(records, study).values()]
        sites = [list(stock_batches(study, scaling, cohort, landmark, size, device)) for cohort in cohorts]
        rounds.append(partial(fedavg_round, model, ArrayRecord(model.state_dict()), sites))
    return lambda: [run() for run in rounds]


def _timed(study: Study, records: Records, device: str, jobs: Callable[[Job], list[Job]]) -> list[float]:
    """The seconds of each of the `jobs`, which are given surlon's step."""

    def job(federation: Federation, _: Checkpoint) -> list[float]:
        return median_seconds(*jobs(exact_gradient(federation.ask, study)))

    return federate(study, partition(records, study), job, device=device)


def _beside(study: Study, records: Records, device: str) -> tuple[float, float, float]:
    """The seconds of the stock stack, of surlon, and of surlon on the stock stack's matrix products."""
    sizes = sorted({max(2, len(records) // parts) for parts in (4, 8, 32)})
    rounds = [_stock_round(study, records, size, device) for size in sizes]
    without_onednn = patch.object(onednn, "is_faster", lambda: False)
    own, on_mkl, *stock = _timed(study, records, device, lambda step: [step, without_onednn(lambda: step()), *rounds])
    return min(stock), own, on_mkl


@app.command()
def throughput(device: str = "cpu", scale: int = 1, only: int | None = None) -> None:
    """One pass over four sites' patients at three landmarks. The stock stack gets the best of three batch sizes.

    surlon turns to oneDNN only on AMD processors with AVX-512, so the last two columns leave that gain out.
    """
    rows, chosen = [], slice(None) if only is None else slice(only, only + 1)
    for name, (patients, settings, target) in list(_CASES.items())[chosen]:
        study = _study(**settings)
        stock, own, on_mkl = _beside(study, random_records(study, patients * scale), device)
        own_cells, mkl_cells = ((f"{1000 * each:.0f}", f"{stock / each:.1f}×") for each in (own, on_mkl))
        rows.append((name, patients * scale, f"{1000 * stock:.0f}", *own_cells, f"{target}×", *mkl_cells))
    header = "Model and scans", "Patients", "Stock ms", "surlon ms", "Ratio", "Target", "Without oneDNN, ms", "Ratio"
    print_table(f"A training pass on {device}", header, rows)


@app.command()
def growth(device: str = "cpu") -> None:
    """The time of a step over every patient, as patients, visits and sites multiply."""

    def seconds(patients: int, visits: int, sites: int) -> float:
        study = _study(simulation={"sites": sites})
        return _timed(study, random_records(study, patients, visits), device, lambda step: [step])[0]

    rows = []
    for small, large in (
        ((1000, 5, 4), (10_000, 5, 4)),
        ((1000, 5, 4), (1000, 50, 4)),
        ((1000, 5, 4), (1000, 5, 40)),
        ((1000, 5, 4), (1000, 5, 100)),
        ((10_000, 5, 4), (10_000, 5, 100)),
    ):
        before, after = seconds(*small), seconds(*large)
        rows.append((small, large, f"{1000 * before:.0f}", f"{1000 * after:.0f}", f"{after / before:.1f}×"))
    print_table("(patients, visits, sites)", ("From", "To", "From ms", "To ms", "Ratio"), rows)


@app.command()
def compiled(case: int = 0, device: str = "cpu") -> None:
    """What torch.compile would save in the network's passes, for a site of each size. It needs a C++ compiler."""
    name, (patients, settings, _) = list(_CASES.items())[case]
    study, everyone, rows = _study(**settings), Selection(role="all"), []
    network = build_network(study, 16).to(device)
    forwards = network, torch.compile(network, dynamic=True)
    for size in (patients // 4, 10):
        site = Workspace(study, random_records(study, size), device)
        scaling = fit_scaling(site.ask, study.with_settings(privacy={"min_cell": 1}), everyone).scaling
        batches = [chunk.batch for chunk in prepared_chunks(site, scaling, everyone)]
        passes = [partial(_both_passes, forward, batches) for forward in forwards]
        began = perf_counter()
        passes[1]()
        compiling, (plain, fused) = perf_counter() - began, median_seconds(*passes)
        rows.append((size, f"{1000 * plain:.1f}", f"{1000 * fused:.1f}", f"{plain / fused:.2f}×", f"{compiling:.0f}"))
    print_table(name, ("Patients", "Plain ms", "Compiled ms", "Ratio", "First pass s"), rows)


def _both_passes(forward: Callable[..., torch.Tensor], batches: list[Batch]) -> None:
    """Without dropout, whose integer hash torch 2.13 fails to compile."""
    for batch in batches:
        forward(batch).sum().backward()


if __name__ == "__main__":
    app()
