"""`server health`: whether a site could connect, and a run be stored."""

import http.client
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing

from surlon.core.errors import UserError
from surlon.service.health import Health, database_faults, lack_of_room
from surlon.service.monitoring import reached_at
from surlon.service.tls import AUTHORITY_NOTICE, CERTIFICATE_NOTICE, authority_expiry, expiry_warning, trusting
from surlon_server.certificates import expiry, require_accepted
from surlon_server.folder import ServerFolder, ServerSettings

CHECKS = ("superlink", "nginx", "settings", "database", "disk")
_PATIENCE = 5


def run_checks(folder: ServerFolder, settings: ServerSettings, link_port: int, health: Health) -> None:
    """`settings` are those with which the service started."""

    def settings_faults() -> tuple[()]:
        folder.settings()
        health.warn(certificate_warnings(folder))
        return ()

    health.run("superlink", lambda: _superlink_faults(link_port))
    health.run("nginx", lambda: _nginx_faults(folder, settings))
    health.run("settings", settings_faults)
    health.run("database", lambda: database_faults(folder.link_database))
    health.run("disk", lambda: lack_of_room(folder.state))


def certificate_warnings(folder: ServerFolder) -> Iterator[str]:
    federation, identity = folder.federation(), folder.identity.read_text("ascii")
    yield from expiry_warning("The certificate", expiry(identity), CERTIFICATE_NOTICE, "Run `surlon server renew`.")
    remedy = "Run `surlon server renew --authority`, or `add-root` with the institution's next root."
    yield from expiry_warning("The authority", authority_expiry(federation.ca), AUTHORITY_NOTICE, remedy)
    try:
        require_accepted(identity, federation.ca, federation.host, str(folder.identity))
    except UserError as error:
        yield str(error)


def _superlink_faults(port: int) -> Iterator[str]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE)) as connection:
        try:
            connection.request("GET", "/")
            if connection.getresponse().status >= http.client.INTERNAL_SERVER_ERROR:
                yield "The SuperLink fails every call. Its messages are on standard error."
        except (OSError, http.client.HTTPException):
            yield "The SuperLink does not answer."


def _nginx_faults(folder: ServerFolder, settings: ServerSettings) -> Iterator[str]:
    """Shake hands as a site would, which also tries the certificate that is really being served."""
    federation = folder.federation()
    try:
        with socket.create_connection((reached_at(str(settings.listen)), settings.port), _PATIENCE) as plain:
            trusting(federation.ca).wrap_socket(plain, server_hostname=federation.host).close()
    except ssl.SSLCertVerificationError as error:
        yield f"The sites refuse the certificate: {error.verify_message}. Check the clock, or renew it."
    except OSError:
        yield f"nginx does not answer on port {settings.port}."
