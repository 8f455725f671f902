"""The demos: the paper's simulation, trained in each of the ways that hospitals could work, and whole heads."""

from pathlib import Path

import numpy as np
import pandas as pd

from surlon.api.checking import check
from surlon.core.devices import resolve_device
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.roles import Selection
from surlon.data.study_file import load_study
from surlon.explanation.explaining import explain
from surlon.reports.csv_files import write_csv
from surlon.survival.metrics.results import Evaluation, Metric
from surlon_server.run import Run
from surlon_server.run_folder import claim
from surlon_sim.cohorts.heads import write_heads
from surlon_sim.cohorts.paper import STUDY_FILE, paper_cohort
from surlon_sim.simulation import simulate
from surlon_sim.subsets import evaluate_on, train_on

_SHOWN: tuple[Metric, ...] = ("auc", "harrell_c", "brier")
_ONE_NETWORK = "members = 1             # one network, for speed; by default five are averaged"


def demo(
    out: Path | str = "surlon-demo", *, patients: int = 700, device: str = "auto", watch: Watcher = unwatched
) -> pd.DataFrame:
    """Simulate four hospitals' scans, and train at each alone, federated and pooled.

    Every model is tested on the same held-out patients of all four hospitals.

    Args:
        out: A new or empty folder for the data, study.toml, the federated run and comparison.csv.
        patients: How many to simulate. The smallest hospital has 15% of them, and must be able to train alone.
        device: "auto", "cpu" or "cuda".
        watch: Called with the stage, the steps done and their total, to show progress.

    Returns:
        The comparison: a row for each way of training, with means over the landmarks and horizons.

    Examples:
        >>> comparison = demo("surlon-demo")
        >>> comparison.columns.tolist()
        ['training', 'patients', 'auc', 'harrell_c', 'brier']
    """
    folder, device = Path(out), resolve_device(device)
    claim(folder)
    watch("Simulating patients", 0, 1)
    paper_cohort(patients).write(folder)
    (folder / "study.toml").write_text(STUDY_FILE.replace("[model]\n", f"[model]\n{_ONE_NETWORK}\n"), encoding="utf-8")
    study = load_study(folder / "study.toml")
    records = read_records(study, watch=watch)
    hospitals, training = records.by_site(), Selection(role="train")

    ways = {f"Hospital {name} alone": (study, {name: own}) for name, own in hospitals.items()}
    ways["Federated, FedAvg"] = study.with_settings(training={"strategy": "fedavg"}), hospitals
    ways["All records pooled"] = study, {"pooled": records}
    rows = []
    for name, (settings, sites) in ways.items():
        model = train_on(settings, sites, training, device=device, watch=_named(watch, name)).model
        evaluation = evaluate_on(study, hospitals, model, Selection(role="test"), device=device)
        rows.append(_row(name, sum(training.mask(own, study).sum() for own in sites.values()), evaluation))
    run = simulate(study, folder / "run", data=records, device=device, watch=watch)
    assert run.summary.evaluation is not None
    rows.insert(-1, _row("Federated, exact", training.mask(records, study).sum(), run.summary.evaluation))

    comparison = pd.DataFrame(rows, columns=["training", "patients", *_SHOWN])
    write_csv(comparison, folder / "comparison.csv")
    return comparison


def heads_demo(
    out: Path, *, patients: int = 105, device: str = "auto", watch: Watcher = unwatched
) -> tuple[Run, float]:
    """Raw heads from three hospitals, through morphometry, to a model and one explanation.

    Returns the run, and the correlation of its risk score with the true one among the held-out patients.
    """
    claim(out)
    true_scores = write_heads(out, patients, watch=watch)
    study = load_study(out / "study.toml")
    records = read_records(study, watch=watch)
    check(study).write(out / "check")
    run = simulate(study, out / "run", data=records, device=device, watch=watch)
    held_out = records.take(np.flatnonzero(Selection(role="test").mask(records, study)))
    scores = run.model.predict(held_out).groupby("patient")["risk_score"].first()
    explain(run.model, out / "bids", scores.idxmax(), out / "explanation", device=device, watch=watch)
    return run, float(scores.corr(true_scores))


def _row(name: str, patients: int, evaluation: Evaluation) -> list[object]:
    return [name, int(patients), *(evaluation.mean(metric) for metric in _SHOWN)]


def _named(watch: Watcher, name: str) -> Watcher:
    def renamed(stage: str, done: int, total: int, loss: float | None = None) -> None:
        watch(stage.replace("Model", name, 1), done, total, loss)

    return renamed
