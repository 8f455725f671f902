from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Device, ModelFolder, Patients, Recalibrate, Table

app = command_app()


@app.command(epilog=examples("surlon evaluate run/model new.csv --out validation"))
def evaluate(
    model: ModelFolder,
    table: Table,
    out: Annotated[Path, typer.Option(help="A new folder for metrics.csv and report.html.")],
    recalibrate: Recalibrate = False,
    patients: Patients = None,
    local: Annotated[
        Path | None,
        typer.Option(help="A TOML file that translates this table's column names, codes and units into the study's."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Validate a trained model on patients with known outcomes.

    This is an external validation: the model predicts for every patient in the table, and the report gives its
    discrimination and calibration. The figures are exact and may rest on small groups, so read the report before you
    share it.
    """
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
