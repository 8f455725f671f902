"""Choosing where a simulation runs."""

from dataclasses import dataclass
from importlib.util import find_spec

from surlon.core.errors import UserError

IN_PROCESS, RAY = "in-process", "ray"


@dataclass(frozen=True)
class Ray:
    """The Ray engine, for `simulate` and `compare`. `engine="ray"` stands for `Ray()`.

    Args:
        cluster: HOST:PORT of a running cluster's head, or "auto". By default a private Ray is started on this machine.
        workers: The most processes to use. By default one for each GPU, or without GPUs one for each core.

    Examples:
        >>> Ray(workers=2)
        Ray(cluster=None, workers=2)
    """

    cluster: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        if find_spec("ray") is None:
            raise UserError("--engine ray needs Ray, which is not installed. Run: pip install 'surlon[ray]'")
        if self.workers is not None and self.workers < 1:
            raise UserError(f"--workers is {self.workers}. Give 1 or more.")
        if self.cluster not in (None, "auto"):
            host, _, port = str(self.cluster).rpartition(":")
            if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 2**16):
                raise UserError(
                    f"--cluster is '{self.cluster}'. Give the HOST:PORT that `ray start --head` printed, or auto."
                )


Engine = str | Ray


def chosen_ray(engine: Engine, cluster: str | None = None, workers: int | None = None) -> Ray | None:
    """None stands for the in-process engine."""
    if isinstance(engine, Ray):
        return engine
    if engine == RAY:
        return Ray(cluster, workers)
    if engine != IN_PROCESS:
        raise UserError(f"There is no engine '{engine}'. Use {IN_PROCESS} or {RAY}.")
    if cluster is not None or workers is not None:
        raise UserError(
            f"{'--workers' if cluster is None else '--cluster'} is for Ray. Add --engine ray, or leave it out."
        )
    return None
