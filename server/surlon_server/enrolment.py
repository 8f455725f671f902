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

    Examples:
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

    Examples:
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


def enrol(path: Path | str, requests: Iterable[Path | str], *, new_ledger: bool = False) -> FederationFile:
    """Add sites to the federation, or take their renewed keys: all of them, or on any error none.

    Args:
        path: The coordinator's folder.
        requests: The request.json of each site.
        new_ledger: Let a revoked site come back from a new folder, whose privacy ledger is empty.

    Returns:
        What federation.json now holds. Every site joins with that file.

    Examples:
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
        for request in requests:
            federation = _with_site(federation, Path(request), new_ledger)
        federation.write(folder.federation_file)
    return federation


def _with_site(federation: FederationFile, file: Path, new_ledger: bool) -> FederationFile:
    request = EnrolmentRequest.read(file)
    site, earlier = request.site, {endorsement.earlier for endorsement in request.endorsements}
    if site in federation.sites:
        return federation
    for ended, how in ((federation.revoked, "revoked"), (federation.replaced, "replaced")):
        if any(site.shares_a_key_with(other) for other in ended):
            raise UserError(f"{file}: these keys have been {how}. The site makes new ones with `site renew-keys`.")
    for other in federation.sites:
        if site.shares_a_key_with(other):
            raise UserError(f"{file}: {other.name} has these keys. Each site runs its own `site init`.")
    for other in federation.sites:
        if other in earlier and other.name == site.name:
            sites = tuple(site if each == other else each for each in federation.sites)
            return federation.model_copy(update={"sites": sites, "replaced": (*federation.replaced, other)})
        if site.name.casefold() == other.name.casefold():
            raise UserError(
                f"{file}: {other.name} is enrolled with other keys. It renews them with `site renew-keys`. "
                "If it has lost them, revoke it first."
            )
    namesakes = [other for other in federation.revoked if other.name.casefold() == site.name.casefold()]
    if namesakes and earlier.isdisjoint(namesakes) and not new_ledger:
        raise UserError(
            f"{file}: {site.name} has taken part before, and this request comes from a new folder, whose privacy "
            "ledger is empty. Have it run `site renew-keys` on its old folder. Only if that is lost, add --new-ledger."
        )
    return federation.model_copy(update={"sites": (*federation.sites, site)})


def revoke(path: Path | str, name: str) -> FederationFile:
    """Shut out for good all keys that a site has had. A running SuperLink refuses its next call.

    Args:
        path: The coordinator's folder.
        name: The enrolled site's name.

    Returns:
        What federation.json now holds.

    Examples:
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
        leaving = tuple(site for site in (*federation.replaced, *federation.sites) if site.name == name)
        if not leaving:
            names = ", ".join(site.name for site in federation.sites) or "none"
            raise UserError(f"{folder.federation_file} has no site '{name}'. Its sites are: {names}.")
        changes = {
            "sites": tuple(site for site in federation.sites if site not in leaving),
            "replaced": tuple(site for site in federation.replaced if site not in leaving),
            "revoked": federation.revoked + leaving,
        }
        federation = federation.model_copy(update=changes)
        federation.write(folder.federation_file)
    return federation


def renew(path: Path | str, own: OwnCertificate | None = None, *, authority: bool = False) -> tuple[datetime, bool]:
    """Replace the coordinator's certificate. A running coordinator takes up the new one.

    Args:
        path: The coordinator's folder.
        own: The institution's new certificate. By default the coordinator's own authority issues one.
        authority: Replace the coordinator's own authority too. Sites stay connected, and join again when they can.

    Returns:
        When it expires, and whether the root has so changed that no site can connect until it has joined again.

    Examples:
        >>> _ = init_server("coordinator", "localhost", 8443)
        >>> expiry, must_join_again = renew("coordinator")
        >>> must_join_again
        False
    """
    folder = ServerFolder.existing(path)
    if own and authority:
        raise UserError("--authority renews the coordinator's own authority, so it does not go with --certificate.")
    with locked(folder.state):
        before, issuer = folder.federation(), None
        if own:
            identity, ca = own.read()
        elif folder.authority.exists():
            issuer, ca = folder.authority.read_text("ascii"), before.ca
            if authority:
                issuer = certificates.new_authority(issuer)
                ca = certificates.root(issuer)
            identity = certificates.issue(issuer, before.host)
        else:
            raise UserError(f"{path} uses the institution's certificate. Give the new --certificate, --key and --ca.")
        after = validate(FederationFile, before.model_dump() | {"ca": ca}, own.ca if own else folder.authority)
        certificates.require_accepted(identity, after.ca, after.host, str(own.certificate if own else folder.authority))
        # In this order, the sites stay connected after a crash between any two.
        if issuer:
            write_atomically(folder.authority, issuer, private=True)
        write_atomically(folder.identity, identity, private=True)
        after.write(folder.federation_file)
    return certificates.expiry(identity), not certificates.is_accepted(identity, before.ca, before.host)


def add_root(path: Path | str, root: Path | str) -> FederationFile:
    """Have the sites trust a further root, so that none is cut off when `renew` moves to a certificate from it.

    Args:
        path: The coordinator's folder.
        root: The PEM file of the institution's next root.

    Returns:
        What federation.json now holds. Every site joins with it before the certificate is renewed.

    Examples:
        >>> add_root("coordinator", "next-root.pem").fingerprint  # doctest: +SKIP
    """
    folder = ServerFolder.existing(path)
    with locked(folder.state):
        federation = folder.federation()
        given = federation.model_dump() | {"ca": Path(root).read_text("ascii", "ignore")}
        if (added := validate(FederationFile, given, Path(root)).ca) not in federation.ca:
            federation = federation.model_copy(update={"ca": federation.ca + added})
            federation.write(folder.federation_file)
    return federation


def _interface(host: str) -> str:
    """Every interface, unless `host` can only be reached from this machine."""
    try:
        ip = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "0.0.0.0"
    return str(ip) if ip.is_loopback else "::" if ip.version == 6 else "0.0.0.0"
