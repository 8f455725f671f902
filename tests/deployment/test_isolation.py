"""The documented commands from nothing to a trained model, traced inside a network namespace that has only loopback."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deployment.cohort import needs_nginx, write_cohort, write_study

SCRIPT = """
set -eu
ip link set lo up
surlon server init server --host 127.0.0.1 --port 8443
for site in east north west; do surlon site init $site --name $site --data "$1/$site.csv"; done
surlon server enrol server */request.json
surlon server start server &
for site in east north west; do
    surlon site join $site server/federation.json --yes
    surlon site approve $site study.toml --yes --trust-coordinator
    surlon site start $site &
done
surlon server run server study.toml --out run
surlon site test east
surlon site status east
surlon server status server
cat server/state/nginx.conf
"""
# The namespace of processes ends with the script, and takes the services with it.
NAMESPACE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@needs_nginx
def test_nothing_tries_any_address_but_the_coordinator_s(tmp_path):
    if missing := [program for program in ("unshare", "ip", "strace") if not shutil.which(program)]:
        pytest.skip(f"{', '.join(missing)} is not installed")
    if subprocess.run([*NAMESPACE, "true"], capture_output=True).returncode:
        pytest.skip("making a network namespace needs root")
    tables = write_cohort(tmp_path)
    write_study(tmp_path / "study.toml", model={"kind": "cox", "linear_path": True})
    environment = {key: value for key, value in os.environ.items() if not key.startswith("FLWR_")} | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "OMP_NUM_THREADS": "1",
        "HTTPS_PROXY": "http://127.0.0.2:3128",
    }
    trace = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", "-s0", "-o", "trace", "-e", "signal=none"]
    trace += ["-e", "trace=connect,sendto,sendmsg,sendmmsg"]
    command = [*trace, *NAMESPACE, "bash", "-c", SCRIPT, "script", tables["east"].parent]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8", timeout=600)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert (tmp_path / "run" / "report.html").exists()
    pattern = r'sa_family=AF_INET6?, sin6?_port=htons\((\d+)\).*?"(?:::ffff:)?([^"]+)"'
    tried = {f"{host}:{port}" for port, host in re.findall(pattern, (tmp_path / "trace").read_text())}
    # Besides the public port: nginx to the SuperLink, and `status` to the health service of its own process.
    within_a_machine = set(re.findall(r"(?:server|health at) (127\.0\.0\.1:\d+)", done.stdout))
    assert tried - within_a_machine == {"127.0.0.1:8443"}
