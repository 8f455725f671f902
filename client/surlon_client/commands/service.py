"""Running a site's node, and watching it."""

import typer

from surlon.cli import command_app
from surlon_client.commands.options import Folder

app = command_app()


@app.command()
def start(folder: Folder) -> None:
    """Run the site's service, which is called its node.

    The node connects outward to the coordinator, and answers for the approved studies. It stays in the foreground, and
    may be stopped at any moment: a study waits until it is back.
    """
    from surlon_client.node import start_site

    start_site(folder)


@app.command()
def status(folder: Folder) -> None:
    """Show the site's connection, studies and privacy budget.

    This also shows each study's runs and warnings, and checks that the audit log is intact.
    """
    from surlon_client.status import site_status

    typer.echo(site_status(folder))


@app.command()
def health(folder: Folder) -> None:
    """Check that the running node is able to answer.

    The exit code is 0 if it is. Otherwise the cause is printed, and the exit code is 1.
    """
    from surlon.service.monitoring import report_of
    from surlon_client.folder import SiteFolder

    report = report_of(SiteFolder.existing(folder).endpoints)
    typer.echo("\n".join(report.lines()) or "The node could answer for every approved study.")
    raise typer.Exit(1 if report.problems else 0)
