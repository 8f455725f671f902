"""Setting a site up, joining and leaving a federation, and renewing its keys."""

from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.core.errors import UserError
from surlon_client.commands.options import Folder, Yes, asking

app = command_app()


@app.command(epilog=examples("surlon site init site --name north --data /data/visits.csv"))
def init(
    folder: Folder,
    name: Annotated[str, typer.Option(help="The name by which the coordinator and the other sites know this one.")],
    data: Annotated[
        Path, typer.Option(help="The hospital's table of visits, or its folder of scans in the BIDS layout.")
    ],
    monitoring_listen: Annotated[
        str, typer.Option(help="The local address on which to serve Prometheus metrics and health checks.")
    ] = "127.0.0.1",
) -> None:
    """Set up this hospital's folder.

    This writes site.toml, which says where the data are and what the site will agree to, and makes the site's private
    keys. It also writes request.json, which is public: send it to the coordinator to be enrolled.
    """
    from surlon_client.folder import init_site

    member = init_site(folder, name, data, monitoring_listen=monitoring_listen)
    typer.echo(f"Review the policy in {folder / 'site.toml'}, and send {folder / 'request.json'} to the coordinator.")
    typer.echo(f"Its fingerprint is {member.fingerprint}.")


@app.command(epilog=examples("surlon site join site federation.json"))
def join(
    folder: Folder,
    federation: Annotated[Path, typer.Argument(help="The federation.json from the coordinator.")],
    yes: Yes = False,
) -> None:
    """Join a federation, with the coordinator's federation.json.

    From then on the site trusts only the address, the certificate authority and the other sites' public keys in that
    file. Confirm the fingerprint that is shown by telephone, with the coordinator and with another hospital.
    """
    from surlon_client.membership import join as join_federation

    if not join_federation(folder, federation, asking("Is the fingerprint confirmed?", yes)):
        raise typer.Abort
    typer.echo(f"Joined. `surlon site test {folder}` tries the connection.")


@app.command()
def leave(folder: Folder, yes: Yes = False) -> None:
    """Leave the federation.

    This withdraws every study, and the site stops connecting. The audit log and the privacy ledger (the record of the
    privacy budget that has been spent) stay in the folder.
    """
    from surlon_client import membership

    if not membership.leave(folder, asking("Leave the federation?", yes)):
        raise typer.Abort
    typer.echo("This site has left. Tell the coordinator, who runs `surlon server revoke`. Keep the folder.")


@app.command()
def renew_keys(folder: Folder) -> None:
    """Replace this site's keys.

    The site keeps its name, its privacy ledger, its audit log and its approved studies. The coordinator must then enrol
    the new request.json.
    """
    from surlon_client import membership

    member = membership.renew_keys(folder)
    typer.echo(f"Send {folder / 'request.json'} to the coordinator, and join with the federation.json that comes back.")
    typer.echo(f"Its fingerprint is {member.fingerprint}.")
    typer.echo("Make a new backup: earlier ones hold only the old keys.")


@app.command()
def test(folder: Folder) -> None:
    """Test the connection to the coordinator.

    This tries DNS, the proxy, TLS, the clock and the site's enrolment in turn, and explains the first that fails.
    """
    from surlon_client.diagnosis import diagnose

    for finding in diagnose(folder):
        if not finding.passed:
            raise UserError(f"{finding.stage}: {finding.detail}")
        typer.echo(f"ok  {finding.stage}: {finding.detail}")
