from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Device
from surlon_sim.commands.compare import Resumable, Workers, names_in

app = command_app()


@app.command(epilog=examples("surlon reproduce --out table-1 --runs 10 --workers 4"))
def reproduce(
    out: Resumable = Path("surlon-table-1"),
    runs: Annotated[
        int,
        typer.Option(min=1, help="How many cohorts to simulate, each with 4-fold cross-validation. The paper has 100."),
    ] = 10,
    models: Annotated[
        str, typer.Option(help="The models to run. By default: surlonformer, paper, cnn-lstm, lofpca-cox and fpca-cox.")
    ] = "",
    workers: Workers = None,
    device: Device = "auto",
) -> None:
    """Repeat the SurLonFormer paper's simulation study.

    This runs the paper's Table 1 with four simulated hospitals, and prints each figure beside the published one.
    """
    from surlon.core.terminal import console, progress_bars
    from surlon_sim.comparison import table_1
    from surlon_sim.comparison.workers import cell_map

    chosen, map_cells = names_in(models) or table_1.MODELS, cell_map(workers or 1)
    with progress_bars() as watch:
        found = table_1.reproduce(out, runs=runs, models=chosen, device=device, map_cells=map_cells, watch=watch)
    found.print()
    found.comparison.print()
    console().print(f"In {out}: table_1.csv, comparison.png, summary.csv, metrics.csv, runs.csv")
