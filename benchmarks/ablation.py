"""What each addition to SurLonFormer is worth, and which settings suit the comparison methods.

python -m benchmarks.ablation linear|network|models|tuning STUDY

STUDY is one of those in `accuracy`, or `table`: 400 people in ADNIMERGE's format, with no scans.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import typer

from benchmarks.accuracy import STUDIES
from benchmarks.fresh import FRESH_SEED, Cohort, figures_of, on_fresh_patients, print_paired
from surlon.estimation import penalty
from surlon.estimation.estimator import NetworkFit
from surlon.estimation.exact import ExactEstimator
from surlon.features.group import FeatureGroup
from surlon.features.groups.patches import PatchSummaries
from surlon.models.networks.pooling import ExtentPooling, PeakGrowth, PlacePooling
from surlon.study.training import TrainingSettings
from surlon_sim.cohorts.adnimerge import adnimerge_cohort, adnimerge_study
from surlon_sim.cohorts.synthetic import SyntheticCohort
from surlon_sim.comparison.truth import TRUTH, TrueRisk
from surlon_sim.comparison.variants import Variant

app = typer.Typer(add_completion=False)

Only = Annotated[list[str] | None, typer.Option(help="A row to run. By default all.")]

FIRST_TUNING_SEED = 100
"""Defaults are chosen on seeds from here on, and figures are reported on seeds from 0."""
_FRESH_PATIENTS = 2000

# Additions that have no setting are taken out by replacing the function that makes them.
_NO_NETWORK = ExactEstimator, "risk_score", lambda own, scaling: NetworkFit(own.linear_alone(scaling))
_WITHOUT: dict[str, tuple[Any, str, Any]] = {
    "screening": (PatchSummaries, "screen", FeatureGroup.screen),
    "drift": (PatchSummaries, "fit", lambda *_: {"drift": np.zeros(1)}),
    "slope components": (PatchSummaries, "slope_components", FeatureGroup.slope_components),
    "block scales": (penalty, "block_scale", lambda squares, *_: np.ones_like(squares)),
    "patch scales": (penalty, "patch_scale", lambda squares, *_: np.ones_like(squares)),
}
_POOLINGS = {"places": PlacePooling, "growth": PeakGrowth, "extent": ExtentPooling}
_TRIED: dict[str, list[tuple[str, float]]] = {
    "cnn-lstm": [
        *[("convolutions", 2), ("convolutions", 4), ("filters", 4), ("filters", 16)],
        *[("dropout", 0.4), ("learning_rate", 0.003)],
    ],
    "paper": [
        *[("width", 8), ("width", 64), ("vision_layers", 2), ("patches", 4), ("patches", 16)],
        *[("dropout", 0.4), ("learning_rate", 0.003), ("learning_rate", 0.03), ("patience", 100)],
    ],
}


class _Trial:
    def __init__(self, study: str, first_seed: int, seeds: int) -> None:
        made: Callable[[int, int], Cohort]
        if study == "table":
            self.study = adnimerge_study(seed=first_seed, model={"kind": "surlonformer"})
            made, patients = partial(adnimerge_cohort, only="mci-ad"), 400
        else:
            make, source = STUDIES[study]
            self.study = make(seed=first_seed)
            made, patients = partial(source.make, **dict(source.options)), source.patients
        self.seeds, self.fresh = seeds, made(_FRESH_PATIENTS, FRESH_SEED + first_seed)
        self.cohorts = {seed: made(patients, seed) for seed in range(first_seed, first_seed + seeds)}

    def run(self, variants: Sequence[Variant]) -> pd.DataFrame:
        return on_fresh_patients(self.study, variants, self.cohorts.__getitem__, self.fresh, self.seeds, folds=1)


def _pooled(name: str, training: dict[str, Any] | None = None, /, **model: Any) -> Variant:
    """`exact` training does not depend on the sites, and one site is the quickest."""
    return Variant(name, {"model": model, "training": training or {}}, pooled=True)


@app.command("linear")
def of_the_linear_score(study: str, first_seed: int = 0, seeds: int = 10, only: Only = None) -> None:
    """Without each addition in turn, and then with the `network`."""
    trial = _Trial(study, first_seed, seeds)
    without = [_pooled(f"no {name}", **{name: False}) for name in ("changes", "summaries") if not only or name in only]
    with patch.object(*_NO_NETWORK):
        found = [trial.run([_pooled("linear score"), *without])]
        for name, replacement in _WITHOUT.items():
            if not only or name in only:
                with patch.object(*replacement):
                    found.append(trial.run([_pooled(f"no {name}")]))
    if not only or "network" in only:
        found.append(trial.run([_pooled("with the network")]))
    print_paired(f"The linear score alone: {study}", pd.concat(found))


@app.command("network")
def of_the_network(study: str, first_seed: int = 0, seeds: int = 5, members: int = 1, only: Only = None) -> None:
    trial, alone = _Trial(study, first_seed, seeds), partial(_pooled, linear_path=False, members=members)
    settings = {"patch_statistics": False, "smoothness": 0, "visit_times": False, "changes": False}
    without = [alone(f"no {name}", **{name: off}) for name, off in settings.items() if not only or name in only]
    found = [trial.run([alone("network"), *without])]
    for name, pooling in _POOLINGS.items():
        if trial.study.scan_channels and (not only or name in only):
            with patch.object(pooling, "forward", lambda *_: 0):
                found.append(trial.run([alone(f"no {name}")]))
    print_paired(f"The network alone: {study}", pd.concat(found))


@app.command()
def models(study: str, first_seed: int = 0, seeds: int = 5, only: Only = None) -> None:
    """Each against the true risk, on a synthetic study of scans. The network trains over its four hospitals."""
    variants = [
        Variant("default"),
        Variant("network", {"model": {"linear_path": False}}),
        _pooled("cox", kind="cox"),
        _pooled("paper", preset="paper"),
        _pooled("paper+smoothness", preset="paper", smoothness=16),
        _pooled("paper+patch_statistics", preset="paper", patch_statistics=True),
    ]
    trial = _Trial(study, first_seed, seeds)
    assert isinstance(trial.fresh, SyntheticCohort)
    truth = figures_of(trial.study, TrueRisk(trial.fresh, trial.study.data.patient), trial.fresh.records(trial.study))
    found = [truth.assign(variant=TRUTH, seed=seed, fold=0, seconds=0) for seed in trial.cohorts]
    found.append(trial.run([variant for variant in variants if not only or variant.name in only]))
    print_paired(f"Against the true risk: {study}", pd.concat(found))


@app.command()
def tuning(study: str, kind: str, seeds: int = 3) -> None:
    """The defaults of a kind or of `paper`, then one setting changed at a time. Each fit chooses its own penalty."""
    model = {"preset": kind} if kind == "paper" else {"kind": kind}
    variants = [_pooled("default", **model)]
    if kind in _TRIED:
        for key, value in _TRIED[kind]:
            training, own = ({key: value}, {}) if key in TrainingSettings.model_fields else ({}, {key: value})
            variants.append(_pooled(f"{key} {value}", training, **model, **own))
    else:
        # With min_cell = 1, nothing limits the number of components.
        unlimited = Variant("", {"privacy": {"min_cell": 1}})
        variants += [_pooled(f"components {n}", kind=kind, components=n).joined(unlimited) for n in (16, 160, 400)]
    print_paired(f"{kind}: {study}", _Trial(study, FIRST_TUNING_SEED, seeds).run(variants))


if __name__ == "__main__":
    app()
