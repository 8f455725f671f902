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
    """Exit with 0 if the running node could answer. If not, say why, and exit with 1."""
    from surlon.service.monitoring import report_of
    from surlon_client.folder import SiteFolder

    report = report_of(SiteFolder.existing(folder).endpoints)
    typer.echo("\n".join(report.lines()) or "The node could answer for every approved study.")
    raise typer.Exit(1 if report.problems else 0)
