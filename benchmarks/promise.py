"""PROMISE-AD with its defaults on four simulated sites: beside pooled reference models, and beside the truth.

python -m benchmarks.promise references|shuffled FOLDER
python -m benchmarks.promise truth|joint|ablations

FOLDER holds pbc/pbc2.csv (R's JM) and paquid/paquid.csv (R's lcmm).
"""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import typer

from benchmarks.fresh import FOLDS, FRESH_SEED, figures_of, interval, on_fresh_patients, print_paired
from surlon.core.terminal import print_table
from surlon.data.study_file import load_study
from surlon.study.schema import Study
from surlon.survival.metrics.results import Metric
from surlon_sim.cohorts.adnimerge import TITLES, Conversion, adnimerge_cohort, adnimerge_study
from surlon_sim.comparison.ablations import ablations_of
from surlon_sim.comparison.paired import Design
from surlon_sim.comparison.running import compare
from surlon_sim.comparison.variants import REFERENCES, Variant, input_variant

app = typer.Typer(add_completion=False)

_interval = partial(interval, design=Design(FOLDS, fresh=False))
_YES_NO = ["No", "Yes"]
_LIVER_TESTS = ["serBilir", "serChol", "albumin", "alkaline", "SGOT", "platelets", "prothrombin"]
_REAL: dict[str, dict[str, Any]] = {
    "pbc": {
        "data": {
            "path": "pbc/pbc2.csv",
            "patient": "id",
            "visit_time": "year",
            "time": "years",
            "event": "status2",
            "numeric": ["age", "histologic", *_LIVER_TESTS],
            "categorical": {"ascites": _YES_NO, "hepatomegaly": _YES_NO, "spiders": _YES_NO}
            | {"drug": ["placebo", "D-penicil"], "sex": ["female", "male"]}
            | {"edema": ["No edema", "edema no diuretics", "edema despite diuretics"]},
        },
        "prediction": {"landmarks": [2, 4], "horizons": [1, 2, 3, 5]},
    },
    "paquid": {
        "data": {
            "path": "paquid/paquid.csv",
            "patient": "ID",
            "visit_time": "age",
            "time": "agedem",
            "event": "dem",
            "origin": "age_init",
            "numeric": ["MMSE", "BVRT", "IST", "HIER", "CESD", "age_init", "CEP", "male"],
        },
        "prediction": {"landmarks": [5, 8], "horizons": [3, 5, 8]},
    },
}


def real_study(name: str, folder: Path) -> Study:
    data = _REAL[name]["data"]
    data = data | {"path": folder.resolve() / data["path"], "time_unit": "years"}
    return load_study(_REAL[name] | {"data": data, "model": {"kind": "promise"}})


def _by_run(metrics: pd.DataFrame, metric: Metric) -> pd.DataFrame:
    """Harrell's C over all follow-up, or the Brier score integrated to the last horizon, at each cohort's landmarks."""
    rows = metrics[metrics["metric"] == metric]
    last = rows.groupby("cohort")["horizon"].transform("max")
    rows = rows[rows["horizon"].isna() if metric == "harrell_c" else rows["horizon"] == last]
    return rows.pivot(index=["seed", "held_out"], columns=["variant", "cohort", "landmark"], values="value")


@app.command()
def references(folder: Path, seeds: int = 3, out: Path | None = None) -> None:
    """Beside each library's model, on the same folds. With `out`, finished runs are kept there."""
    libraries = [name for name in REFERENCES if name not in ("pooled", "alone")]
    found = [
        compare(real_study(name, folder), out=out and out / name, references=libraries, seeds=seeds).metrics.assign(
            cohort=name
        )
        for name in _REAL
    ]
    for metric in ("harrell_c", "integrated_brier"):
        runs = _by_run(pd.concat(found), metric)
        ours, rows = runs["promise"], []
        for name in ("promise", *libraries):
            means = runs[name].mean()[ours.columns]
            ahead = "" if name == "promise" else _interval((ours - runs[name]).mean(axis=1))
            rows.append([name, *(f"{value:.3f}" for value in (*means, means.mean())), ahead])
        places = [f"{cohort} {landmark:g}" for cohort, landmark in ours.columns]
        title = f"{metric}, with an estimate in {ours.count().sum()} of {ours.size} test sets"
        print_table(title, ["Model", *places, "Mean", "PROMISE-AD less it"], rows)


