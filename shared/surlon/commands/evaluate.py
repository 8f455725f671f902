from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon.commands.options import Device, ModelFolder, Patients, Recalibrate, Table

app = command_app()


@app.command()
def evaluate(
    model: ModelFolder,
    table: Table,
    out: Annotated[Path, typer.Option(help="A new folder for metrics.csv and report.html.")],
    recalibrate: Recalibrate = False,
    patients: Patients = None,
    local: Annotated[
        Path | None, typer.Option(help="A TOML file that maps this table's names, codes and units to the study's.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Test a trained model on new patients whose outcomes are known."""
    from surlon.api import evaluation as validation
    from surlon.core.terminal import console, progress_bars
    from surlon.reports.closing import print_summary

    with progress_bars() as watch:
        found = validation.evaluate(
            model, table, out, patients=patients, local=local, recalibrate=recalibrate, device=device, watch=watch
        )
    for note in found.reading_notes:
        console().print(note)
    print_summary(found.summary)
    console().print(
        f"Report: {out / 'report.html'}" + (f"\nRecalibrated model: {out / 'model'}" if recalibrate else "")
    )
