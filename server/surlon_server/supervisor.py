"""`server start`: keeps the SuperLink and nginx running, and serves the coordinator's metrics and health."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter

from surlon.core.errors import RunError, UserError
from surlon.core.files import locked, stamp
from surlon.protocol.offline import SWITCHES
from surlon.service.health import Health
from surlon.service.logs import log, running_as_service
from surlon.service.monitoring import address, monitored, try_port
from surlon_server.folder import ServerFolder, ServerSettings
from surlon_server.health import CHECKS, run_checks
from surlon_server.metrics import CoordinatorCollector
from surlon_server.nginx import configure_nginx

_USUAL_METRICS_PORT = 9470
_MOST_RESTARTS_A_MINUTE = 5


class _Child:
    def __init__(self, name: str, command: Sequence[str], folder: ServerFolder, inherits: Sequence[int] = ()) -> None:
        self.name, self._folder, self._inherits = name, folder, inherits
        # So that a child does not outlive a `kill -9` of this process, and keep the port.
        self._command = ["setpriv", "--pdeathsig", "TERM", *command] if sys.platform == "linux" else command
        self._starts: list[float] = []
        self.start()

    def start(self) -> None:
        self._starts = [*(at for at in self._starts if at > time.monotonic() - 60), time.monotonic()]
        if len(self._starts) > _MOST_RESTARTS_A_MINUTE:
            raise RunError(f"{self.name} keeps stopping. Its own messages are above.")
        self.process = subprocess.Popen(
            self._command,
            cwd=self._folder.state,
            env=os.environ | SWITCHES | {"FLWR_HOME": str(self._folder.state.resolve() / "flower")},
            stdin=subprocess.DEVNULL,
            pass_fds=self._inherits,
            process_group=0,
        )
        log.info("%s runs as process %d.", self.name, self.process.pid)

    def close(self) -> None:
        """Neither child holds anything unsaved. The signal goes to the group, for the workers of nginx."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def start_server(path: Path | str) -> None:
    """Serve the sites until interrupted, with Flower's SuperLink behind nginx. Either is restarted if it stops.

    Args:
        path: The coordinator's folder.

    Examples:
        >>> start_server("coordinator")  # doctest: +SKIP
    """
    folder = ServerFolder.existing(path)
    settings, federation = folder.settings(), folder.federation()
    registry = CollectorRegistry()
    restarts = Counter("surlon_restarts", "Restarts of a child process.", ["process"], registry=registry)
    with ExitStack() as stack:
        stack.enter_context(locked(folder.service_lock, f"`surlon server start {path}` is already running."))
        stack.enter_context(running_as_service(folder.state / "server.log"))
        _require_free_port(folder, settings)
        # The socket is this process's, so calls queue on it while the SuperLink restarts.
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link_port = listener.getsockname()[1]
        nginx_command = configure_nginx(folder, settings, link_port)
        command = [sys.executable, "-m", "surlon_server.link.superlink", str(folder.path.resolve())]
        link = _Child("The SuperLink", [*command, str(listener.fileno())], folder, [listener.fileno()])
        stack.enter_context(closing(link))
        nginx = stack.enter_context(closing(_Child("nginx", nginx_command, folder)))
        registry.register(CoordinatorCollector(folder))
        health = Health(CHECKS, folder.state)
        stack.enter_context(monitored(settings.monitoring, _USUAL_METRICS_PORT, registry, health, folder.endpoints))

        children = {"nginx": nginx, "superlink": link}
        for name in children:
            restarts.labels(name)
        certificate, database, serving = stamp(folder.identity), stamp(folder.link_database)[:1], False
        while True:
            opened, database = database, stamp(folder.link_database)[:1]
            if opened and opened != database:
                log.error("%s has been removed or replaced, so the SuperLink starts anew.", folder.link_database)
                link.close()
            for name, child in children.items():
                if child.process.poll() is not None:
                    health.note(name, [f"{child.name} stopped with status {child.process.returncode}."])
                    restarts.labels(name).inc()
                    child.close()
                    child.start()
            if (renewed := stamp(folder.identity)) != certificate:
                certificate = renewed
                nginx.process.send_signal(signal.SIGHUP)
                log.info("nginx takes up the renewed certificate.")
            health.working_on("its checks", 60)
            run_checks(folder, settings, link_port, health)
            was_serving, serving = serving, not health.problems
            if serving and not was_serving:
                log.info("Ready: sites connect to %s.", federation.address)
            time.sleep(1 if serving else 0.25)


def _require_free_port(folder: ServerFolder, settings: ServerSettings) -> None:
    try:
        try_port(str(settings.listen), settings.port)
    except OSError as error:
        raise UserError(
            f"{folder.settings_file}: cannot listen on {address(settings.listen, settings.port)}: "
            f"{os.strerror(error.errno or 0)}. Stop what uses the port, or change `listen` or `port`."
        ) from error
