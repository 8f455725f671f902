"""`server status`: the service, the certificate, the sites and the runs."""

from collections.abc import Iterator
from pathlib import Path

from surlon.core.files import is_locked
from surlon.service.health import backup_in_words
from surlon.service.monitoring import Endpoints, Report, report_of
from surlon.service.tls import authority_expiry
from surlon_server.certificates import expiry
from surlon_server.folder import ServerFolder
from surlon_server.health import certificate_warnings
from surlon_server.link.presence import connected_sites
from surlon_server.progress import Progress, all_progress


def server_status(path: Path | str) -> str:
    """The state of a coordinator's service, its sites and its runs.

    Args:
        path: The coordinator's folder.

    Returns:
        The text that `surlon server status` prints.

    Examples:
        >>> from surlon_server import init_server
        >>> federation = init_server("coordinator", "localhost", 8443)
        >>> print(server_status("coordinator"))  # doctest: +ELLIPSIS
        Federation: localhost:8443, fingerprint ...
        No site is enrolled.
    """
    return "\n".join(_lines(ServerFolder.existing(path)))


def _lines(folder: ServerFolder) -> Iterator[str]:
    federation = folder.federation()
    yield f"Federation: {federation.address}, fingerprint {federation.fingerprint}"
    problems = []
    if is_locked(folder.service_lock) and folder.endpoints.exists():
        endpoints, problems = Endpoints.read(folder.endpoints), report_of(folder.endpoints).problems
        state = "NOT ready" if problems else "ready"
        yield f"Service: running and {state}. Metrics at {endpoints.metrics}, health at {endpoints.health}"
    else:
        yield "Service: not running"
    expires = expiry(folder.identity.read_text("ascii"))
    yield (
        f"Certificate: valid until {expires:%Y-%m-%d}, its certificate authority until "
        f"{authority_expiry(federation.ca):%Y-%m-%d}"
    )
    yield from Report(problems, list(certificate_warnings(folder))).lines()
    yield backup_in_words(folder.state)
    yield "\nSites:" if federation.sites or federation.revoked else "\nNo site is enrolled."
    connected = connected_sites(folder)
    for site in federation.sites:
        yield f"  {site.fingerprint}  {site.name}: {'connected' if connected.get(site.name) else 'not connected'}"
    yield from (f"  {site.fingerprint}  {site.name}: revoked" for site in federation.revoked)
    if runs := all_progress(folder):
        yield "\nRuns:"
        yield from (f"  {run.run[:12]} of {run.study!r} in {run.out}: {_state(run)}" for run in runs)


def _state(run: Progress) -> str:
    if run.state == "finished":
        return f"finished after {run.trips} round trips"
    where = f"at '{run.stage}', step {run.step}"
    if not run.has_process:
        return f"stopped {where}; `surlon server run` resumes it"
    return f"running, {where}" + (f"; waiting for {', '.join(run.waiting_for)}" if run.waiting_for else "")
