"""Options that say where a simulation runs."""

from typing import Annotated

import typer

EngineName = Annotated[
    str,
    typer.Option(
        "--engine",
        help="How to run the simulated sites: in-process, or ray to spread them over many cores or machines.",
    ),
]
Cluster = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="With --engine ray: the address of a running Ray cluster, or auto to find one. By default, Ray starts on "
        "this machine.",
    ),
]
