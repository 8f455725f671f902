"""Starting a private Ray on this machine, or joining a cluster."""

import os
import site
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import distributions, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray._private import ray_constants
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from surlon.core.errors import RunError, UserError
from surlon.protocol.offline import SWITCHES

_EVERY_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_CONNECT_SECONDS = 10


@contextmanager
def ray_session(cluster: str | None, **options: Any) -> Iterator[None]:
    """Ray, for as long as the block lasts. One that the caller has started is used as it is, and left running.

    `options` are those of `ray.init`.
    """
    if not ray.is_initialized():
        session = _private(options) if cluster is None else _joined(cluster, options)
    elif cluster is None:
        session = _borrowed()
    else:
        raise UserError(
            f"This process is already connected to Ray. Call ray.shutdown(), or leave out cluster='{cluster}'."
        )
    with session:
        try:
            yield
        except RayTaskError as error:
            if isinstance(error.cause, UserError | RunError):
                raise error.cause from None
            raise
        except RayError as error:
            raise RunError(f"Ray lost a worker. If memory ran out, lower --workers. Ray says: {error}") from error


def node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@contextmanager
def _private(options: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        # Ray spills scans into this folder. Its sockets lie there too, and their paths must be short.
        # A worker that is still exiting may add a log file, which must not fail a finished run.
        parent = os.environ.get("RAY_TMPDIR", "/tmp")
        folder = stack.enter_context(TemporaryDirectory(prefix="surlon-", dir=parent, ignore_cleanup_errors=True))
        # Ray asks cloud metadata addresses where it runs, unless this file in its HOME tells it.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n", encoding="utf-8")
        starting = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}
        # At Ray's own low priority, workers all but stop whenever the machine has other work.
        starting["RAY_worker_niceness"] = "0"
        # Ray has no authentication, so it stays on loopback. This process read the switch when it imported Ray.
        starting[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
        settings = {"include_dashboard": False, "_temp_dir": folder, **options}
        stack.enter_context(_initialised("local", starting, {"HOME": str(Path.home())}, settings))
        yield


@contextmanager
def _joined(cluster: str, options: Mapping[str, Any]) -> Iterator[None]:
    remedy = "Check with `ray status` that the cluster is up, and run this on one of its nodes."
    try:
        if cluster != "auto":
            # Ray itself would go on trying for minutes.
            host, _, port = cluster.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        session = _initialised(cluster, {}, {}, options)
    except OSError as error:
        raise UserError(f"--cluster {cluster}: no Ray answers ({error.__cause__ or error}). {remedy}") from error
    with session, _borrowed():
        yield


@contextmanager
def _borrowed() -> Iterator[None]:
    _require_this_release()
    yield


def _initialised(address: str, starting: dict[str, str], working: dict[str, str], options: Mapping[str, Any]) -> Any:
    """A context that ends with `ray.shutdown`. `starting` is added to Ray's environment, `working` to the workers'."""
    # Under `uv run`, Ray would otherwise upload the working folder, which may hold patient data.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    settings = {"logging_level": "ERROR", "runtime_env": {"env_vars": SWITCHES | working}, **options}
    before = {name: os.environ.get(name) for name in _EVERY_RAY | starting}
    os.environ.update(_EVERY_RAY | starting)
    try:
        return ray.init(address, **settings)
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _require_this_release() -> None:
    ours, nodes = version("surlon"), [node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
    # A lambda travels as code, so it runs even where surlon is missing.
    release = ray.remote(lambda: next((found.version for found in distributions(name="surlon")), None))
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    releases = ray.get([release.options(num_cpus=0, scheduling_strategy=place).remote() for place in places])
    for node, theirs in zip(nodes, releases, strict=True):
        if theirs != ours:
            raise UserError(
                f"Ray's node {node['NodeManagerAddress']} has {f'surlon {theirs}' if theirs else 'no surlon'}, and "
                f"this is {ours}. Install the same release, with its ray extra, on every node."
            )
