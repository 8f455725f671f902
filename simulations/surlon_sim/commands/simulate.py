from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Device, Evaluate, Recalibrate, StudyFile
from surlon_sim.commands.options import Cluster, EngineName

app = command_app()


@app.command(epilog=examples("surlon simulate study.toml --out run"))
def simulate(
    study_file: StudyFile,
    out: Annotated[Path, typer.Option(help="A new folder for the model, the metrics and the report.")],
    evaluate: Evaluate = None,
    recalibrate: Recalibrate = False,
    device: Device = "auto",
    engine: EngineName = "in-process",
    cluster: Cluster = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="With --engine ray: the largest number of processes to spread the sites over."),
    ] = None,
) -> None:
    """Train and test a model, with simulated hospitals.

    The study's patients are split into sites on this machine, by [data] site or else by [simulation]. The sites run the
    same code as real hospitals do. The results are a trained model, report.html, a model card and tables.
    """
    from surlon.commands.starting import importing_while_reading
    from surlon.core.terminal import console, print_table, progress_bars
    from surlon.data.cohort.reading import read_records
    from surlon.data.study_file import load_study
    from surlon_sim.scale_out.engine import chosen_ray

    chosen = chosen_ray(engine, cluster, workers) or engine
    study = load_study(study_file)
    with progress_bars() as watch:
        with importing_while_reading(study.data, "surlon_sim.simulation"):
            records = read_records(study, watch=watch)
        # Imported only now, so that a mistake in the study or the table is reported without waiting for torch.
        from surlon.reports.closing import print_summary
        from surlon_sim import simulation

        run = simulation.simulate(
            study,
            out,
            data=records,
            evaluate=evaluate,
            recalibrate=recalibrate,
            device=device,
            engine=chosen,
            watch=watch,
        )
    for note in records.notes:
        console().print(note)
    print_table("Cohort", run.summary.flow.header(), run.summary.flow.rows())
    print_summary(run.summary)
    console().print(f"In {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")
