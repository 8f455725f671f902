from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon.commands.options import Device, StudyFile
from surlon_sim.commands.options import Cluster, EngineName

app = command_app()

Resumable = Annotated[Path, typer.Option(help="A new folder, or that of an earlier run to resume or extend.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="How many models to train at once. By default 1, or with Ray all that fit.")
]


def names_in(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


@app.command()
def compare(
    study_file: StudyFile,
    out: Resumable,
    models: Annotated[str, typer.Option(help="Kinds of model, or paper, such as surlonformer,paper,cox.")] = "",
    strategies: Annotated[str, typer.Option(help="Any of exact,fedavg,fedprox,fedadam.")] = "",
    inputs: Annotated[str, typer.Option(help="Any of all,table,scans,latest-scan.")] = "",
    partitions: Annotated[str, typer.Option(help="Any of random,size,risk,follow_up,scanner.")] = "",
    variants: Annotated[
        Path | None, typer.Option(help="A TOML file of more variants, as changes to the study.")
    ] = None,
    ablations: Annotated[
        bool, typer.Option("--ablations", help="Add the first variant, PROMISE-AD, without each of its parts in turn.")
    ] = False,
    references: Annotated[
        str,
        typer.Option(
            help="Any of pooled,alone: the first variant with no federation. And of lifelines-cox,forest,boosting,"
            "deepsurv,deephit, pooled; with -last, as in forest-last, they see only each input's last value."
        ),
    ] = "",
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds, counted from the study's.")] = 1,
    folds: Annotated[int | None, typer.Option(help="By default the study's, or else 4.")] = None,
    leave_one_site_out: Annotated[
        bool, typer.Option("--leave-one-site-out", help="Test on each site in turn, in place of folds.")
    ] = False,
    workers: Workers = None,
    device: Device = "auto",
    engine: EngineName = "in-process",
    cluster: Cluster = None,
) -> None:
    """Compare models, strategies and inputs on the same held-out patients, in simulation.

    Lists are separated by commas, and every combination is run. Differences are from the first.
    """
    from surlon.core.terminal import console, progress_bars
    from surlon.data.study_file import load_study
    from surlon_sim.scale_out.engine import RAY, chosen_ray

    chosen = chosen_ray(engine, cluster, workers if engine == RAY else None) or engine
    study = load_study(study_file)

    from surlon_sim.comparison import running
    from surlon_sim.comparison.ablations import ablations_of
    from surlon_sim.comparison.variants import crossed, read_variants
    from surlon_sim.comparison.workers import cell_map

    compared = crossed(study, *map(names_in, (models, strategies, inputs, partitions)))
    compared += ablations_of(study, compared[0]) if ablations else []
    with progress_bars() as watch:
        comparison = running.compare(
            study,
            compared + (read_variants(variants) if variants else []),
            out,
            references=names_in(references),
            seeds=seeds,
            folds=folds,
            leave_one_site_out=leave_one_site_out,
            device=device,
            engine=chosen,
            map_cells=cell_map(workers or 1),
            watch=watch,
        )
    comparison.print()
    console().print(f"In {out}: comparison.png, summary.csv, metrics.csv, runs.csv")
