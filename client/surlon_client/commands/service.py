"""Running a site's node, and watching it."""

import typer

from surlon.cli import command_app
from surlon_client.commands.options import Folder

app = command_app()


@app.command()
def start(folder: Folder) -> None:
    """Connect to the coordinator and answer for approved studies. Stays in the foreground."""
    from surlon_client.node import start_site

    start_site(folder)


@app.command()
def status(folder: Folder) -> None:
    """Show the connection, the approved studies, their runs and warnings, and the audit log's state."""
    from surlon_client.status import site_status

    typer.echo(site_status(folder))


@app.command()
def health(folder: Folder) -> None:
    """Exit with 0 if the running node is connected, and with 1 if not."""
    from surlon.service.monitoring import is_healthy
    from surlon_client.folder import SiteFolder

    raise typer.Exit(0 if is_healthy(SiteFolder.existing(folder).endpoints) else 1)
