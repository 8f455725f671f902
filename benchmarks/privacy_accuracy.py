"""What privacy costs in accuracy, with default settings. Models are scored without noise.

python -m benchmarks.privacy_accuracy simulation --patients 700
python -m benchmarks.privacy_accuracy tcga FOLDER
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import typer

from surlon.core.terminal import print_table
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.estimation.evaluation import evaluate_held_out, exact_workspace
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import shared_grid
from surlon.study.schema import Study
from surlon.survival.metrics.results import Evaluation
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.simulation import simulate

app = typer.Typer(add_completion=False)
EPSILONS = (1, 3, 8)
_FRESH_PATIENTS, _FRESH_SEED = 2000, 10_000


def _scored(study: Study, model: FittedModel, records: Records, selection: Selection) -> Evaluation:
    site = exact_workspace(study, records)
    return evaluate_held_out(site.ask, site.study, model, selection, shared_grid(site.ask, site.study))


def _summary(values: Sequence[float | None]) -> str:
    found = np.array(values, float)
    return f"{found.mean():.3f} ({found.min():.3f}–{found.max():.3f})"


def _print(title: str, ranking: str, results: dict[object, list[tuple[float | None, Evaluation]]]) -> None:
    rows = [
        (
            epsilon,
            _summary([value for value, _ in runs]),
            _summary([each.mean("brier") for _, each in runs]),
            f"{np.mean(np.array([each.mean('reference_brier') for _, each in runs], float)):.3f}",
        )
        for epsilon, runs in results.items()
    ]
    print_table(f"{title}: mean and range", ("ε", ranking, "Brier score", "Kaplan-Meier's"), rows)


@app.command()
def simulation(patients: int = 700, seeds: int = 5) -> None:
    """The paper's simulation at four sites. A quarter of the patients are held out, and evaluated privately."""
    results: dict[object, list[tuple[float | None, Evaluation]]] = {}
    for seed in range(seeds):
        plain = paper_study(seed=seed)
        records = paper_cohort(patients, seed, last_visit=18).records(plain)
        fresh = paper_cohort(_FRESH_PATIENTS, _FRESH_SEED + seed, last_visit=18).records(plain)
        for epsilon in EPSILONS:
            privacy = {"epsilon": epsilon, "expected_patients": patients, "image_bounds": (-0.5, 0.5)}
            model = simulate(plain.with_settings(privacy=privacy), data=records).model
            found = _scored(plain, model, fresh, Selection(role="all"))
            results.setdefault(epsilon, []).append((found.mean("auc"), found))
    _print(f"{patients * 3 // 4:,} training patients, {seeds} seeds", "Mean AUC", results)


@app.command()
def tcga(folder: Path, seeds: int = 5) -> None:
    """A Cox model on Fed-TCGA-BRCA's six regions, scored on its own pooled test patients."""
    from benchmarks.real_tables import tcga_study

    study, table = tcga_study(folder)
    study, records = study.with_settings(model={"kind": "cox"}), read_records(study, table)
    bounds = dict.fromkeys(study.data.numeric, (0, 1)) | {"age_at_index": (18, 100)}
    results: dict[object, list[tuple[float | None, Evaluation]]] = {}
    for epsilon in (*EPSILONS, None):
        for seed in range(seeds):
            privacy = {"epsilon": epsilon, "expected_patients": 1000, "bounds": bounds}
            model = simulate(study.with_settings(seed=seed, privacy=privacy), data=records).model
            found = _scored(study, model, records, Selection(role="test"))
            overall = found.find("harrell_c", 0)
            results.setdefault(epsilon or "off", []).append((overall.value if overall else None, found))
    _print(f"Fed-TCGA-BRCA, {seeds} seeds", "Harrell's C", results)


if __name__ == "__main__":
    app()
