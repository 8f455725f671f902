"""Running the coordinator's service, and watching it."""

import typer

from surlon.cli import command_app
from surlon_server.commands.options import Folder

app = command_app()


@app.command()
def start(folder: Folder) -> None:
    """Run the service that the hospitals connect to.

    This starts Flower's SuperLink behind nginx, and stays in the foreground. Offer and run studies from a second
    terminal.
    """
    from surlon_server.supervisor import start_server

    start_server(folder)


@app.command()
def status(folder: Folder) -> None:
    """Show the service, the connected sites and the runs.

    This also shows when the certificate expires.
    """
    from surlon_server.status import server_status

    typer.echo(server_status(folder))


@app.command()
def health(folder: Folder) -> None:
    """Check that the running service is ready for sites.

    The exit code is 0 if it is. Otherwise the cause is printed, and the exit code is 1.
    """
    from surlon.service.monitoring import report_of
    from surlon_server.folder import ServerFolder

    report = report_of(ServerFolder.existing(folder).endpoints)
    typer.echo("\n".join(report.lines()) or "The coordinator is ready for sites.")
    raise typer.Exit(1 if report.problems else 0)
