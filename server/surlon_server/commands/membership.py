"""Setting a coordinator up, and who may connect to it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from surlon.cli import command_app, examples
from surlon.core.errors import UserError
from surlon_server.commands.options import Folder

if TYPE_CHECKING:
    from surlon.protocol.roster import FederationFile
    from surlon_server.enrolment import OwnCertificate

app = command_app()

Certificate = Annotated[
    Path | None, typer.Option(help="A PEM file with your institution's TLS certificate and its intermediates.")
]
Key = Annotated[Path | None, typer.Option(help="A PEM file with that certificate's private key, unencrypted.")]
Root = Annotated[
    Path | None,
    typer.Option(help="A PEM file with the root certificate that signed it. The sites will trust no other."),
]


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


@app.command(epilog=examples("surlon server init fed --host fl.example.org"))
def init(
    folder: Folder,
    host: Annotated[str, typer.Option(help="The DNS name or IP address at which the sites reach this machine.")],
    port: Annotated[int, typer.Option(help="The one TCP port that the sites connect to.")] = 8443,
    listen: Annotated[
        str | None, typer.Option(help="The local address to listen on. By default, it is chosen to suit --host.")
    ] = None,
    monitoring_listen: Annotated[
        str, typer.Option(help="The local address on which to serve Prometheus metrics and health checks.")
    ] = "127.0.0.1",
    certificate: Certificate = None,
    key: Key = None,
    ca: Root = None,
) -> None:
    """Set up the coordinator's folder.

    This makes a certificate authority and a TLS certificate. To use your institution's certificate instead, give
    --certificate, --key and --ca together.
    """
    from surlon_server.enrolment import init_server

    own = _own(certificate, key, ca)
    federation = init_server(folder, host, port, listen=listen, monitoring_listen=monitoring_listen, own=own)
    typer.echo(f"Sites will connect to {federation.address}. Next: `surlon server enrol {folder} REQUEST.json...`.")


@app.command(epilog=examples("surlon server enrol fed north.json east.json west.json"))
def enrol(
    folder: Folder,
    requests: Annotated[list[Path], typer.Argument(help="The request.json file that each hospital has sent you.")],
    new_ledger: Annotated[
        bool,
        typer.Option(
            "--new-ledger",
            help="Enrol a revoked site again although it has lost its folder, and with it the record of the privacy "
            "budget that it has spent.",
        ),
    ] = False,
) -> None:
    """Add hospitals to the federation, or accept their new keys.

    Confirm each fingerprint with that hospital's operator by telephone. Then send the new federation.json to every
    site.
    """
    from surlon_server import enrolment

    _announce(folder, enrolment.enrol(folder, requests, new_ledger=new_ledger))


@app.command()
def revoke(folder: Folder, name: Annotated[str, typer.Argument(help="The site's name.")]) -> None:
    """Remove a hospital from the federation.

    Its keys are refused at once and for good. To come back, it must renew them and be enrolled again.
    """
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
    authority: Annotated[
        bool, typer.Option("--authority", help="Also replace the coordinator's own certificate authority.")
    ] = False,
) -> None:
    """Replace the coordinator's TLS certificate.

    A running coordinator starts using the new one without a restart.
    """
    from surlon_server import enrolment
    from surlon_server.folder import ServerFolder

    own, server = _own(certificate, key, ca), ServerFolder.existing(folder)
    before = server.federation()
    expires, cut_off = enrolment.renew(folder, own, authority=authority)
    typer.echo(f"The certificate is valid until {expires:%Y-%m-%d}.")
    if server.federation() != before:
        if cut_off:
            typer.echo("Its root certificate has changed, so no site can connect until it has joined again.")
        else:
            typer.echo("The sites stay connected. Each trusts the earlier root until it has joined again.")
        _announce(folder, server.federation())
        typer.echo("Make a new backup: earlier ones hold only the old keys.")


@app.command()
def add_root(
    folder: Folder, root: Annotated[Path, typer.Argument(help="A PEM file with the new root certificate.")]
) -> None:
    """Announce the institution's next root certificate.

    Do this before `renew` moves to a certificate from that root. Sites that have joined again by then stay connected.
    """
    from surlon_server import enrolment

    _announce(folder, enrolment.add_root(folder, root))
    typer.echo("Renew the certificate once every site has joined.")