@app.command()
def shuffled(folder: Path, seeds: int = 3) -> None:
    """Harrell's C when each patient is given another's outcome, before the table is read."""
    found = []
    for name, seed in ((name, seed) for name in _REAL for seed in range(seeds)):
        study = real_study(name, folder).with_settings(seed=seed)
        data, table = study.data, pd.read_csv(study.data.path)
        origin = table[data.origin] if data.origin else 0
        outcomes = table.assign(elapsed=table[data.time] - origin).groupby(data.patient).first()
        dealt = outcomes.sample(frac=1, random_state=seed).set_index(outcomes.index).loc[table[data.patient]]
        table[data.time], table[data.event] = dealt["elapsed"].to_numpy() + origin, dealt[data.event].to_numpy()
        found.append(compare(study, data=table).metrics.assign(cohort=name))
    runs = _by_run(pd.concat(found), "harrell_c")["promise"]
    rows = [(f"{cohort} {landmark:g}", _interval(own.dropna(), sign="")) for (cohort, landmark), own in runs.items()]
    print_table(
        "Shuffled outcomes", ["Cohort", "Harrell's C"], [*rows, ("Mean", _interval(runs.mean(axis=1), sign=""))]
    )


def _on_fresh_people(
    conversion: Conversion, variants: list[Variant], people: int, fresh: int, seeds: int, folds: int, *, scans: bool
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The figures of the true risk, and of the variants."""
    base, made = adnimerge_study(conversion, scans=scans), partial(adnimerge_cohort, only=conversion, scans=scans)
    others = made(fresh, FRESH_SEED)
    found = on_fresh_patients(base, variants, partial(made, people), others, seeds, folds)
    return figures_of(base, others, others.records(base)), found


@app.command()
def truth(people: int = 5000, fresh: int = 20_000, seeds: int = 3, folds: int = FOLDS) -> None:
    """`people` for each conversion, of whom three quarters train. The truth knows what no column shows."""
    for conversion, title in TITLES.items():
        known, found = _on_fresh_people(conversion, [Variant("promise")], people, fresh, seeds, folds, scans=False)
        found = pd.concat([known.assign(variant="truth"), found])
        figures = found.groupby(["metric", "variant", "landmark", "horizon"])["value"].agg(["mean", "min", "max"])
        true, auc = figures.loc["auc", "truth"]["mean"], figures.loc["auc", "promise"]
        error, floor = figures.loc["calibration_error", "promise"], figures.loc["calibration_error", "truth"]["mean"]
        columns = {
            "True AUC": true,
            "AUC": auc["mean"],
            "Gap": true - auc["mean"],
            "Worst gap": true - auc["min"],
            "Cal. error": error["mean"],
            "Worst": error["max"],
            "The truth's": floor,
        }
        table = pd.DataFrame(columns)
        rows = [(f"{at:g} + {ahead:g}", *row) for (at, ahead), row in table.iterrows()] + [("Mean", *table.mean())]
        print_table(title, ["Months", *columns], [(name, *(f"{value:.3f}" for value in row)) for name, *row in rows])


def _print_paired(title: str, true: pd.DataFrame, found: pd.DataFrame) -> None:
    print_paired(f"{title} (true AUC {true.groupby('metric')['value'].mean()['auc']:.3f})", found)


@app.command()
def joint(people: int = 2000, fresh: int = 20_000, seeds: int = 3, folds: int = FOLDS) -> None:
    """Atrophy shows only in the scans, and everything else only in the table."""
    variants = [input_variant(adnimerge_study(scans=True), name) for name in ("all", "table", "scans")]
    _print_paired("Scans and scores", *_on_fresh_people("mci-ad", variants, people, fresh, seeds, folds, scans=True))


@app.command()
def ablations(people: int = 5000, fresh: int = 20_000, seeds: int = 3, folds: int = 1) -> None:
    """One part taken out at a time."""
    variants = [whole := Variant("promise"), *ablations_of(adnimerge_study(), whole)]
    _print_paired("Ablations", *_on_fresh_people("mci-ad", variants, people, fresh, seeds, folds, scans=False))


if __name__ == "__main__":
    app()
