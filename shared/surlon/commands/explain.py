from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon.commands.options import Device, Horizons, Landmark, ModelFolder, Patients, Table

app = command_app()


@app.command()
def explain(
    model: ModelFolder,
    table: Table,
    patient: Annotated[str, typer.Option(metavar="ID", help="The patient's id or, without ids, the row's number.")],
    out: Annotated[Path, typer.Option(help="A new folder for the page, the pictures and the tables.")],
    landmark: Landmark = None,
    horizons: Horizons = None,
    patients: Patients = None,
    detail: Annotated[int, typer.Option(help="Masked regions along each side of one of the model's patches.")] = 1,
    device: Device = "auto",
) -> None:
    """Show why a trained model gives one patient the risk that it does."""
    from surlon.core.terminal import console, progress_bars
    from surlon.explanation import explaining
    from surlon.explanation.folder import PAGE, outlook

    with progress_bars() as watch:
        found = explaining.explain(
            model,
            table,
            patient,
            out,
            landmark=landmark,  # type: ignore[arg-type]
            horizons=horizons,  # type: ignore[arg-type]
            patients=patients,
            detail=detail,
            device=device,
            watch=watch,
        )
    said = outlook(found)
    console().print("\n".join([said.headline, *said.findings, *said.cautions, f"Page: {out / PAGE}"]))
