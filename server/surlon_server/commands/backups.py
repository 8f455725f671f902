"""Backing the coordinator up, and restoring it."""

from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon_server.commands.options import Folder

app = command_app()
File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup.")]


@app.command()
def backup(folder: Folder, file: File) -> None:
    """Write the federation, its keys and the runs' checkpoints to one file. The service and runs may be running."""
    from surlon_server.backup import back_up_server

    typer.echo(back_up_server(folder, file))


@app.command()
def restore(file: File, folder: Folder) -> None:
    """Make or mend the coordinator's folder from a backup."""
    from surlon_server.backup import restore_server

    typer.echo(restore_server(file, folder))
