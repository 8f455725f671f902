"""An empty round trip on Flower as it comes: its SuperLink, its SuperNodes, and apps started by `flwr run`.

Every choice favours it: no TLS, no database, a ClientApp that imports nothing, and a ServerApp that polls every 50 ms
where Flower's own would sleep for 3 s.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import tomli_w

from surlon.core.errors import RunError
from surlon.protocol.offline import SWITCHES
from surlon_sim.loopback import free_port, wait_until

_APPS = """\
import json, pathlib, time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

@client.query()
def echo(message, context):
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < context.run_config["sites"]:
        time.sleep(0.2)
    seconds = []
    for _ in range(1 + context.run_config["trips"]):
        began = time.perf_counter()
        awaited = set(grid.push_messages([Message(RecordDict(), node, "query") for node in nodes]))
        while awaited:
            time.sleep(0.05)
            for reply in grid.pull_messages(list(awaited)):
                assert not reply.has_error(), reply.error
                awaited.remove(reply.metadata.reply_to_message_id)
        seconds.append(time.perf_counter() - began)
    pathlib.Path(context.run_config["result"]).write_text(json.dumps(seconds[1:]))
"""


def stock_round_trips(root: Path, sites: int, trips: int) -> list[float]:
    """Seconds for each trip, after one that is not counted."""
    return list(run_stock_app(root, sites, _APPS, {"trips": trips}, timeout=120 + 60 * trips))


def run_stock_app(root: Path, sites: int, source: str, config: dict[str, Any], timeout: float) -> Any:
    """Run the `server` and `client` that `source` defines, and return the JSON that the server writes to `result`."""
    app, home, result, port = root / "app", root / "home", root / "result.json", free_port()
    link = f"127.0.0.1:{port}"
    components = {"serverapp": "echo:server", "clientapp": "echo:client"}
    config = config | {"sites": sites, "result": str(result)}
    project = {
        "project": {"name": "echo", "version": "1.0.0"},
        "tool": {"flwr": {"app": {"publisher": "surlon", "components": components, "config": config}}},
    }
    for folder in (app, home):
        folder.mkdir(parents=True)
    (app / "echo.py").write_text(source)
    (app / "pyproject.toml").write_text(tomli_w.dumps(project))
    connection = {"default": "stock", "stock": {"address": link, "insecure": True}}
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": connection}))
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])

    with ExitStack() as stack:
        output = stack.enter_context((root / "stock.out").open("ab"))

        def spawn(home: Path, *command: object) -> subprocess.Popen[bytes]:
            environment = os.environ | SWITCHES | {"FLWR_HOME": str(home), "PATH": path}
            process = subprocess.Popen(
                list(map(str, command)), env=environment, stdout=output, stderr=output, process_group=0
            )
            stack.callback(_stop, process)
            return process

        spawn(home, "flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", port)
        wait_until(lambda: _listens(port), "the stock SuperLink")
        for node in range(sites):
            own = ("--host", "127.0.0.1", "--port", free_port(), "--node-config", f"site={node}")
            spawn(root / f"node-{node}", "flower-supernode", "--insecure", "--superlink", link, *own)
        if spawn(home, "flwr", "run", app, "stock").wait():
            raise RunError(f"`flwr run` failed:\n{(root / 'stock.out').read_text()[-2000:]}")
        wait_until(lambda: result.exists() and result.stat().st_size, "the stock app", timeout)
    return json.loads(result.read_text())


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(15)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
