from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Device, Horizons, Landmark, ModelFolder, Patients, Table

app = command_app()


@app.command(epilog=examples("surlon explain run/model visits.csv --patient 0412 --out explained"))
def explain(
    model: ModelFolder,
    table: Table,
    patient: Annotated[
        str, typer.Option(metavar="ID", help="The patient's id. In a table without ids, give the row's number, from 1.")
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the page, the pictures and the tables.")],
    landmark: Landmark = None,
    horizons: Horizons = None,
    patients: Patients = None,
    detail: Annotated[
        int,
        typer.Option(
            help="For scans: how fine the maps are. Each patch that the model reads is cut into this many parts along "
            "each side. Finer maps take longer."
        ),
    ] = 1,
    device: Device = "auto",
) -> None:
    """Show what lies behind one patient's predicted risk.

    This writes a page with the patient's outlook, how much each input raises or lowers the risk and, for scans, maps of
    the regions that the model responds to. With several landmarks, the last one is explained.
    """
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
