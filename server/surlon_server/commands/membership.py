"""Setting a coordinator up, and who may connect to it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from surlon.cli import command_app
from surlon.core.errors import UserError
from surlon_server.commands.options import Folder

if TYPE_CHECKING:
    from surlon.protocol.roster import FederationFile
    from surlon_server.enrolment import OwnCertificate

app = command_app()

Certificate = Annotated[Path | None, typer.Option(help="The institution's PEM certificate, with its intermediates.")]
Key = Annotated[Path | None, typer.Option(help="That certificate's unencrypted PEM key.")]
Root = Annotated[Path | None, typer.Option(help="The PEM root that signed it. The sites will trust only this.")]


def _own(certificate: Path | None, key: Path | None, ca: Path | None) -> "OwnCertificate | None":
    from surlon_server.enrolment import OwnCertificate

    if certificate and key and ca:
        return OwnCertificate(certificate, key, ca)
    if certificate or key or ca:
        raise UserError("Give --certificate, --key and --ca together, or none of them.")
    return None


def _announce(folder: Path, federation: "FederationFile") -> None:
    for site in federation.sites:
        typer.echo(f"  {site.fingerprint}  {site.name}")
    typer.echo(f"Send {folder / 'federation.json'} to the sites, for `surlon site join`.")
    typer.echo(f"Tell them its fingerprint by another channel: {federation.fingerprint}")


@app.command()
def init(
    folder: Folder,
    host: Annotated[str, typer.Option(help="The DNS name or IP address at which the sites reach this machine.")],
    port: Annotated[int, typer.Option(help="The one TCP port that the sites connect to.")] = 8443,
    listen: Annotated[str | None, typer.Option(help="The address to listen on. By default, what --host needs.")] = None,
    monitoring_listen: Annotated[str, typer.Option(help="The address for metrics and health checks.")] = "127.0.0.1",
    certificate: Certificate = None,
    key: Key = None,
    ca: Root = None,
) -> None:
    """Make a coordinator's folder, with a certificate authority of its own or the institution's certificate."""
    from surlon_server.enrolment import init_server

    own = _own(certificate, key, ca)
    federation = init_server(folder, host, port, listen=listen, monitoring_listen=monitoring_listen, own=own)
    typer.echo(f"Sites will connect to {federation.address}. Next: `surlon server enrol {folder} REQUEST.json...`.")


@app.command()
def enrol(
    folder: Folder,
    requests: Annotated[list[Path], typer.Argument(help="The sites' request.json.")],
    new_ledger: Annotated[
        bool, typer.Option("--new-ledger", help="Take back a revoked site that has lost its folder and its ledger.")
    ] = False,
) -> None:
    """Add sites to federation.json, or take their renewed keys. Confirm each fingerprint with its operator."""
    from surlon_server import enrolment

    _announce(folder, enrolment.enrol(folder, requests, new_ledger=new_ledger))


@app.command()
def revoke(folder: Folder, name: Annotated[str, typer.Argument(help="The site's name.")]) -> None:
    """Shut a site's keys out, at once and for good."""
    from surlon_server import enrolment

    federation = enrolment.revoke(folder, name)
    typer.echo(f"{name} is revoked, and runs with it cannot go on.")
    _announce(folder, federation)


@app.command()
def renew(
    folder: Folder,
    certificate: Certificate = None,
    key: Key = None,
    ca: Root = None,
    authority: Annotated[bool, typer.Option("--authority", help="Replace the coordinator's authority too.")] = False,
) -> None:
    """Replace the TLS certificate. A running coordinator takes it up without a restart."""
    from surlon_server import enrolment
    from surlon_server.folder import ServerFolder

    own, server = _own(certificate, key, ca), ServerFolder.existing(folder)
    before = server.federation()
    expires, cut_off = enrolment.renew(folder, own, authority=authority)
    typer.echo(f"The certificate is valid until {expires:%Y-%m-%d}.")
    if server.federation() != before:
        if cut_off:
            typer.echo("Its root has changed, so no site can connect until it has joined again.")
        else:
            typer.echo("The sites stay connected. Each trusts the earlier root until it has joined again.")
        _announce(folder, server.federation())
        typer.echo("Make a new backup: earlier ones hold only the old keys.")


@app.command()
def add_root(folder: Folder, root: Annotated[Path, typer.Argument(help="The institution's next PEM root.")]) -> None:
    """Announce a further root, so that no site is cut off when `renew` moves to a certificate from it."""
    from surlon_server import enrolment

    _announce(folder, enrolment.add_root(folder, root))
    typer.echo("Renew the certificate once every site has joined.")
