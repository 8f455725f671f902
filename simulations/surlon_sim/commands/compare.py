from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Device, StudyFile
from surlon_sim.commands.options import Cluster, EngineName

app = command_app()

Resumable = Annotated[Path, typer.Option(help="A new folder for the results, or an earlier one to resume or add to.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="How many models to train at once. By default 1, or with Ray all that fit.")
]


def names_in(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


@app.command(
    epilog=examples(
        "surlon compare study.toml --out models --models surlonformer,cox",
        "surlon compare study.toml --out gain --references pooled,alone",
    )
)
def compare(
    study_file: StudyFile,
    out: Resumable,
    models: Annotated[
        str,
        typer.Option(
            help="The kinds of model, such as surlonformer,cox,promise. 'paper' is SurLonFormer as published."
        ),
    ] = "",
    strategies: Annotated[
        str, typer.Option(help="The training strategies: exact (the pooled likelihood), fedavg, fedprox or fedadam.")
    ] = "",
    inputs: Annotated[
        str,
        typer.Option(
            help="What the model is given: all, table (no scans), scans (no table) or latest-scan (the table and one "
            "scan)."
        ),
    ] = "",
    partitions: Annotated[
        str,
        typer.Option(
            help="How the simulated sites differ: random (by chance alone), size, risk, follow_up or scanner."
        ),
    ] = "",
    variants: Annotated[
        Path | None,
        typer.Option(
            help="A TOML file of further variants. Each of its tables names one, and lists its changes to the study."
        ),
    ] = None,
    ablations: Annotated[
        bool,
        typer.Option(
            "--ablations",
            help="Also train the first variant, which must be a promise model, without each of its parts in turn.",
        ),
    ] = False,
    references: Annotated[
        str,
        typer.Option(
            help="Models without a federation to compare with: pooled (all records in one place), alone (each site by "
            "itself), or the pooled lifelines-cox, forest, boosting, deepsurv or deephit. With -last, as in "
            "forest-last, those five see only each input's last value."
        ),
    ] = "",
    seeds: Annotated[
        int, typer.Option(min=1, help="How many times to repeat everything, with the study's seed and those after it.")
    ] = 1,
    folds: Annotated[
        int | None, typer.Option(help="The number of cross-validation folds. By default the study's, or else 4.")
    ] = None,
    leave_one_site_out: Annotated[
        bool,
        typer.Option(
            "--leave-one-site-out",
            help="Test on each site in turn, with models that the other sites trained, instead of on folds.",
        ),
    ] = False,
    workers: Workers = None,
    device: Device = "auto",
    engine: EngineName = "in-process",
    cluster: Cluster = None,
) -> None:
    """Compare models and settings on the same test patients.

    Each variant of the study is trained with simulated hospitals. Separate the values of a list with commas: every
    combination is run, and each is compared with the first. A list that you leave out stays as the study has it.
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
