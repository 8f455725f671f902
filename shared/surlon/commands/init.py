from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Patients, Table
from surlon.core.errors import UserError

app = command_app()


@app.command(
    epilog=examples("surlon init visits.csv --out study.toml", "surlon init visits.csv --patients patients.csv")
)
def init(
    table: Table,
    out: Annotated[Path, typer.Option(help="The study file to write.")] = Path("study.toml"),
    patients: Patients = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet to read, if TABLE is a workbook with several.")] = None,
    patients_sheet: Annotated[
        str | None, typer.Option(help="The sheet to read, if --patients is a workbook with several.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="The character encoding of a text table, such as cp1252.")] = "utf-8",
) -> None:
    """Draft a study file from your data.

    The draft guesses which columns hold the patient's id, the times, the event and the inputs, and marks what it cannot
    tell with TO DECIDE. Read it through, and then run `surlon check`.
    """
    from surlon.workflows.drafting.draft import draft_study

    if out.exists():
        raise UserError(f"{out} exists already. Give --out another name, or remove it.")
    draft = draft_study(
        table, patients=patients, relative_to=out.parent, sheet=sheet, patients_sheet=patients_sheet, encoding=encoding
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8") as file:
        file.write(draft.text)
    typer.echo(f"Wrote {out}. It is a guess from the columns' names and values, so read it through.")
    for question in draft.questions:
        typer.echo(f"  To decide: {question}")
    typer.echo(f"Then run: surlon check {out}")
