"""Backing the coordinator up, and restoring it."""

from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon_server.commands.options import Folder

app = command_app()
File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup file.")]


@app.command(epilog=examples("surlon server backup fed /backups/coordinator.backup"))
def backup(folder: Folder, file: File) -> None:
    """Back up the coordinator to one file.

    The file holds the federation, its private keys and the runs' checkpoints, and is not encrypted. The service and any
    runs may keep running.
    """
    from surlon_server.backup import back_up_server

    typer.echo(back_up_server(folder, file))


@app.command(epilog=examples("surlon server restore /backups/coordinator.backup fed"))
def restore(file: File, folder: Folder) -> None:
    """Restore the coordinator from a backup.

    This makes a new folder, or replaces what is missing or damaged in the present one. Stop the service and every run
    first.
    """
    from surlon_server.backup import restore_server

    typer.echo(restore_server(file, folder))
