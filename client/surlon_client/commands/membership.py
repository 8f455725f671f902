"""Setting a site up, joining and leaving a federation, and renewing its keys."""

from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon.core.errors import UserError
from surlon_client.commands.options import Folder, Yes, asking

app = command_app()


@app.command()
def init(
    folder: Folder,
    name: Annotated[str, typer.Option(help="The name by which the coordinator and the other sites know this one.")],
    data: Annotated[Path, typer.Option(help="The site's visit table, or its BIDS folder.")],
    monitoring_listen: Annotated[str, typer.Option(help="The address for metrics and health checks.")] = "127.0.0.1",
) -> None:
    """Make a site's folder: site.toml, its private keys, and a public request.json."""
    from surlon_client.folder import init_site

    member = init_site(folder, name, data, monitoring_listen=monitoring_listen)
    typer.echo(f"Review the policy in {folder / 'site.toml'}, and send {folder / 'request.json'} to the coordinator.")
    typer.echo(f"Its fingerprint is {member.fingerprint}.")


@app.command()
def join(
    folder: Folder,
    federation: Annotated[Path, typer.Argument(help="The federation.json from the coordinator.")],
    yes: Yes = False,
) -> None:
    """Pin the coordinator's address and certificate authority, and the other sites' keys."""
    from surlon_client.folder import join as join_federation

    if not join_federation(folder, federation, asking("Is the fingerprint confirmed?", yes)):
        raise typer.Abort
    typer.echo(f"Joined. `surlon site test {folder}` tries the connection.")


@app.command()
def leave(folder: Folder, yes: Yes = False) -> None:
    """Withdraw every study, and stop connecting. The privacy ledger and the audit log stay."""
    from surlon_client import membership

    if not membership.leave(folder, asking("Leave the federation?", yes)):
        raise typer.Abort
    typer.echo("This site has left. Tell the coordinator, who runs `surlon server revoke`. Keep the folder.")


@app.command()
def renew_keys(folder: Folder) -> None:
    """Make new keys, and keep the name, the privacy ledger, the audit log and the approved studies."""
    from surlon_client import membership

    member = membership.renew_keys(folder)
    typer.echo(f"Send {folder / 'request.json'} to the coordinator, and join with the federation.json that comes back.")
    typer.echo(f"Its fingerprint is {member.fingerprint}.")
    typer.echo("Make a new backup: earlier ones hold only the old keys.")


@app.command()
def test(folder: Folder) -> None:
    """Try the connection: DNS, proxy, TLS, clock and enrolment."""
    from surlon_client.diagnosis import diagnose

    for finding in diagnose(folder):
        if not finding.passed:
            raise UserError(f"{finding.stage}: {finding.detail}")
        typer.echo(f"ok  {finding.stage}: {finding.detail}")
