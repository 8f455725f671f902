"""Default settings on real tables, beside tuned pooled models from other libraries, on the same folds.

python -m benchmarks.tables report|development FOLDER WORK

It needs `pip install SurvSet xgboost`. FOLDER holds fed_tcga_brca/, as in `benchmarks.real_tables`. WORK keeps the
references' results, so that a second run fits surlon alone. surlon's defaults were chosen on the development tables.
"""

import json
import warnings
from collections.abc import Iterator
from enum import StrEnum
from math import ceil
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import typer
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedKFold
from sksurv.util import Surv

from benchmarks.real_tables import tcga_study
from benchmarks.tables_references import REFERENCES, reference_scores
from surlon.core.arrays import Floats
from surlon.core.terminal import print_table
from surlon_sim import FederatedSurvival
from surlon_sim.estimator.concordance import concordance_index

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Purpose(StrEnum):
    REPORT = "report"
    DEVELOPMENT = "development"


TCGA = "fed_tcga_brca"
TABLES = {
    Purpose.REPORT: (
        *("veteran", "pbc", "whas500", "GBSG2", "colon", TCGA, "actg", "rott2", "nwtco", "flchain", "support2"),
    ),
    Purpose.DEVELOPMENT: (
        *("nki70", "stagec", "d.oropha.rec", "Melanoma", "hepatoCellular", "cancer", "mgus", "ova", "zinc"),
        *("phpl04K8a", "prostate", "cost", "follic", "vlbw", "uis", "dataOvarian1", "grace", "LeukSurv", "TRACE"),
        *("UnempDur", "smarto", "dataDIVAT3", "Framingham", "rhc", "Dialysis"),
    ),
}
_FIRST_SEED = {Purpose.REPORT: 0, Purpose.DEVELOPMENT: 100}
_LEAKS = {
    # Later outcomes and orders, and scores that were fitted to these patients' survival.
    "support2": ["fac_sfdm2", "fac_dnr", "num_surv2m", "num_surv6m", "num_sps"],
    "flchain": ["fac_chapter"],
    "mgus": ["num_pctime", "fac_pcdx"],
}
_FOLDS, _EVENTS_TO_SCORE = 5, 600


class Table(NamedTuple):
    inputs: pd.DataFrame
    time: Floats
    event: NDArray[np.bool_]

    def concordance(self, training: NDArray[np.bool_], scores: Floats) -> float:
        return concordance_index(self.event[~training], self.time[~training], scores)


def read_table(name: str, folder: Path) -> Table:
    if name == TCGA:
        study, rows = tcga_study(folder)
        inputs, time, event = rows[list(study.data.numeric)], rows["T"], rows["E"]
    else:
        from SurvSet.data import SurvLoader

        rows = SurvLoader().load_dataset(name)["df"]
        inputs = rows.filter(regex="^(num|fac)_").drop(columns=_LEAKS.get(name, []))
        inputs, time, event = inputs.loc[:, inputs.nunique() > 1], rows["time"], rows["event"]
        # R's NA is a signalling NaN, on which every sum warns.
        inputs = inputs.assign(**{key: own.where(own.notna()) for key, own in inputs.filter(regex="^num_").items()})
        # Numbered, because a study takes some spellings of a level for a gap, and the references would not.
        inputs = inputs.assign(
            **{key: pd.Categorical(own.factorize()[0]) for key, own in inputs.filter(regex="^fac_").items()}
        )
    # XGBoost marks censoring by the sign of the time, which 0 lacks.
    return Table(inputs, np.maximum(time.to_numpy(np.float64), time[time > 0].min() / 2), event.to_numpy(bool))


def splits(table: Table, first_seed: int, most_repeats: int) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """A seed and who trains. A table with few events is split several times."""
    for repeat in range(min(most_repeats, ceil(_EVENTS_TO_SCORE / table.event.sum()))):
        folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=first_seed + repeat)
        for fold, (_, test) in enumerate(folds.split(table.time, table.event)):
            yield first_seed + _FOLDS * repeat + fold, ~np.isin(np.arange(len(table.time)), test)


def of_references(table: Table, seed: int, training: NDArray[np.bool_], file: Path) -> list[float]:
    if not file.exists():
        found = {
            name: table.concordance(training, reference_scores(name, *table, training, seed)) for name in REFERENCES
        }
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(found))
    return [json.loads(file.read_text())[name] for name in REFERENCES]


def of_surlon(table: Table, seed: int, training: NDArray[np.bool_], kind: str) -> float:
    model = FederatedSurvival(kind, random_state=seed, device="cpu")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of columns that it leaves out.
        model.fit(table.inputs[training], Surv.from_arrays(table.event[training], table.time[training]))
    return table.concordance(training, model.predict(table.inputs[~training]))


@app.command()
def main(
    purpose: Purpose,
    folder: Path,
    work: Path,
    only: Annotated[list[str] | None, typer.Option(help="A table's name, if not all.")] = None,
    kind: Annotated[str, typer.Option(help='surlon\'s model, or "" to fit the references alone.')] = "surlonformer",
    repeats: Annotated[int, typer.Option(help="The most splits into five folds.")] = 4,
) -> None:
    """Harrell's C, as the mean over the folds. The standard error is that of the folds' paired differences."""
    rows, means = [], []
    for name in only or TABLES[purpose]:
        table = read_table(name, folder)
        found = np.array(
            [
                [
                    *of_references(table, seed, training, work / name / f"{seed}.json"),
                    of_surlon(table, seed, training, kind) if kind else np.nan,
                ]
                for seed, training in splits(table, _FIRST_SEED[purpose], repeats)
            ]
        )
        means.append(found.mean(0))
        lead = found[:, -1] - found[:, means[-1][:-1].argmax()]
        sizes = f"{len(table.time):,}", f"{table.event.sum():,}", str(table.inputs.shape[1]), str(len(found))
        error = lead.std(ddof=1) / len(lead) ** 0.5
        rows.append((name, *sizes, *(f"{mean:.3f}" for mean in means[-1]), f"{lead.mean():+.3f} ± {error:.3f}"))
        typer.echo("  ".join(rows[-1]), err=True)
    rows.append(("Mean", *[""] * 4, *(f"{mean:.3f}" for mean in np.mean(means, axis=0)), ""))
    header = "Table", "Patients", "Events", "Inputs", "Folds", *REFERENCES, "surlon", "Against the best"
    print_table("Harrell's C on held-out patients", header, rows)


if __name__ == "__main__":
    app()
