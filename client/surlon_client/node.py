"""`site start`: a long-lived Flower node that connects outward and runs the installed ClientApp, and nothing else."""

import random
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from pathlib import Path
from queue import Empty, Queue

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from surlon.core.devices import resolve_device
from surlon.core.errors import UserError
from surlon.core.files import locked, stamp
from surlon.protocol.messages import HOLD_SECONDS
from surlon.service.health import Health
from surlon.service.logs import log, running_as_service
from surlon.service.monitoring import monitored
from surlon_client.app import client_app
from surlon_client.fleet import Fleet, LinkProblem, Revoked, Stage
from surlon_client.folder import SiteFolder
from surlon_client.gate import Gate
from surlon_client.health import CHECKS, SiteChecks
from surlon_client.hospital import Hospital
from surlon_client.metrics import SiteMetrics

_USUAL_METRICS_PORT = 9472
_MOST_QUEUED = 4
_LONGEST_PAUSE = 10
_LONGEST_ANSWER, _LONGEST_CHECK = 1800, 120
_IDLE_AFTER = 0.25


def start_site(path: Path | str) -> None:
    """Answer the coordinator until interrupted. The site connects outward, and answers only for studies it approved.

    Args:
        path: The folder of a site that has joined.

    Examples:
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
        health = Health(CHECKS, folder.state)
        checks = stack.enter_context(closing(SiteChecks(folder, health, metrics)))
        stack.enter_context(
            monitored(settings.monitoring, _USUAL_METRICS_PORT, metrics.registry, health, folder.endpoints)
        )
        gate, node = Gate(hospital), stack.enter_context(closing(Node(folder, metrics, health)))

        def between_requests(is_idle: bool) -> None:
            checks.run_if_due(node.certificate_expiry)
            if is_idle:
                # A database that fails here shows in the checks.
                with suppress(sqlite3.DatabaseError):
                    hospital.drop_stale()

        node.serve(client_app(lambda _: gate), between_requests)


class Node:
    """One thread keeps a call for messages open, so the next question need not wait for a reply's receipt."""

    def __init__(self, folder: SiteFolder, metrics: SiteMetrics, health: Health) -> None:
        self._folder, self._metrics, self._health = folder, metrics, health
        self._files, self._fleet = self._stamps(), Fleet(folder)
        self._inbox: Queue[Message | Exception] = Queue()
        self._closed, self._reply_lost = threading.Event(), threading.Event()
        self._is_connected = False
        for stage in Stage:
            metrics.link_errors.labels(stage.value)

    @property
    def certificate_expiry(self) -> datetime | None:
        return self._fleet.certificate_expiry

    def serve(self, app: ClientApp, between_requests: Callable[[bool], None] = lambda is_idle: None) -> None:
        for work in (self._listen, self._keep_lease):
            threading.Thread(target=work, daemon=True).start()
        while not self._closed.is_set():
            try:
                item = self._inbox.get(timeout=_IDLE_AFTER)
            except Empty:
                item = None
            if isinstance(item, Exception):
                raise item
            if item:
                self._health.working_on("one request", _LONGEST_ANSWER)
                self._answer(app, item)
            self._health.working_on("its checks", _LONGEST_CHECK)
            between_requests(item is None)

    def close(self) -> None:
        self._closed.set()
        self._hang_up()
        self._fleet.close()

    def _hang_up(self) -> None:
        if self._is_connected:
            self._is_connected = False
            with suppress(LinkProblem):
                self._fleet.disconnect()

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
        files = self._stamps()
        if not self._folder.federation_file.exists():
            self._hang_up()
            raise LinkProblem(Stage.ENROLMENT, "This site has left its federation. It connects once it joins again.")
        if files != self._files:
            self._files = files
            try:
                earlier, self._fleet = self._fleet, Fleet(self._folder)
                earlier.close()
            except UserError as error:
                log.error("The earlier network settings stay in use. %s", error)
        self._reply_lost.clear()
        self._fleet.connect()
        self._note_link(None)
        log.info("Connected to %s.", self._fleet.address)
        while not (self._closed.is_set() or self._reply_lost.is_set() or self._stamps() != files):
            if self._inbox.qsize() >= _MOST_QUEUED:
                time.sleep(0.1)
            elif message := self._fleet.pull():
                self._inbox.put(message)

    def _complain(self, problem: LinkProblem) -> None:
        self._note_link(problem)
        self._metrics.link_errors.labels(problem.stage.value).inc()
        if isinstance(problem, Revoked):
            raise UserError(str(problem)) from problem

    def _note_link(self, problem: LinkProblem | None) -> None:
        self._is_connected = problem is None
        self._metrics.connected.set(self._is_connected)
        self._health.note("link", [f"It is not connected. {problem}"] if problem else [])

    def _stamps(self) -> object:
        return [
            stamp(file) for file in (self._folder.settings_file, self._folder.federation_file, self._folder.keys_file)
        ]
