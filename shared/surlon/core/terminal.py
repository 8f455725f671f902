"""Progress bars and tables. Text from users' files is never read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table


class Watcher(Protocol):
    """Told how far a stage of a long job has come. `total` is an upper limit: a stage may stop early."""

    def __call__(self, stage: str, done: int, total: int, loss: float | None = None) -> None: ...


def unwatched(stage: str, done: int, total: int, loss: float | None = None) -> None:
    """The `Watcher` that shows nothing."""


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


@contextmanager
def progress_bars(show: bool = True) -> Iterator[Watcher]:
    """A `Watcher` that draws a bar on a terminal, and prints one line for each stage anywhere else."""
    if not show:
        yield unwatched
        return
    screen = console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[loss]}"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bars:
        task = bars.add_task("", loss="", visible=False)

        def watch(stage: str, done: int, total: int, loss: float | None = None) -> None:
            if stage != bars.tasks[0].description:
                bars.reset(task, description=stage, visible=True, loss="")
                if not screen.is_terminal:
                    screen.print(stage)
            bars.update(task, completed=done, total=total, loss="" if loss is None else f"loss {loss:.4f}")

        yield watch


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # As the table's own title, it would be wrapped to the table's width.
    console().print(title, style="italic")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)
