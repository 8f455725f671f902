"""Death within a year of an intensive care stay, from its first 48 hours. Each type of unit is a site.

python -m benchmarks.icu report|development FOLDER

FOLDER holds physionet2012/visits.csv: the PhysioNet Challenge 2012 (Silva et al. 2012, ODC-By) in bins of four hours.
`report` trains on sets a and b, and scores set c. `development` never reads set c: it holds out a quarter of the rest.
"""

from pathlib import Path
from time import process_time
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from lifelines import CoxPHFitter

from benchmarks.tables import Purpose
from surlon import read_records
from surlon.core.terminal import print_table
from surlon.data.cohort.records import Records
from surlon.data.study_file import load_study
from surlon.estimation.estimator import NETWORK_SHARE
from surlon.models.predictor import Predictor
from surlon.study.schema import Study
from surlon_sim import simulate
from surlon_sim.estimator.concordance import concordance_index

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_LANDMARK, _QUARTERS = 2, 4
_ROLES = {"patient": "id", "visit_time": "day", "site": "ICUType", "split": "split", "time": "days", "event": "event"}


def icu_study(folder: Path, purpose: Purpose, seed: int) -> tuple[Study, Records]:
    table = pd.read_csv(folder / "physionet2012" / "visits.csv")
    table["day"] = table.pop("hour") / 24
    if purpose == Purpose.DEVELOPMENT:
        table = table[table["split"] == "train"]
        quarter = np.random.default_rng(100).permutation(table["id"].nunique()) % _QUARTERS
        table["split"] = np.where(quarter[table["id"].factorize(sort=True)[0]] == seed % _QUARTERS, "test", "train")
    data = _ROLES | {"time_unit": "days", "numeric": list(table.columns.drop(list(_ROLES.values())))}
    study = load_study({"seed": seed, "data": data, "prediction": {"landmarks": [_LANDMARK], "horizons": [28, 178]}})
    return study, read_records(study, table)


def figures(study: Study, predictor: Predictor, test: Records) -> tuple[float, float]:
    """Harrell's C, and the calibration slope: the score's coefficient in a Cox model of the test patients."""
    score = predictor.outputs(study, test, np.full(len(test), float(_LANDMARK)))[:, 0].numpy()
    time, event = test.outcome
    refit = CoxPHFitter().fit(pd.DataFrame({"score": score, "time": time, "event": event}), "time", "event")
    return concordance_index(event, time, score), refit.params_["score"]


@app.command()
def main(
    purpose: Purpose,
    folder: Path,
    kind: Annotated[list[str] | None, typer.Option(help="By default surlonformer and promise.")] = None,
    seeds: Annotated[int, typer.Option(help="In development, each of four holds out another quarter.")] = 1,
    summaries: bool = True,
) -> None:
    rows, first = [], 100 * (purpose == Purpose.DEVELOPMENT)
    for seed in range(first, first + seeds):
        study, records = icu_study(folder, purpose, seed)
        test = records.take(np.flatnonzero(records.at_risk(_LANDMARK) & np.asarray(records.held_out)))
        for name in kind or ("surlonformer", "promise"):
            began = process_time()
            run = simulate(study.with_settings(model={"kind": name, "summaries": summaries}), data=records)
            seconds, found = process_time() - began, figures(run.model.study, run.model.predictor, test)
            cells = *(f"{value:.4f}" for value in found), run.summary.chosen[NETWORK_SHARE], f"{seconds:.0f}"
            rows.append((name, str(seed), f"{len(test):,}", *cells))
    header = "Model", "Seed", "Test patients", "Harrell's C", "Calibration slope", "Network's share", "CPU seconds"
    print_table("PhysioNet 2012", header, rows)


if __name__ == "__main__":
    app()
