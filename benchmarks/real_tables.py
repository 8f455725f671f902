"""The Cox model on public multi-centre tables, beside pooled fits by other libraries.

python -m benchmarks.real_tables tcga|cells FOLDER

FOLDER holds fed_tcga_brca/ (FLamby's brca.csv and train_test_split.csv), eortc_bladder/bladder0.csv (R's frailtyHL)
and lung/lung.csv (R's survival).
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer
from lifelines.utils import concordance_index
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from surlon.core.terminal import print_table
from surlon.data.study_file import load_study
from surlon.study.schema import Study
from surlon.workflows.prediction import predict
from surlon_sim.simulation import simulate

app = typer.Typer(add_completion=False)

_CENTRES: dict[str, dict[str, Any]] = {
    "eortc_bladder/bladder0.csv": {
        "site": "Center",
        "time": "Surtime",
        "event": "Status",
        "numeric": ["Chemo", "Tustat"],
    },
    "lung/lung.csv": {"site": "inst", "time": "time", "event": "status", "event_values": [2], "censored_values": [1]}
    | {"numeric": ["age", "sex", "ph.ecog", "ph.karno", "wt.loss"]},
}


def tcga_study(folder: Path) -> tuple[Study, pd.DataFrame]:
    """Fed-TCGA-BRCA with its six regions and its own split."""
    features = pd.read_csv(folder / "fed_tcga_brca" / "brca.csv")
    table = features.merge(pd.read_csv(folder / "fed_tcga_brca" / "train_test_split.csv"), on="pid")
    table["region"] = table["fold2"].str[-1]
    data = {"patient": "pid", "site": "region", "split": "fold", "time": "T", "event": "E", "time_unit": "days"}
    inputs = list(features.columns.drop(["pid", "T", "E"]))
    prediction = {"landmarks": [0], "horizons": [1095, 1825]}
    return load_study({"data": data | {"numeric": inputs}, "prediction": prediction}), table


@app.command()
def tcga(folder: Path, seeds: int = 10) -> None:
    """Harrell's C on the pooled test patients. The interval resamples them, for the mean over the seeds."""
    study, table = tcga_study(folder)
    train, test = (table[table["fold"] == part].sort_values("pid") for part in ("train", "test"))
    inputs = list(study.data.numeric)

    def ridge(seed: int) -> np.ndarray:
        grid = {"coxphsurvivalanalysis__alpha": 3.0 ** np.arange(1, 8)}
        model = make_pipeline(StandardScaler(), CoxPHSurvivalAnalysis())
        search = GridSearchCV(model, grid, cv=KFold(5, shuffle=True, random_state=seed))
        return search.fit(train[inputs], Surv.from_dataframe("E", "T", train)).predict(test[inputs])

    def federated(seed: int, **settings: Any) -> np.ndarray:
        model = simulate(study.with_settings(seed=seed, **settings), data=table).model
        return predict(model, test, horizons=1095)["risk_score"].to_numpy()

    scores = {
        "pooled ridge Cox, scikit-survival": [ridge(seed) for seed in range(seeds)],
        "cox, exact": [federated(seed, model={"kind": "cox"}) for seed in range(seeds)],
        "surlonformer, exact": [federated(seed) for seed in range(seeds)],
    }
    time, event = test["T"].to_numpy(), test["E"].to_numpy()
    samples = [np.arange(len(test)), *np.random.default_rng(0).integers(len(test), size=(200, len(test)))]
    rows = []
    for name, by_seed in scores.items():
        found = np.array([[concordance_index(time[i], -score[i], event[i]) for score in by_seed] for i in samples])
        lower, upper = np.percentile(found[1:].mean(axis=1), [2.5, 97.5])
        spread = f"{found[0].min():.3f}–{found[0].max():.3f}"
        rows.append((name, f"{found[0].mean():.3f}", f"{lower:.3f}–{upper:.3f}", spread))
    print_table(f"Fed-TCGA-BRCA, {seeds} seeds", ("Model", "Mean C", "95% interval", "Range over seeds"), rows)


@app.command()
def cells(folder: Path) -> None:
    """What merging small cells does to an unpenalised Cox fit on everyone."""
    rows = []
    for file, columns in _CENTRES.items():
        study = load_study(
            {
                "data": columns | {"path": folder / file, "time_unit": "days"},
                "model": {"kind": "cox"},
                "prediction": {"landmarks": [0], "horizons": [180, 365, 730], "time_step": 1},
                "training": {"penalizer": 0},
                "evaluation": {"test_fraction": 0},
            }
        )
        exact, merged = (
            predict(simulate(study.with_settings(privacy={"min_cell": n})).model, folder / file) for n in (1, 10)
        )
        score, survival = ((merged[name] - exact[name]).abs() for name in ("risk_score", "survival"))
        rows.append((file, *(f"{value:.4f}" for value in (score.max(), survival.mean(), survival.max()))))
    print_table("min_cell = 10 against 1", ("Table", "Score, largest", "Survival, mean", "Survival, largest"), rows)


if __name__ == "__main__":
    app()
