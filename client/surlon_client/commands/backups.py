"""Backing a site up, and restoring it."""

from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon_client.commands.options import Folder, Yes, asking

app = command_app()
File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup file.")]


@app.command(epilog=examples("surlon site backup site /backups/north.backup"))
def backup(
    folder: Folder,
    file: File,
    journal: Annotated[
        bool,
        typer.Option(
            help="Keep a journal beside the backup, so that a restore knows of later approvals, withdrawals and "
            "exclusions. Its disk must stay mounted."
        ),
    ] = True,
) -> None:
    """Back up the site to one file.

    The file holds the site's private keys, approvals, privacy ledger, audit log and results, and is not encrypted. The
    node may keep running.
    """
    from surlon_client.backup import back_up_site

    typer.echo(back_up_site(folder, file, journal=journal))


@app.command(epilog=examples("surlon site restore /backups/north.backup site"))
def restore(file: File, folder: Folder) -> None:
    """Restore the site from a backup.

    This makes a new folder, or replaces what is missing or damaged in the present one. Stop the node first. A restore
    never gives back privacy budget that was spent after the backup.
    """
    from surlon_client.restore import restore_site

    typer.echo(restore_site(file, folder))


@app.command(
    epilog=examples(
        "surlon site settle site --audit-log shipped.jsonl", "surlon site settle site --epsilon 6 --delta 1e-5"
    )
)
def settle(
    folder: Folder,
    audit_log: Annotated[
        Path | None, typer.Option(help="A complete copy of the site's audit log, such as your log server has.")
    ] = None,
    epsilon: Annotated[
        float | None,
        typer.Option(
            help="Without a log: the total ε of the private studies that began after the backup. Give 0 only if no "
            "private study was asked anything since."
        ),
    ] = None,
    delta: Annotated[float | None, typer.Option(help="The total δ of those studies.")] = None,
    yes: Yes = False,
) -> None:
    """Record the privacy budget that was spent after a backup.

    This is needed only if a restored site has lost its privacy ledger, and so cannot tell what it has spent since. Give
    either a copy of its audit log, or the amount.
    """
    from surlon_client.settling import settle_ledger

    if not settle_ledger(folder, asking("Is that so?", yes), audit_log=audit_log, epsilon=epsilon, delta=delta):
        raise typer.Abort
    typer.echo(f"The privacy ledger is settled. `surlon site status {folder}` shows the budget that is left.")
