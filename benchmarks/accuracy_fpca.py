"""FPCA-Cox and LoFPCA-Cox on the set-up of the paper's Table 1. `--smoothness 0` gives plain principal components.

python -m benchmarks.accuracy_fpca --out DIR
"""

from pathlib import Path

import typer

from benchmarks.accuracy import STUDIES
from surlon_sim.comparison.running import compare
from surlon_sim.comparison.table_1 import FOLDS, Reproduction
from surlon_sim.comparison.truth import truth_variant
from surlon_sim.comparison.variants import Variant


def main(out: Path = typer.Option(), seeds: int = 10, smoothness: float | None = None) -> None:  # noqa: B008
    make, source = STUDIES["paper"]
    kinds = [
        Variant(kind, {"model": {"kind": kind, "smoothness": smoothness}}, pooled=True)
        for kind in ("fpca-cox", "lofpca-cox")
    ]
    Reproduction(compare(make(), [truth_variant(source), *kinds], out, data=source, seeds=seeds, folds=FOLDS)).print()


if __name__ == "__main__":
    typer.run(main)
