"""Accuracy on real pictures with made-up outcomes, beside plain intensities, pooled ridge Cox and the true risk.

python -m benchmarks.pictures accuracy --out DIR --data REAL_DATA [--encoder facebook/dinov2-small]
python -m benchmarks.pictures speed --out DIR [--encoder facebook/dinov2-small]
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer
from PIL import Image
from scipy.stats import norm, rankdata
from sksurv.linear_model import CoxnetSurvivalAnalysis
from sksurv.util import Surv

import surlon
from benchmarks.picture_cohorts import COHORTS, PATIENTS, write_cohort
from surlon.core.arrays import Flags, Floats
from surlon.data.scans.descriptors import prepare_picture
from surlon.data.scans.texture import statistics
from surlon.study.schema import Study
from surlon_sim import simulate

app = typer.Typer(pretty_exceptions_enable=False)
_EFFECT, _TEST_DRAWS = 1.2, 50
_PENALTIES = np.geomspace(30, 0.01, 12)


def study_of(**tables: Any) -> Study:
    data = {"patient": "id", "time": "time", "event": "event", "time_unit": "months", "image": "picture"}
    prediction = {"landmarks": [0], "horizons": [24]}
    return surlon.load_study(
        {"data": data | {"site": "site"}, "prediction": prediction, "evaluation": {"test_fraction": 0}} | tables
    )


def outcomes(risk: Floats, rng: np.random.Generator) -> tuple[Floats, Flags]:
    """About half of the patients have the event."""
    onset, leaving = rng.exponential(36 * np.exp(-risk)), rng.uniform(1, 75, len(risk))
    return np.minimum(onset, leaving), onset <= leaving


def concordance(scores: Floats, risk: Floats) -> float:
    """Harrell's C over many draws of the test patients' outcomes, so that their luck plays no part."""
    rng, comparable = np.random.default_rng(0), np.zeros((len(risk), len(risk)))
    for end, event in (outcomes(risk, rng) for _ in range(_TEST_DRAWS)):
        comparable += (end[:, None] < end) * event[:, None]
    return float((comparable * (1 + np.sign(scores[:, None] - scores))).sum() / 2 / comparable.sum())


def best_ridge(features: Floats, table: pd.DataFrame, risk: Floats, test: Flags) -> float:
    """With the penalty that is best on the test patients, which no method could know."""
    features = features[:, features[~test].std(0) > 1e-6]
    features = (features - features[~test].mean(0)) / features[~test].std(0)
    # Ridge does not change under a rotation, and uncorrelated columns converge far sooner.
    features = features @ np.linalg.svd(features[~test], full_matrices=False)[2].T
    ridge = CoxnetSurvivalAnalysis(alphas=_PENALTIES, l1_ratio=1e-6)
    ridge.fit(features[~test], Surv.from_dataframe("event", "time", table[~test]))
    return max(concordance(scores, risk[test]) for scores in (features[test] @ ridge.coef_).T)


def risks(cohort: pd.DataFrame) -> Iterator[tuple[str, Floats]]:
    for name in cohort.columns[3:]:
        yield name, _EFFECT * norm.ppf(rankdata(cohort[name]) / (len(cohort) + 1))


def split(cohort: pd.DataFrame, risk: Floats, seed: int) -> tuple[pd.DataFrame, Flags]:
    """The table with outcomes, and which quarter of it is held out."""
    rng = np.random.default_rng(seed)
    end, event = outcomes(risk, rng)
    return cohort.assign(time=end, event=event), rng.permutation(PATIENTS) < PATIENTS // 4


def trained(study: Study, table: pd.DataFrame, risk: Floats, test: Flags) -> float:
    scores = simulate(study, data=table[~test]).model.predict(table[test])
    by_id = scores.set_index(scores.columns[0])["risk_score"]
    return concordance(by_id[table["id"][test].astype(str)].to_numpy(), risk[test])


def descriptors_of(study: Study, table: pd.DataFrame) -> Floats:
    records = surlon.read_records(study, table)
    assert records.descriptors is not None
    return records.descriptors[records.scan_index][np.argsort(records.patients.astype(int))].astype(np.float64)


@app.command()
def accuracy(
    out: Path = typer.Option(),  # noqa: B008
    data: Path = typer.Option(help="The folder that holds covid_cxr_longitudinal."),  # noqa: B008
    encoder: str | None = None,
    seeds: int = 3,
    sites: bool = typer.Option(False, help="Train at the 39 sites, which takes five times as long as at one."),
) -> None:
    studies = {"default": study_of(), "intensity": study_of(scans={"method": "intensity"})}
    if encoder:
        studies = {"default": study_of(scans={"encoder": encoder})}
    rows = []
    for name in COHORTS:
        cohort = write_cohort(name, out / name, data)
        cohort = cohort if sites else cohort.assign(site="all")
        for what, risk in risks(cohort):
            for seed in range(seeds):
                table, test = split(cohort, risk, seed)
                features = descriptors_of(studies["default"], table)[:, len(statistics()) * bool(encoder) :]
                rows.append(
                    {"cohort": name, "risk": what, "true": concordance(risk[test], risk[test])}
                    | {"pooled ridge": best_ridge(features, table, risk, test)}
                    | {label: trained(study, table, risk, test) for label, study in studies.items()}
                )
    print(pd.DataFrame(rows).groupby(["cohort", "risk"], sort=False).mean().round(3).to_string())


@app.command()
def speed(out: Path = typer.Option(), encoder: str | None = None) -> None:  # noqa: B008
    settings = study_of(scans={"method": "pictures", "encoder": encoder}).scans
    tiles = np.array([Image.open(path) for path in write_cohort("tissue", out / "tissue", out)["picture"][:484]])
    mosaic = np.vstack([np.hstack(list(row)) for row in np.split(tiles, 22)])
    for side in (256, 512, 1024, 4096):
        Image.fromarray(mosaic[:side, :side]).save(path := out / "timed.jpg", quality=90)
        seconds = []
        for _ in range(7):
            start = time.process_time()
            prepare_picture(str(path), settings)
            seconds.append(time.process_time() - start)
        print(f"{side} × {side}: {1000 * np.median(seconds):.0f} ms of one core")


if __name__ == "__main__":
    app()
