"""What privacy costs in accuracy, with default settings and no ranges. Models are scored without noise.

python -m benchmarks.privacy_accuracy simulation --patients 700
python -m benchmarks.privacy_accuracy tcga FOLDER
python -m benchmarks.privacy_accuracy bias
"""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer
from lifelines import CoxPHFitter

from surlon.core.terminal import print_table
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.roles import Selection
from surlon.data.study_file import load_study
from surlon.estimation.evaluation import evaluate_held_out, exact_workspace
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import shared_grid
from surlon.survival.metrics.results import Evaluation
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.simulation import simulate

app = typer.Typer(add_completion=False)
EPSILONS = (1, 3, 8)
_FRESH_PATIENTS, _FRESH_SEED = 2000, 10_000
Results = dict[tuple[str, str], list[tuple[float | None, Evaluation]]]


def _scored(site: Workspace, model: FittedModel, selection: Selection) -> Evaluation:
    return evaluate_held_out(site.ask, site.study, model, selection, shared_grid(site.ask, site.study))


def _summary(values: Sequence[float | None]) -> str:
    found = np.array(values, float)
    return f"{found.mean():.3f} ({found.min():.3f}–{found.max():.3f})"


def _print(title: str, ranking: str, results: Results) -> None:
    rows = [
        (
            *setting,
            _summary([value for value, _ in runs]),
            f"{np.std(np.array([value for value, _ in runs], float)) / len(runs) ** 0.5:.3f}",
            _summary([each.mean("brier") for _, each in runs]),
            f"{np.mean(np.array([each.mean('reference_brier') for _, each in runs], float)):.3f}",
        )
        for setting, runs in results.items()
    ]
    header = "ε", "Colluding", ranking, "Its standard error", "Brier score", "Kaplan-Meier's"
    print_table(f"{title}: mean and range", header, rows)


def _settings(epsilons: Sequence[float] | None) -> Iterator[tuple[tuple[str, str], dict[str, Any]]]:
    for epsilon, colluding in product(epsilons or EPSILONS, (None, 1)):
        yield (f"{epsilon:g}", str(colluding or "all")), {"epsilon": epsilon, "colluding_sites": colluding}


@app.command()
def simulation(
    patients: int = 700, seeds: int = 5, draws: int = 4, epsilon: list[float] | None = None, ranges: bool = False
) -> None:
    """The paper's simulation at four sites. A quarter of the patients are held out, and evaluated privately."""
    results: Results = {}
    public = {"expected_patients": patients, "image_bounds": (-0.5, 0.5) if ranges else None}
    for seed in range(seeds):
        plain = paper_study(seed=seed)
        records = paper_cohort(patients, seed, last_visit=18).records(plain)
        fresh = exact_workspace(plain, paper_cohort(_FRESH_PATIENTS, _FRESH_SEED + seed, last_visit=18).records(plain))
        for (setting, privacy), _ in product(_settings(epsilon), range(draws)):
            model = simulate(plain.with_settings(privacy=privacy | public), data=records).model
            found = _scored(fresh, model, Selection(role="all"))
            results.setdefault(setting, []).append((found.mean("auc"), found))
    _print(f"{patients * 3 // 4:,} training patients, {seeds} seeds of {draws} draws", "Mean AUC", results)


@app.command()
def tcga(folder: Path, draws: int = 40, epsilon: list[float] | None = None, ranges: bool = False) -> None:
    """A Cox model on Fed-TCGA-BRCA's six regions, scored on its own pooled test patients."""
    from benchmarks.real_tables import tcga_study

    study, table = tcga_study(folder)
    study, records = study.with_settings(model={"kind": "cox"}), read_records(study, table)
    bounds = dict.fromkeys(study.data.numeric, (0, 1)) | {"age_at_index": (18, 100)}
    public, pooled = {"expected_patients": 1000, "bounds": bounds if ranges else {}}, exact_workspace(study, records)
    results: Results = {}
    for (setting, privacy), _ in product(_settings(epsilon), range(draws)):
        model = simulate(study.with_settings(privacy=privacy | public), data=records).model
        found = _scored(pooled, model, Selection(role="test"))
        overall = found.find("harrell_c", 0)
        results.setdefault(setting, []).append((overall.value if overall else None, found))
    _print(f"Fed-TCGA-BRCA, {draws} draws", "Harrell's C", results)


@app.command()
def bias(cohorts: int = 30, patients: int = 600, epsilon: float = 8) -> None:
    """Private weights at two sites, relative to the Cox estimate on the same patients. The true ones are 1 and −0.5."""
    study = load_study(
        {
            "data": {"time": "time", "event": "event", "time_unit": "months", "numeric": ["x", "y"]},
            "model": {"kind": "cox"},
            "prediction": {"landmarks": [0], "horizons": [6, 12]},
            "evaluation": {"test_fraction": 0},
            "privacy": {"epsilon": epsilon, "expected_patients": patients},
            "simulation": {"sites": 2},
        }
    )
    errors: dict[str, list[np.ndarray]] = {}
    for seed in range(cohorts):
        random = np.random.default_rng(seed)
        x, y = random.normal(size=(2, patients))
        onset, leaving = random.exponential(20 / np.exp(x - y / 2)), random.exponential(60, patients)
        table = pd.DataFrame({"x": x, "y": y, "time": np.minimum(onset, leaving), "event": 1 * (onset < leaving)})
        cox = CoxPHFitter().fit(table, "time", "event").params_.to_numpy()
        for strategy in ("exact", "fedavg", "fedprox", "fedadam"):
            found = simulate(study.with_settings(training={"strategy": strategy}), data=table).model.predictor
            errors.setdefault(strategy, []).append(found.linear * found.scaling.table_gain[0] / cox - 1)
    rows = [
        (strategy, *(f"{own.mean():+.1%} ± {own.std() / cohorts**0.5:.1%}" for own in np.transpose(each)))
        for strategy, each in errors.items()
    ]
    print_table(f"{cohorts} cohorts: mean and standard error", ("Strategy", "Larger weight", "Smaller weight"), rows)


if __name__ == "__main__":
    app()
