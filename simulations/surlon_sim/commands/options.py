"""Options that say where a simulation runs."""

from typing import Annotated

import typer

EngineName = Annotated[str, typer.Option("--engine", help="in-process, or ray to use many cores or machines.")]
Cluster = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="A running Ray cluster, or auto. By default Ray starts on this machine."),
]
