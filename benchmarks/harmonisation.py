"""What harmonisation removes and what it keeps, on made-up hospitals.

python -m benchmarks.harmonisation scenarios|network|findings|combat

`combat` needs the neuroCombat package.
"""

from dataclasses import replace
from itertools import product
from unittest.mock import patch

import numpy as np
import pandas as pd
import typer
from lifelines.utils import concordance_index

from benchmarks.scanners import Hospitals, scanner_study
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import EVERYONE
from surlon.estimation import harmonisation
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.exact import ExactEstimator
from surlon.estimation.fit import fit_model
from surlon.estimation.job import Job
from surlon.features.design import Design
from surlon.features.workspace import Workspace
from surlon.questions.separable_loss import OnABaseline
from surlon.study.schema import Study

app = typer.Typer(add_completion=False)

LAYOUTS = {
    "3 × 35": (35,) * 3,
    "4 × 150": (150,) * 4,
    "39 of 1 to 102": tuple(round(102 * 0.868**rank) or 1 for rank in range(39)),
}
SCENARIOS = {
    "care + scanner": Hospitals((), care=0.8, scanner=1),
    "care + two makes": Hospitals((), care=0.8, scanner=1, confounded=True),
    "case mix": Hospitals((), signal=0.8, case_mix=0.8),
    "case mix + scanner": Hospitals((), signal=0.8, case_mix=0.8, scanner=1),
    "mostly case mix + scanner": Hospitals((), signal=0.35, case_mix=1, scanner=1),
    "signal + care + scanner": Hospitals((), signal=0.8, care=0.8, scanner=1),
    "signal + scanner": Hospitals((), signal=0.8, scanner=1),
}
_FRESH = 3000


def _job(site: Workspace) -> Job:
    """One workspace stands for all the sites: a scanner's terms are the same wherever they are computed."""
    return Job(site.study, site.ask, 1, Checkpoint(), lambda *_: None, EVERYONE)


def _on_fresh_patients(study: Study, hospitals: Hospitals) -> dict[str, float]:
    site = Workspace(study, hospitals.patients())
    model = fit_model(_job(site)).model.at_sites([site])
    fresh = hospitals.patients(1, _FRESH // sum(hospitals.sizes))
    known, unknown = (model.forecast(own, 0.0).score for own in (fresh, replace(fresh, site=None)))
    means = pd.Series(known).groupby(fresh.site).transform("mean")
    return {"C": _concordance(fresh, known), "C, no site": _concordance(fresh, unknown), "gap": means.std()}


def _concordance(records: Records, score: np.ndarray) -> float:
    return concordance_index(records.time, -score, records.event)


def _print(rows: list[dict[str, object]]) -> None:
    frame = pd.DataFrame(rows).groupby(["sites", "scenario", "method"], sort=False).mean()
    print(frame.unstack(sort=False).round(3).to_string(), flush=True)


@app.command()
def scenarios(seeds: int = 10, first_seed: int = 0, only: str = "") -> None:
    """Harrell's C with and without the site column, and the spread of the hospitals' mean scores."""
    study = scanner_study()
    for layout, sizes in LAYOUTS.items():
        rows: list[dict[str, object]] = []
        for name, scenario in SCENARIOS.items() if layout.startswith(only) else ():
            for seed in range(first_seed, first_seed + seeds):
                hospitals = replace(scenario, sizes=sizes, seed=seed)
                found = {"off": _on_fresh_patients(study.with_settings(scans={"harmonise": False}), hospitals)}
                with patch.object(harmonisation, "_case_mix_factor", return_value=0):
                    found["centred"] = _on_fresh_patients(study.with_settings(scans={"harmonise": True}), hospitals)
                found["on"] = _on_fresh_patients(study, hospitals)
                rows += [{"sites": layout, "scenario": name, "method": way, **own} for way, own in found.items()]
        if rows:
            _print(rows)


@app.command()
def network(seeds: int = 3, first_seed: int = 0) -> None:
    """A network where only care and scanners differ: without harmonisation, without its offsets, and with both."""
    kinds: dict[str, dict[str, object]] = {
        "surlonformer": {"model": {"kind": "surlonformer"}},
        "network alone": {"model": {"kind": "surlonformer", "linear_path": False, "smoothness": 0}},
    }
    rows: list[dict[str, object]] = []
    for name, tables in kinds.items():
        study = scanner_study(**tables, training={"max_steps": 60})
        for seed in range(first_seed, first_seed + seeds):
            hospitals = replace(SCENARIOS["care + scanner"], sizes=LAYOUTS["4 × 150"], seed=seed)
            found = {"off": _on_fresh_patients(study.with_settings(scans={"harmonise": False}), hospitals)}
            with patch.object(OnABaseline, "offsets", lambda question, site, score: 0 * score):
                found["no offsets"] = _on_fresh_patients(study, hospitals)
            found["on"] = _on_fresh_patients(study, hospitals)
            rows += [{"sites": "4 × 150", "scenario": name, "method": way, **own} for way, own in found.items()]
    _print(rows)


@app.command()
def findings(seeds: int = 100) -> None:
    """How often nothing is removed, all but case mix, or all of each site's difference."""
    found = []
    for (layout, sizes), (name, scenario) in product(
        LAYOUTS.items(), ({"alike": Hospitals((), 0.8)} | SCENARIOS).items()
    ):
        for seed in range(seeds):
            site = Workspace(scanner_study(), replace(scenario, sizes=sizes, seed=seed).patients())
            pooled = ExactEstimator(_job(site)).scaling().harmonisation
            found.append(
                (layout, name, "nothing" if pooled is None else "all but case mix" if pooled.kept.any() else "all")
            )
    print(pd.DataFrame(found, columns=["sites", "scenario", "removed"]).value_counts().unstack(fill_value=0))


@app.command()
def combat() -> None:
    """The effects that are removed, beside those of neuroCombat without covariates."""
    from neuroCombat import neuroCombat

    for layout, sizes in LAYOUTS.items():
        site = Workspace(scanner_study(), Hospitals(tuple(max(size, 2) for size in sizes), scanner=1).patients())
        scaling = ExactEstimator(_job(site)).scaling()
        raw, ours = (Design(site.study, own).of_rows(site) for own in (scaling.replace(harmonisation=None), scaling))
        sites = pd.DataFrame({"site": site.records.site})
        theirs = neuroCombat(raw.T, sites, "site")["data"].T
        # ComBat also rescales each site's spread, which leaves the means as they are.
        removed = [
            pd.DataFrame(raw - own).groupby(site.records.site).transform("mean").to_numpy().ravel()
            for own in (ours, theirs)
        ]
        print(f"{layout}: r = {np.corrcoef(*removed)[0, 1]:.4f}, slope {np.polyfit(removed[1], removed[0], 1)[0]:.3f}")


if __name__ == "__main__":
    app()
