"""A patient's withdrawal of consent."""

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon_client.commands.options import Folder, Yes, asking

app = command_app()


@app.command(epilog=examples("surlon site exclude site 0412 0977"))
def exclude(
    folder: Folder,
    patients: Annotated[
        list[str], typer.Argument(metavar="PATIENT...", help="The patients' ids, as your data have them.")
    ],
    data_set: Annotated[
        str | None,
        typer.Option(
            help="Exclude them from this data set of site.toml alone. Use it if the same id is another person in the "
            "others."
        ),
    ] = None,
    id_column: Annotated[
        str | None,
        typer.Option(
            help="The column that holds the ids. It is needed only if its name is unusual and no approved study names "
            "it."
        ),
    ] = None,
    yes: Yes = False,
) -> None:
    """Remove patients who have withdrawn their consent.

    They are left out of every study, now and later, and erased from the site's copies, caches and logs. This cannot be
    undone. Run it before you take them out of your own export, which it does not change.
    """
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
