"""Ray is only ever started inside a network namespace that has nothing but loopback."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The namespace of processes ends with the script, and takes Ray and the SuperLink with it.
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_TRACE = "strace --follow-forks --seccomp-bpf -qq -s0 -e signal=none -e trace=bind,connect,sendto,sendmsg,sendmmsg"
LOOPBACK = {"127.0.0.1", "::1"}


@dataclass(frozen=True)
class Isolated:
    output: str
    bound: set[str]
    tried: set[str]
    """Every address that some process tried to reach."""


def run_isolated(script, folder, **variables):
    if missing := [name for name in ("ray", "unshare", "ip", "strace") if not shutil.which(name, path=_path())]:
        pytest.skip(f"{', '.join(missing)} is not installed")
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("making a network namespace needs root")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("FLWR_", "RAY_"))}
    environment |= {"PATH": _path(), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "200"}
    environment |= {"XDG_STATE_HOME": str(folder), "RAY_TMPDIR": "/mnt", **variables}
    # A temporary folder with a short path, as Ray's sockets need, which also ends with the namespace.
    script = f"set -eu; ip link set lo up; mount -t tmpfs tmpfs /mnt\n{script}"
    command = [*_TRACE.split(), "-o", "trace", *_UNSHARE, "bash", "-c", script]
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=900,
    )
    assert done.returncode == 0, done.stdout
    calls = re.findall(r'(\w+)\(.*sa_family=AF_INET6?,.*?"(?:::ffff:)?([^"]+)"', (folder / "trace").read_text())
    bound = {address for call, address in calls if call == "bind"}
    tried = {address for call, address in calls if call != "bind"}
    assert "127.0.0.1" in bound & tried, "the trace shows nothing"
    return Isolated(done.stdout, bound, tried)


def _path():
    return os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
