"""The Prometheus endpoint and the gRPC health service, at either end."""

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from pydantic import Field, IPvAnyAddress

from surlon.core.errors import UserError
from surlon.core.settings import Section
from surlon.service.documents import Document
from surlon.service.logs import log

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

Port = Annotated[int, Field(ge=1, le=65535)]
T = TypeVar("T")


class MonitoringSettings(Section):
    listen: IPvAnyAddress = Field("127.0.0.1", validate_default=True)
    metrics_port: Port | None = None
    health_port: Port | None = None


class Endpoints(Document):
    """Where a running process can be watched."""

    metrics: str
    health: str


def address(host: object, port: int) -> str:
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


def try_port(host: str, port: int) -> None:
    """Raises `OSError` if a server could not listen there."""
    socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()


@contextmanager
def monitored(
    settings: MonitoringSettings, usual_port: int, registry: "CollectorRegistry", endpoints_file: Path
) -> Iterator[Callable[[bool], None]]:
    """Serve both endpoints, on `usual_port` and the next unless `settings` says otherwise.

    Gives the function that sets the health.
    """
    import grpc
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc
    from prometheus_client import start_http_server

    host = str(settings.listen)
    with ExitStack() as stack:
        metrics, _ = _bind(
            "metrics_port", settings.metrics_port, usual_port, lambda port: start_http_server(port, host, registry)
        )
        stack.callback(metrics.server_close)
        stack.callback(metrics.shutdown)
        # By default gRPC lets several processes share a port, and then a check reaches any one of them.
        server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])
        servicer = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(servicer, server)

        def bind_health(port: int) -> int:
            try_port(host, port)  # gRPC would print an error of its own.
            return server.add_insecure_port(address(host, port))

        health_port = _bind("health_port", settings.health_port, usual_port + 1, bind_health)

        def set_health(serving: bool) -> None:
            statuses = health_pb2.HealthCheckResponse
            servicer.set("", statuses.SERVING if serving else statuses.NOT_SERVING)

        set_health(False)
        server.start()
        stack.callback(lambda: server.stop(None).wait())
        reached_at = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        endpoints = Endpoints(
            metrics=f"http://{address(reached_at, metrics.server_port)}/metrics",
            health=address(reached_at, health_port),
        )
        endpoints.write(endpoints_file)
        stack.callback(endpoints_file.unlink, missing_ok=True)
        log.info("Metrics are at %s, and gRPC health checks at %s.", endpoints.metrics, endpoints.health)
        yield set_health


def is_healthy(endpoints_file: Path) -> bool:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    if not endpoints_file.exists():
        return False
    with grpc.insecure_channel(Endpoints.read(endpoints_file).health, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.RpcError:
            return False
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def _bind(key: str, chosen: int | None, usual: int, bind: Callable[[int], T]) -> T:
    """Several sites may share a machine, so only a port that the operator chose has to be free."""
    if chosen is None:
        try:
            return bind(usual)
        except (OSError, RuntimeError):
            log.warning("Port %d is taken, so a free one is used. Set [monitoring] %s to fix it.", usual, key)
    try:
        return bind(chosen or 0)
    except (OSError, RuntimeError) as error:
        raise UserError(f"[monitoring]: cannot listen there ({error}). Change `listen` or `{key}`.") from error
