"""A patient's withdrawal of consent."""

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon_client.commands.options import Folder, Yes, asking

app = command_app()


@app.command()
def exclude(
    folder: Folder,
    patients: Annotated[list[str], typer.Argument(metavar="PATIENT...", help="The ids of those who have withdrawn.")],
    data_set: Annotated[
        str | None, typer.Option(help="Only this data set, if the same id is another person in the others.")
    ] = None,
    id_column: Annotated[
        str | None, typer.Option(help="The table's id column, if no study has read it and its name is unusual.")
    ] = None,
    yes: Yes = False,
) -> None:
    """Take patients out of every study, copy and cache, for good."""
    from surlon.core.terminal import progress_bars
    from surlon_client.exclusion import exclude as exclude_patients

    # A script is not asked: a withdrawal that waits for an answer would leave the patient in.
    ask = asking("Exclude these patients?", yes or not sys.stdin.isatty())
    with ExitStack() as bars:
        shown = []

        def confirm(text: str) -> bool:
            if agreed := ask(text):
                shown.append(bars.enter_context(progress_bars()))
            return agreed

        report = exclude_patients(
            folder, patients, confirm, data_set=data_set, id_column=id_column, watch=lambda *step: shown[0](*step)
        )
    if report is None:
        raise typer.Abort
    typer.echo(f"\n{report}")
