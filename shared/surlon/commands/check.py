from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Patients, StudyFile
from surlon.core.errors import UserError

app = command_app()


@app.command(epilog=examples("surlon check study.toml"))
def check(
    study: StudyFile,
    data: Annotated[
        Path | None,
        typer.Option(help="Check this table, or BIDS or CAPS folder, instead of the one that the study names."),
    ] = None,
    patients: Patients = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The folder for check.html and its plots. By default, study.toml gives study-check."),
    ] = None,
) -> None:
    """Check a study's data, and describe the cohort.

    This reads every table and scan, and lists all problems in one pass. It then counts the patients and events at each
    landmark (a time at which the study makes predictions). Nothing is trained.
    """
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
