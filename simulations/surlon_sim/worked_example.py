"""PROMISE-AD's worked example: both conversions, on made-up people in the format of ADNIMERGE.csv."""

from pathlib import Path

import pandas as pd

from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.roles import Selection
from surlon.data.study_file import load_study
from surlon_server.run_folder import claim
from surlon_sim.cohorts.adnimerge import TITLES, adnimerge_cohort
from surlon_sim.comparison.forecasters import evaluate_forecaster
from surlon_sim.simulation import simulate


def adnimerge_example(
    out: Path | str, *, people: int = 4000, device: str = "auto", watch: Watcher = unwatched
) -> pd.DataFrame:
    """Write the table, both studies and their runs to `out`. Returns held-out figures at the first landmark."""
    folder, cohort, rows = Path(out), adnimerge_cohort(people), []
    claim(folder)
    cohort.write(folder)
    for conversion, title in TITLES.items():
        study = load_study(folder / f"{conversion}.toml")
        records = read_records(study, watch=watch)
        found = simulate(study, folder / conversion, data=records, device=device, watch=watch).summary.evaluation
        assert found is not None
        test = records.take(Selection(role="test").mask(records, study).nonzero()[0])
        truth, landmark = evaluate_forecaster(study, cohort, test), study.prediction.landmarks[0]
        for horizon in study.prediction.horizons:
            wanted = ((found, "auc"), (truth, "auc"), (found, "auprc"), (found, "brier"))
            estimates = (of.find(metric, landmark, horizon) for of, metric in wanted)  # type: ignore[arg-type]
            rows.append([title, horizon / 12, *(estimate and estimate.value for estimate in estimates)])
    return pd.DataFrame(rows, columns=["conversion", "years", "auc", "true_auc", "auprc", "brier"])
