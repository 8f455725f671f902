"""Predicted risks on real cohorts with a competing event or delayed entry, beside the observed ones.

python -m benchmarks.outcomes FOLDER

FOLDER holds r_survival/mgus2.csv and myeloma.csv, from R's survival package.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer
from lifelines import KaplanMeierFitter
from sksurv.nonparametric import cumulative_incidence_competing_risks

from surlon.core.terminal import print_table
from surlon.data.study_file import load_study
from surlon.study.schema import Study
from surlon_sim.simulation import simulate

_MODELS: dict[str, dict[str, Any]] = {
    "cox, min_cell = 1": {"model": {"kind": "cox"}, "privacy": {"min_cell": 1}},
    "cox": {"model": {"kind": "cox"}},
    "surlonformer": {},
    "promise": {"model": {"kind": "promise"}},
    "cnn-lstm": {"model": {"kind": "cnn-lstm"}},
}
_EPSILONS = (8, 3)


def mgus2(folder: Path) -> tuple[Study, pd.DataFrame]:
    """Progression to a plasma-cell malignancy, with death before it as the competing event."""
    data = {"patient": "id", "time": "etime", "event": "event", "time_unit": "months"}
    codes = {"event_values": ["pcm"], "censored_values": ["censor"], "competing_values": ["death"]}
    inputs = {"numeric": ["age", "hgb", "creat", "mspike"], "categorical": {"sex": ["F", "M"]}}
    study = {"data": data | codes | inputs, "prediction": {"landmarks": [0], "horizons": [60, 120, 240]}}
    return load_study(study), pd.read_csv(folder / "r_survival" / "mgus2.csv")


def myeloma(folder: Path) -> tuple[Study, pd.DataFrame]:
    """Death after the diagnosis, of patients who may have been referred years later."""
    data = {"patient": "id", "entry": "entry", "time": "futime", "event": "death", "time_unit": "days"}
    study = {"data": data | {"numeric": ["year"]}, "prediction": {"landmarks": [0], "horizons": [365, 1095, 1825]}}
    return load_study(study), pd.read_csv(folder / "r_survival" / "myeloma.csv")


def _mean_risks(study: Study, table: pd.DataFrame) -> np.ndarray:
    """(2, horizons) of the event and of the competing event. Everyone trains, at four sites."""
    rows = simulate(study.with_settings(evaluation={"test_fraction": 0}), data=table).model.predict(table)
    return rows.groupby("horizon")[["risk", "competing_risk"]].mean().to_numpy().T


def _compare(title: str, study: Study, table: pd.DataFrame, observed: np.ndarray, repeats: int, **naive: Any) -> None:
    def cells(risks: np.ndarray) -> list[str]:
        return [", ".join(f"{value:.4f}" for value in cause) for cause in risks[: len(observed)]]

    rows = [["observed", *cells(observed)]]
    rows += [[name, *cells(_mean_risks(study.with_settings(**each), table))] for name, each in _MODELS.items()]
    ignoring = study.with_settings(data=naive, model={"kind": "cox"})
    rows.append(["cox, ignoring it", *cells(_mean_risks(ignoring, table))])
    for epsilon in _EPSILONS:
        private = study.with_settings(
            model={"kind": "cox"}, privacy={"epsilon": epsilon, "expected_patients": len(table)}
        )
        draws = np.array([_mean_risks(private, table) for _ in range(repeats)])
        rows += [
            [f"cox, ε = {epsilon}", *cells(draws.mean(0))],
            ["its SD over the noise", *cells(draws.std(0, ddof=1))],
        ]
    print_table(title, ["Mean risk", "Event", "Competing event"][: 1 + len(observed)], rows)


def main(folder: Path, repeats: int = 5) -> None:
    study, table = mgus2(folder)
    times, curves = cumulative_incidence_competing_risks(
        table["event"].map({"censor": 0, "pcm": 1, "death": 2}).to_numpy(), table["etime"].to_numpy()
    )
    observed = curves[1:, np.searchsorted(times, study.prediction.horizons, side="right") - 1]
    as_censored = {"competing_values": [], "censored_values": ["censor", "death"]}
    _compare("mgus2, at 5, 10 and 20 years", study, table, observed, repeats, **as_censored)

    study, table = myeloma(folder)
    followed = table.query("entry < futime")
    fitted = KaplanMeierFitter().fit(followed["futime"], followed["death"], entry=followed["entry"])
    observed = 1 - fitted.predict(list(study.prediction.horizons)).to_numpy()[None]
    _compare("myeloma, at 1, 3 and 5 years", study, table, observed, repeats, entry=None)


if __name__ == "__main__":
    typer.run(main)
