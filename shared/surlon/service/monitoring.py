"""The Prometheus endpoint and the gRPC health service, at either end."""

import json
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import Field, IPvAnyAddress

from surlon.core.errors import UserError
from surlon.core.settings import Section
from surlon.service.documents import Document
from surlon.service.logs import log

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from surlon.service.health import Health

Port = Annotated[int, Field(ge=1, le=65535)]
T = TypeVar("T")
_TOKEN, _REPORT = "surlon-token", "surlon-report-bin"
_MOST_SENTENCES, _LONGEST_SENTENCE = 20, 1000


class MonitoringSettings(Section):
    listen: IPvAnyAddress = Field("127.0.0.1", validate_default=True)
    metrics_port: Port | None = None
    health_port: Port | None = None


class Endpoints(Document):
    """Where a running process can be watched."""

    metrics: str
    health: str
    token: str = Field("", repr=False)
    """The causes of ill health can name patients, so they go only to a caller who could read this file."""


@dataclass(frozen=True)
class Report:
    """What a process says of itself. It is healthy if there are no `problems`."""

    problems: list[str]
    warnings: list[str]

    def lines(self) -> Iterator[str]:
        yield from (f"PROBLEM: {problem}" for problem in self.problems)
        yield from (f"WARNING: {warning}" for warning in self.warnings)


def address(host: object, port: int) -> str:
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


def reached_at(listen: str) -> str:
    """Where this machine finds its own server that listens there."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen, listen)


def try_port(host: str, port: int) -> None:
    """Raises `OSError` if a server could not listen there."""
    socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()


@contextmanager
def monitored(
    settings: MonitoringSettings, usual_port: int, registry: "CollectorRegistry", health: "Health", endpoints_file: Path
) -> Iterator[None]:
    """Serve both endpoints, on `usual_port` and the next unless `settings` says otherwise."""
    import grpc
    from grpc_health.v1 import health_pb2_grpc
    from prometheus_client import start_http_server

    host, token = str(settings.listen), secrets.token_hex(16)
    registry.register(health)
    with ExitStack() as stack:
        metrics, _ = _bind(
            "metrics_port", settings.metrics_port, usual_port, lambda port: start_http_server(port, host, registry)
        )
        stack.callback(metrics.server_close)
        stack.callback(metrics.shutdown)
        # By default gRPC lets several processes share a port, and then a check reaches any one of them.
        server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])
        servicer = _servicer(health, token)
        health_pb2_grpc.add_HealthServicer_to_server(servicer, server)

        def bind_health(port: int) -> int:
            try_port(host, port)  # gRPC would print an error of its own.
            return server.add_insecure_port(address(host, port))

        health_port = _bind("health_port", settings.health_port, usual_port + 1, bind_health)
        server.start()
        stack.callback(lambda: server.stop(None).wait())
        endpoints = Endpoints(
            metrics=f"http://{address(reached_at(host), metrics.server_port)}/metrics",
            health=address(reached_at(host), health_port),
            token=token,
        )

        def publish() -> None:
            servicer.update()
            # A full disk must not keep the process from starting. Room on it is a change of health too.
            if not endpoints_file.exists():
                with suppress(OSError):
                    endpoints.write(endpoints_file, private=True)

        endpoints_file.unlink(missing_ok=True)
        health.on_change = publish
        publish()
        stack.callback(endpoints_file.unlink, missing_ok=True)
        stack.callback(setattr, health, "on_change", lambda: None)
        log.info("Metrics are at %s, and gRPC health checks at %s.", endpoints.metrics, endpoints.health)
        yield


def report_of(endpoints_file: Path) -> Report:
    """Ask the process that wrote this file."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    if not endpoints_file.exists():
        return Report(["It is not running, or it started on a full disk."], [])
    endpoints = Endpoints.read(endpoints_file)
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_metadata_size", 2**20)]
    with grpc.insecure_channel(endpoints.health, options) as channel:
        try:
            _, call = health_pb2_grpc.HealthStub(channel).Check.with_call(
                health_pb2.HealthCheckRequest(), timeout=5, metadata=[(_TOKEN, endpoints.token)]
            )
            return Report(*json.loads(dict(call.trailing_metadata())[_REPORT]))
        # After a crash, another process may have taken the port. It does not know the token.
        except (grpc.RpcError, KeyError):
            return Report([f"It does not answer at {endpoints.health}: it has stopped, or is frozen."], [])


def is_healthy(endpoints_file: Path) -> bool:
    return not report_of(endpoints_file).problems


def _servicer(health: "Health", token: str) -> Any:
    """The standard health service. To the holder of `token`, it also gives the causes."""
    from grpc_health.v1.health import HealthServicer
    from grpc_health.v1.health_pb2 import HealthCheckResponse

    def status(problems: list[str]) -> Any:
        return HealthCheckResponse.NOT_SERVING if problems else HealthCheckResponse.SERVING

    class Servicer(HealthServicer):
        def Check(self, request: Any, context: Any) -> Any:
            if request.service:
                return super().Check(request, context)
            problems = health.problems
            if secrets.compare_digest(dict(context.invocation_metadata()).get(_TOKEN, ""), token):
                said = [
                    [sentence[:_LONGEST_SENTENCE] for sentence in sentences[:_MOST_SENTENCES]]
                    for sentences in (problems, health.warnings)
                ]
                context.set_trailing_metadata([(_REPORT, json.dumps(said).encode())])
            return HealthCheckResponse(status=status(problems))

        def update(self) -> None:
            """For those who watch, and do not ask."""
            self.set("", status(health.problems))

    return Servicer()


def _bind(key: str, chosen: int | None, usual: int, bind: Callable[[int], T]) -> T:
    """Several sites may share a machine, so only a port that the operator chose has to be free."""
    if chosen is None:
        try:
            return bind(usual)
        except (OSError, RuntimeError):
            log.warning("Port %d is taken, so a free one is used. To choose one, set [monitoring] %s.", usual, key)
    try:
        return bind(chosen or 0)
    except (OSError, RuntimeError) as error:
        raise UserError(f"[monitoring]: cannot listen there ({error}). Change `listen` or `{key}`.") from error
