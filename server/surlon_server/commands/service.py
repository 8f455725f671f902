"""Running the coordinator's service, and watching it."""

import typer

from surlon.cli import command_app
from surlon_server.commands.options import Folder

app = command_app()


@app.command()
def start(folder: Folder) -> None:
    """Run the Flower SuperLink behind nginx. Stays in the foreground."""
    from surlon_server.supervisor import start_server

    start_server(folder)


@app.command()
def status(folder: Folder) -> None:
    """Show the service, the certificate, which sites are connected, and each run's progress."""
    from surlon_server.status import server_status

    typer.echo(server_status(folder))


@app.command()
def health(folder: Folder) -> None:
    """Exit with 0 if the running coordinator is ready for sites. If not, say why, and exit with 1."""
    from surlon.service.monitoring import report_of
    from surlon_server.folder import ServerFolder

    report = report_of(ServerFolder.existing(folder).endpoints)
    typer.echo("\n".join(report.lines()) or "The coordinator is ready for sites.")
    raise typer.Exit(1 if report.problems else 0)
