"""Accuracy on the synthetic studies, against their true risk.

python -m surlon_sim.benchmarks.accuracy studies|skew|ablation|tuning STUDY --out DIR
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import typer

from surlon.cohort.records import Records
from surlon.cohort.roles import Selection
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study
from surlon_server.training import fit, linear, scaling
from surlon_server.training.network import NetworkFit
from surlon_sim.cohorts.atrophy import atrophy_cohort, atrophy_study
from surlon_sim.cohorts.brains import VOLUME_SIZE
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.cohorts.texture import texture_cohort, texture_study
from surlon_sim.comparison.running import compare
from surlon_sim.comparison.sources import SyntheticSource
from surlon_sim.comparison.truth import truth_variant
from surlon_sim.comparison.variants import Variant, crossed, model_variant
from surlon_sim.comparison.workers import cell_map
from surlon_sim.subsets import train_on

PATIENTS = 700
FIRST_TUNING_SEED = 100
"""Defaults are chosen on seeds from here on, and figures are reported on seeds from 0."""

_VOLUMES = (("size", VOLUME_SIZE),)
STUDIES: dict[str, tuple[Callable[..., Study], SyntheticSource]] = {
    "paper": (paper_study, SyntheticSource(paper_cohort, PATIENTS)),
    "atrophy": (atrophy_study, SyntheticSource(atrophy_cohort, PATIENTS)),
    "texture": (texture_study, SyntheticSource(texture_cohort, PATIENTS)),
    "grain": (texture_study, SyntheticSource(texture_cohort, PATIENTS, (("grain", 1),))),
    "atrophy-3d": (partial(atrophy_study, VOLUME_SIZE), SyntheticSource(atrophy_cohort, PATIENTS, _VOLUMES)),
    "texture-3d": (partial(texture_study, VOLUME_SIZE), SyntheticSource(texture_cohort, PATIENTS, _VOLUMES)),
}
_POOLED = Variant("", pooled=True)
"""`exact` training does not depend on the sites, and one site is the quickest."""

# Additions that have no setting are taken out by replacing the function that makes them.
_NO_NETWORK = fit, "fit_network", lambda job, predictor, *_: NetworkFit(predictor, {}, {}, None)
_LINEAR_WITHOUT: dict[str, tuple[Any, str, Any]] = {
    "drift": (scaling, "_drift", lambda *_: None),
    "group relevance": (linear, "relevance", lambda gradients, groups: np.ones((len(gradients) + 1, len(groups)))),
    "patch relevance": (linear, "patch_relevance", lambda _, by_group, __: np.ones_like(by_group)),
    "stretch": (linear, "_STRETCHES", (1,)),
}


class Benchmark(StrEnum):
    STUDIES = "studies"
    SKEW = "skew"
    ABLATION = "ablation"
    TUNING = "tuning"


@dataclass(frozen=True)
class _LinearScore:
    without: str | None
    device: str

    def __call__(self, study: Study, training: Records) -> FittedModel:
        with patch.object(*_NO_NETWORK), patch.object(*_LINEAR_WITHOUT.get(self.without or "", _NO_NETWORK)):
            return train_on(study, {"pooled": training}, Selection(role="all"), device=self.device).model


def _model(name: str, **keys: Any) -> Variant:
    return Variant(name, {"model": keys}, pooled=True)


def _ablation(device: str) -> list[Variant]:
    """Each addition is taken out of the whole, and out of the half that it belongs to."""
    additions = {"smoothness": 0, "visit_times": False, "changes": False}
    return [
        _model("default"),
        *(_model(f"no {name}", **{name: off}) for name, off in additions.items()),
        _model("network alone", linear_path=False),
        *(_model(f"network alone, no {name}", linear_path=False, **{name: off}) for name, off in additions.items()),
        Variant("linear alone", fit=_LinearScore(None, device)),
        *(Variant(f"linear alone, no {name}", fit=_LinearScore(name, device)) for name in _LINEAR_WITHOUT),
    ]


def _tuning() -> list[Variant]:
    shapes = (3, 4), (2, 4), (4, 4), (3, 8), (4, 16)
    networks = [
        _model(f"cnn-lstm {n} × {width}", kind="cnn-lstm", convolutions=n, filters=width) for n, width in shapes
    ]
    networks += [
        networks[0].joined(_model("dropout 0.4", dropout=0.4)),
        networks[0].joined(Variant("rate 0.003", {"training": {"learning_rate": 0.003}})),
    ]
    # With min_cell = 1, nothing limits the number of components.
    components = [
        _model(f"{kind} {count}", kind=kind, components=count).joined(Variant("", {"privacy": {"min_cell": 1}}))
        for kind in ("fpca-cox", "lofpca-cox")
        for count in (16, 48, 160)
    ]
    return networks + components


def variants_of(benchmark: Benchmark, study: Study, device: str) -> Sequence[Variant]:
    if benchmark == Benchmark.SKEW:
        eight = Variant("", {"simulation": {"sites": 8}})
        splits = crossed(study, strategies=["exact", "fedavg"], partitions=["risk", "follow_up"])
        return [_model("pooled"), *(variant.joined(eight) for variant in splits)]
    if benchmark == Benchmark.STUDIES:
        others = [model_variant(name).joined(_POOLED) for name in ("paper", "cnn-lstm", "lofpca-cox", "fpca-cox")]
        return [Variant("default"), Variant("latest scan", pooled=True, latest_scan=True), *others]
    return _ablation(device) if benchmark == Benchmark.ABLATION else _tuning()


def main(
    benchmark: Benchmark,
    study: str = typer.Argument(help=", ".join(STUDIES)),
    out: Path = typer.Option(),  # noqa: B008
    seeds: int = 10,
    only: list[str] = typer.Option([], help="A variant to run. By default all."),  # noqa: B008
    folds: int = 4,
    workers: int = 1,
    device: str = "cpu",
) -> None:
    make, source = STUDIES[study]
    settings = make(seed=FIRST_TUNING_SEED if benchmark == Benchmark.TUNING else 0)
    variants = [variant for variant in variants_of(benchmark, settings, device) if not only or variant.name in only]
    variants.append(truth_variant(source))
    run = partial(compare, data=source, seeds=seeds, folds=folds, device=device, map_cells=cell_map(workers))
    run(settings, variants, out).print()


if __name__ == "__main__":
    typer.run(main)
