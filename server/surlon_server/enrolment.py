"""Founding a federation, and changing its sites and its certificate."""

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from surlon.core.errors import UserError
from surlon.core.files import locked, write_atomically
from surlon.core.settings import validate
from surlon.protocol.roster import EnrolmentRequest, FederationFile
from surlon_server import certificates
from surlon_server.folder import ServerFolder, ServerSettings

_SETTINGS = """\
version = 1

# Where nginx listens. The sites connect to the host and port in federation.json.
listen = "{listen}"
port = {port}

[monitoring]
listen = "{monitoring}"
# metrics_port = 9470
# health_port = 9471
"""


@dataclass(frozen=True)
class OwnCertificate:
    """PEM files from the institution, for `init_server` and `renew` to use in place of an authority of their own.

    Args:
        certificate: The coordinator's certificate, with its intermediates.
        key: Its private key.
        ca: The root that sites are to trust.

    Example:
        >>> own = OwnCertificate(certificate=Path("chain.pem"), key=Path("key.pem"), ca=Path("root.pem"))
        >>> own.ca.name
        'root.pem'
    """

    certificate: Path
    key: Path
    ca: Path

    def read(self) -> tuple[str, str]:
        certificate, key, ca = (Path(p).read_text("ascii", "ignore") for p in (self.certificate, self.key, self.ca))
        return f"{certificate}\n{key}", ca


def init_server(
    path: Path | str,
    host: str,
    port: int,
    *,
    listen: str | None = None,
    monitoring_listen: str = "127.0.0.1",
    own: OwnCertificate | None = None,
) -> FederationFile:
    """Make a coordinator's folder, with its settings, its certificate and federation.json.

    Args:
        path: The folder to make.
        host: The name or address that sites will connect to.
        port: The port that they will connect to.
        listen: The address to listen on. By default it follows from `host`.
        monitoring_listen: The address on which health and metrics are served.
        own: The institution's certificate. By default the coordinator makes an authority of its own.

    Returns:
        What federation.json holds. It has no sites yet.

    Example:
        >>> init_server("coordinator", "localhost", 8443).address
        'localhost:8443'
    """
    folder = ServerFolder(path)
    for file in (folder.settings_file, folder.federation_file):
        if file.exists():
            raise UserError(f"{file} exists, and a new federation would lock its sites out. Choose another folder.")
    identity, ca = own.read() if own else ("", certificates.new_authority())
    federation = validate(FederationFile, {"host": host, "port": port, "ca": ca}, "surlon server init")
    given = {"listen": listen or _interface(federation.host), "port": port, "monitoring": {"listen": monitoring_listen}}
    settings = validate(ServerSettings, given, "surlon server init")
    identity = identity or certificates.issue(ca, federation.host)
    certificates.require_accepted(identity, federation.ca, federation.host, str(own.certificate) if own else host)

    folder.path.mkdir(parents=True, exist_ok=True)
    folder.state.mkdir(mode=0o700, exist_ok=True)
    folder.runs.mkdir(exist_ok=True)
    if not own:
        write_atomically(folder.authority, ca, private=True)
    write_atomically(folder.identity, identity, private=True)
    federation.write(folder.federation_file)
    text = _SETTINGS.format(listen=settings.listen, port=port, monitoring=settings.monitoring.listen)
    write_atomically(folder.settings_file, text)
    return federation


def enrol(path: Path | str, requests: Iterable[Path | str]) -> FederationFile:
    """Add sites to the federation: all of them, or on any error none.

    Args:
        path: The coordinator's folder.
        requests: The request.json of each site.

    Returns:
        What federation.json now holds. Every site joins with that file.

    Example:
        >>> from surlon_client import init_site
        >>> Path("visits.csv").touch()
        >>> site = init_site("site", "St Mary", "visits.csv")
        >>> _ = init_server("coordinator", "localhost", 8443)
        >>> [site.name for site in enrol("coordinator", ["site/request.json"]).sites]
        ['St Mary']
    """
    folder = ServerFolder.existing(path)
    with locked(folder.state):
        federation = folder.federation()
        sites = list(federation.sites)
        for request in requests:
            site = EnrolmentRequest.read(Path(request)).site
            if site in sites:
                continue
            if any(site.shares_a_key_with(other) for other in federation.revoked):
                raise UserError(f"{request}: these keys have been revoked. The site makes new ones with `site init`.")
            for other in sites:
                if site.shares_a_key_with(other):
                    raise UserError(f"{request}: {other.name} has these keys. Each site runs its own `site init`.")
                if site.name.casefold() == other.name.casefold():
                    raise UserError(f"{request}: {other.name} is enrolled with other keys. To replace them, revoke it.")
            sites.append(site)
        federation = federation.model_copy(update={"sites": tuple(sites)})
        federation.write(folder.federation_file)
    return federation


def revoke(path: Path | str, name: str) -> FederationFile:
    """Shut a site out for good. A running SuperLink refuses its next call.

    Args:
        path: The coordinator's folder.
        name: The enrolled site's name.

    Returns:
        What federation.json now holds.

    Example:
        >>> from surlon_client import init_site
        >>> Path("visits.csv").touch()
        >>> site = init_site("site", "St Mary", "visits.csv")
        >>> _ = init_server("coordinator", "localhost", 8443)
        >>> _ = enrol("coordinator", ["site/request.json"])
        >>> [site.name for site in revoke("coordinator", "St Mary").revoked]
        ['St Mary']
    """
    folder = ServerFolder.existing(path)
    with locked(folder.state):
        federation = folder.federation()
        leaving = tuple(site for site in federation.sites if site.name == name)
        if not leaving:
            names = ", ".join(site.name for site in federation.sites) or "none"
            raise UserError(f"{folder.federation_file} has no site '{name}'. Its sites are: {names}.")
        staying = tuple(site for site in federation.sites if site.name != name)
        federation = federation.model_copy(update={"sites": staying, "revoked": federation.revoked + leaving})
        federation.write(folder.federation_file)
    return federation


def renew(path: Path | str, own: OwnCertificate | None = None) -> tuple[datetime, bool]:
    """Replace the coordinator's certificate. A running coordinator takes up the new one.

    Args:
        path: The coordinator's folder.
        own: The institution's new certificate. By default the coordinator's own authority issues one.

    Returns:
        When it expires, and whether the root has changed, so that sites must join again.

    Example:
        >>> _ = init_server("coordinator", "localhost", 8443)
        >>> expiry, must_join_again = renew("coordinator")
        >>> must_join_again
        False
    """
    folder = ServerFolder.existing(path)
    with locked(folder.state):
        before = after = folder.federation()
        if own:
            identity, ca = own.read()
            after = validate(FederationFile, before.model_dump() | {"ca": ca}, own.ca)
        elif folder.authority.exists():
            identity = certificates.issue(folder.authority.read_text("ascii"), before.host)
        else:
            raise UserError(f"{path} uses the institution's certificate. Give the new --certificate, --key and --ca.")
        certificates.require_accepted(identity, after.ca, after.host, str(own.certificate if own else folder.authority))
        write_atomically(folder.identity, identity, private=True)
        after.write(folder.federation_file)
    return certificates.expiry(identity), after.ca != before.ca


def _interface(host: str) -> str:
    """Every interface, unless `host` can only be reached from this machine."""
    try:
        ip = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "0.0.0.0"
    return str(ip) if ip.is_loopback else "::" if ip.version == 6 else "0.0.0.0"
