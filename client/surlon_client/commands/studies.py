"""Approving studies, and ending them."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon_client.commands.options import Folder, Yes, asking

app = command_app()


@app.command(epilog=examples("surlon site approve site study.toml --expires 90d"))
def approve(
    folder: Folder,
    study: Annotated[Path, typer.Argument(help="The study file from the coordinator.")],
    data_set: Annotated[
        str | None, typer.Option(help="The data set that the study may use, if site.toml lists several.")
    ] = None,
    approver: Annotated[
        str | None,
        typer.Option(
            help="The name of the person who approves, for the audit log. By default, the user account's name."
        ),
    ] = None,
    expires: Annotated[
        str | None,
        typer.Option(
            help="When the approval ends: its last day, such as 2030-12-31, or a duration such as 12h, 90d or 26w."
        ),
    ] = None,
    yes: Yes = False,
    trust_coordinator: Annotated[
        bool,
        typer.Option(
            "--trust-coordinator",
            help="Accept a study without differential privacy. A coordinator that alters its software can then work "
            "out single patients' records.",
        ),
    ] = False,
) -> None:
    """Review a study, and approve it.

    This checks the site's data and policy against the study, says what would leave the hospital, and asks before it
    approves. The site answers the coordinator only for approved studies.
    """
    from surlon.core.terminal import progress_bars
    from surlon_client.approval import approve as approve_study

    with ExitStack() as bars:
        watch, ask = bars.enter_context(progress_bars()), asking("Approve this study?", yes)

        def confirm(text: str) -> bool:
            bars.close()
            return ask(text)

        approved = approve_study(
            folder,
            study,
            confirm,
            trust_coordinator=trust_coordinator,
            data_set=data_set,
            approver=approver,
            expires=expires,
            watch=watch,
        )
        if not approved:
            raise typer.Abort
    typer.echo(f"\nApproved. `surlon site withdraw {folder} {approved[:12]}` ends it.")


@app.command()
def withdraw(
    folder: Folder,
    study: Annotated[str, typer.Argument(help="The study file, or the study's hash as `surlon site status` shows it.")],
) -> None:
    """Withdraw the approval of a study.

    The site stops answering for it at once, and its unfinished runs cannot be resumed.
    """
    from surlon_client.approval import withdraw as withdraw_study

    typer.echo(f"Study {withdraw_study(folder, study)[:12]} is withdrawn, and its runs are closed.")
