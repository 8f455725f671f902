from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon.commands.options import Patients, StudyFile
from surlon.core.errors import UserError

app = command_app()


@app.command()
def check(
    study: StudyFile,
    data: Annotated[
        Path | None, typer.Option(help="A table, or a BIDS or CAPS folder, in place of the study's.")
    ] = None,
    patients: Patients = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the page and its files. By default STUDY-check, here.")
    ] = None,
) -> None:
    """Read everything, report every problem, and summarise the cohort."""
    from surlon.api.checking import check
    from surlon.core.terminal import print_table, progress_bars
    from surlon.data.study_file import load_study

    loaded = load_study(study)
    if patients:
        loaded = loaded.with_settings(data={"patients": patients})
    with progress_bars() as watch:
        found = check(loaded, data, watch=watch)
    for problem in found.problems:
        typer.echo(problem, err=True)
    for note in found.notes:
        typer.echo(f"Note: {note}")
    for table in found.tables:
        if table.rows:
            print_table(table.title, table.header, table.rows)
        if table.advice:
            typer.echo(f"{table.advice}\n")
    if found.tables or found.scans:
        typer.echo(f"Wrote {', '.join(map(str, found.write(out or Path(f'{study.stem}-check'))))}.")
    if found.problems:
        raise UserError(f"{found.headline} See the list above.")
    typer.echo(found.headline)
