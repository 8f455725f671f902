"""Backing a site up, and restoring it."""

from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon_client.commands.options import Folder, Yes, asking

app = command_app()
File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup.")]


@app.command()
def backup(
    folder: Folder,
    file: File,
    journal: Annotated[bool, typer.Option(help="Note later decisions in a file beside the backup.")] = True,
) -> None:
    """Write the site's keys, approvals, ledger, audit log and results to one file. The node may be running."""
    from surlon_client.backup import back_up_site

    typer.echo(back_up_site(folder, file, journal=journal))


@app.command()
def restore(file: File, folder: Folder) -> None:
    """Make or mend a site's folder from a backup. No spent budget comes back, and no mask is used twice."""
    from surlon_client.restore import restore_site

    typer.echo(restore_site(file, folder))


@app.command()
def settle(
    folder: Folder,
    audit_log: Annotated[Path | None, typer.Option(help="The site's audit log, from your log server.")] = None,
    epsilon: Annotated[
        float | None, typer.Option(help="Without a log: the ε charged since. 0 if no private study had any question.")
    ] = None,
    delta: Annotated[float | None, typer.Option(help="The δ charged since.")] = None,
    yes: Yes = False,
) -> None:
    """Tell a site that was restored without its ledger what it spent after the backup."""
    from surlon_client.settling import settle_ledger

    if not settle_ledger(folder, asking("Is that so?", yes), audit_log=audit_log, epsilon=epsilon, delta=delta):
        raise typer.Abort
    typer.echo(f"Settled. `surlon site status {folder}` shows what is left.")
