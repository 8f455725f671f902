"""Reading the studies that the coordinator has offered."""

import shlex

import typer

from surlon.cli import command_app
from surlon.core.errors import UserError
from surlon_client.commands.options import Folder

app = command_app()


@app.command()
def offers(folder: Folder) -> None:
    """List the offered studies that await your approval."""
    from surlon_client.offers import offered, open_offers

    files = open_offers(folder)
    for file in files:
        try:
            study = offered(file)
        except UserError as error:
            typer.echo(f"{error}\n  Delete this file, and have the study offered again.")
            continue
        privacy = f"private at ε = {study.privacy.epsilon:g}" if study.is_private else "NOT differentially private"
        typer.echo(f"Study {study.name!r}, {privacy}, with {', '.join(study.federation.sites)}")
        typer.echo(f"  surlon site approve {shlex.join([str(folder), str(file)])}")
    typer.echo("Read a file before you approve it. To decline, delete it." if files else "No study is on offer.")
