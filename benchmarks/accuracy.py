"""Accuracy on the synthetic studies, against their true risk.

python -m benchmarks.accuracy studies|skew STUDY --out DIR
"""

from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path

import typer

from surlon.study.schema import Study
from surlon_sim.cohorts.atrophy import atrophy_cohort, atrophy_study
from surlon_sim.cohorts.brains import VOLUME_SIZE
from surlon_sim.cohorts.lesion import lesion_cohort, lesion_study
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.cohorts.texture import texture_cohort, texture_study
from surlon_sim.comparison.running import compare
from surlon_sim.comparison.sources import SyntheticSource
from surlon_sim.comparison.truth import truth_variant
from surlon_sim.comparison.variants import Variant, crossed, model_variant
from surlon_sim.comparison.workers import cell_map

PATIENTS = 700
_VOLUMES = (("size", VOLUME_SIZE),)
STUDIES: dict[str, tuple[Callable[..., Study], SyntheticSource]] = {
    "paper": (paper_study, SyntheticSource(paper_cohort, PATIENTS)),
    "atrophy": (atrophy_study, SyntheticSource(atrophy_cohort, PATIENTS)),
    "texture": (texture_study, SyntheticSource(texture_cohort, PATIENTS)),
    "grain": (texture_study, SyntheticSource(texture_cohort, PATIENTS, (("grain", 1),))),
    "lesion": (lesion_study, SyntheticSource(lesion_cohort, 1500)),
    "atrophy-3d": (partial(atrophy_study, VOLUME_SIZE), SyntheticSource(atrophy_cohort, PATIENTS, _VOLUMES)),
    "texture-3d": (partial(texture_study, VOLUME_SIZE), SyntheticSource(texture_cohort, PATIENTS, _VOLUMES)),
}
_POOLED = Variant("", pooled=True)
"""`exact` training does not depend on the sites, and one site is the quickest."""


class Benchmark(StrEnum):
    STUDIES = "studies"
    SKEW = "skew"


def variants_of(benchmark: Benchmark, study: Study) -> Sequence[Variant]:
    if benchmark == Benchmark.SKEW:
        eight = Variant("", {"simulation": {"sites": 8}})
        splits = crossed(study, strategies=["exact", "fedavg"], partitions=["risk", "follow_up"])
        return [Variant("pooled", pooled=True), *(variant.joined(eight) for variant in splits)]
    others = [model_variant(name).joined(_POOLED) for name in ("cox", "paper", "cnn-lstm", "lofpca-cox", "fpca-cox")]
    return [Variant("default"), Variant("latest scan", pooled=True, latest_scan=True), *others]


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
    settings = make()
    variants = [variant for variant in variants_of(benchmark, settings) if not only or variant.name in only]
    variants.append(truth_variant(source))
    run = partial(compare, data=source, seeds=seeds, folds=folds, device=device, map_cells=cell_map(workers))
    run(settings, variants, out).print()


if __name__ == "__main__":
    typer.run(main)
