"""A user's script for a running cluster. It is run inside the namespace, and leaves its results in files."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import ray

from surlon.cli import app
from surlon.core.errors import UserError
from surlon_sim import Ray, simulate
from surlon_sim.scale_out.session import ray_session


def kill_the_worker(stage, done, total, loss=None):
    if "network" in stage and done == 2 and not Path("killed").exists():
        # The namespace holds only this test's processes.
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(FileNotFoundError, ProcessLookupError):
                if (process / "cmdline").read_bytes().startswith(b"ray::ClientAppActor"):
                    os.kill(int(process.name), signal.SIGKILL)
                    Path("killed").touch()


def fail_in_a_task():
    def mistake():
        raise UserError("Mend it.")

    with ray_session(None):
        ray.get(ray.remote(mistake).remote())


def keep_refusal(name, job, *arguments, **options):
    try:
        job(*arguments, **options)
    except UserError as error:
        Path(name).write_text(str(error))


if __name__ == "__main__":
    cluster = sys.argv[1]
    simulate("data/study.toml", "run", device="cpu", engine=Ray(cluster, workers=1), watch=kill_the_worker)
    compare = "compare data/study.toml --out compared --models cox --inputs all,table --folds 2 --device cpu"
    app([*compare.split(), "--engine", "ray", "--cluster", cluster, "--workers", "1"], standalone_mode=False)

    with ray.init(cluster):
        simulate("data/private.toml", "private", device="cpu", engine=Ray(workers=1))
        # The cluster claims a GPU that only the worker finds to be missing.
        keep_refusal("no-gpu", simulate, "data/study.toml", device="cuda", engine="ray")
        keep_refusal("task", fail_in_a_task)
        release = Path("other/surlon-0.0.1.dist-info")
        release.mkdir(parents=True)
        (release / "METADATA").write_text("Name: surlon\nVersion: 0.0.1\n")
        sys.path.insert(0, "other")
        keep_refusal("other-release", simulate, "data/study.toml", engine="ray")
        Path("still-connected").write_text(str(ray.is_initialized()))
    keep_refusal("no-cluster", simulate, "data/study.toml", engine=Ray("127.0.0.1:9"))
