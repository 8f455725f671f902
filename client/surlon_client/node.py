"""`site start`: a long-lived Flower node that connects outward and runs the installed ClientApp, and nothing else."""

import random
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from queue import Queue

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from surlon.core.devices import resolve_device
from surlon.core.errors import UserError
from surlon.core.files import locked, stamp
from surlon.protocol.messages import HOLD_SECONDS
from surlon.service.logs import log, running_as_service
from surlon.service.monitoring import monitored
from surlon_client.app import client_app
from surlon_client.fleet import Fleet, LinkProblem, Revoked
from surlon_client.folder import SiteFolder
from surlon_client.gate import Gate
from surlon_client.hospital import Hospital
from surlon_client.metrics import SiteMetrics

_USUAL_METRICS_PORT = 9472
_MOST_QUEUED = 4
_LONGEST_PAUSE = 10


def start_site(path: Path | str) -> None:
    """Answer the coordinator until interrupted. The site connects outward, and answers only for studies it approved.

    Args:
        path: The folder of a site that has joined.

    Example:
        >>> start_site("site")  # doctest: +SKIP
    """
    folder = SiteFolder.existing(path)
    settings, metrics = folder.settings(), SiteMetrics()
    resolve_device(settings.device)
    with ExitStack() as stack:
        stack.enter_context(locked(folder.service_lock, f"`surlon site start {path}` is already running."))
        stack.enter_context(running_as_service(folder.log_file))
        hospital = Hospital(folder, metrics)
        stack.callback(hospital.shut_down)
        set_health = stack.enter_context(
            monitored(settings.monitoring, _USUAL_METRICS_PORT, metrics.registry, folder.endpoints)
        )
        gate = Gate(hospital)
        stack.enter_context(closing(Node(folder, metrics, set_health))).serve(client_app(lambda _: gate))


class Node:
    """One thread keeps a call for messages open, so the next question need not wait for a reply's receipt."""

    def __init__(self, folder: SiteFolder, metrics: SiteMetrics, set_health: Callable[[bool], None]) -> None:
        self._folder, self._metrics, self._set_health = folder, metrics, set_health
        self._files, self._fleet = self._stamps(), Fleet(folder)
        self._inbox: Queue[Message | Exception] = Queue()
        self._closed, self._reply_lost = threading.Event(), threading.Event()
        self._is_connected, self._complaint = False, ""

    def serve(self, app: ClientApp) -> None:
        for work in (self._listen, self._keep_lease):
            threading.Thread(target=work, daemon=True).start()
        while isinstance(item := self._inbox.get(), Message):
            self._answer(app, item)
        raise item

    def close(self) -> None:
        self._closed.set()
        if self._is_connected:
            with suppress(LinkProblem):
                self._fleet.disconnect()
        self._fleet.close()

    def _answer(self, app: ClientApp, message: Message) -> None:
        context = Context(message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {})
        try:
            self._fleet.push(app(message, context))
        except LinkProblem as problem:
            log.warning("A reply was not delivered, and will be sent when it is asked for again. %s", problem)
            self._reply_lost.set()
        except (OSError, UserError) as error:
            # The gate lets out only the audit log's errors. Each new connection brings the request again.
            log.error("A reply is held back until it can be written in the audit log: %s", error)
            self._closed.wait(HOLD_SECONDS)
            self._reply_lost.set()

    def _keep_lease(self) -> None:
        """In a thread of its own, because a large message on a slow link can take longer than a lease."""
        while not self._closed.wait(HOLD_SECONDS):
            if self._is_connected:
                with suppress(LinkProblem):
                    self._fleet.heartbeat()

    def _listen(self) -> None:
        try:
            pause = 0.1
            while not self._closed.is_set():
                began = time.monotonic()
                try:
                    self._session()
                except LinkProblem as problem:
                    self._complain(problem)
                    pause = 0.1 if time.monotonic() - began > _LONGEST_PAUSE else min(pause * 1.5, _LONGEST_PAUSE)
                    self._closed.wait(pause * random.uniform(0.5, 1))
        except Exception as error:
            self._inbox.put(error)

    def _session(self) -> None:
        """Each connection anew tells the coordinator to send again whatever this site has not answered."""
        if (files := self._stamps()) != self._files:
            self._files = files
            try:
                earlier, self._fleet = self._fleet, Fleet(self._folder)
                earlier.close()
            except UserError as error:
                log.error("The earlier network settings stay in use. %s", error)
        self._reply_lost.clear()
        self._fleet.connect()
        self._complaint = ""
        self._connected(True)
        log.info("Connected to %s.", self._fleet.address)
        while not (self._closed.is_set() or self._reply_lost.is_set() or self._stamps() != files):
            if self._inbox.qsize() >= _MOST_QUEUED:
                time.sleep(0.1)
            elif message := self._fleet.pull():
                self._inbox.put(message)

    def _complain(self, problem: LinkProblem) -> None:
        self._connected(False)
        self._metrics.link_errors.labels(problem.stage.value).inc()
        if isinstance(problem, Revoked):
            log.error("%s", problem)
            raise UserError(str(problem)) from problem
        if str(problem) != self._complaint:
            self._complaint = str(problem)
            log.warning("%s Trying again.", problem)

    def _connected(self, connected: bool) -> None:
        self._is_connected = connected
        self._metrics.connected.set(connected)
        self._set_health(connected)

    def _stamps(self) -> object:
        return [
            stamp(file) for file in (self._folder.settings_file, self._folder.federation_file, self._folder.keys_file)
        ]
