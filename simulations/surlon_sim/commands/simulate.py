from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon.commands.options import Device, Evaluate, Recalibrate, StudyFile
from surlon_sim.commands.options import Cluster, EngineName

app = command_app()


@app.command()
def simulate(
    study_file: StudyFile,
    out: Annotated[Path, typer.Option(help="A new folder for the model, the metrics and the report.")],
    evaluate: Evaluate = None,
    recalibrate: Recalibrate = False,
    device: Device = "auto",
    engine: EngineName = "in-process",
    cluster: Cluster = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="The most processes that Ray shares the sites among.")
    ] = None,
) -> None:
    """Train and evaluate a study on a simulated federation."""
    from surlon.core.terminal import console, print_table, progress_bars
    from surlon.data.cohort.reading import read_records
    from surlon.data.study_file import load_study
    from surlon_sim.scale_out.engine import chosen_ray

    chosen = chosen_ray(engine, cluster, workers) or engine
    study = load_study(study_file)
    with progress_bars() as watch:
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
