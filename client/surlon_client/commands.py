"""`surlon site …`"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app
from surlon.core.errors import UserError

app = command_app("Take part in studies as a hospital.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]


def _asking(question: str, yes: bool) -> Callable[[str], bool]:
    def confirm(text: str) -> bool:
        typer.echo(text)
        try:
            return yes or typer.confirm(f"\n{question}")
        except typer.Abort:
            if sys.stdin.isatty():
                raise
            raise UserError("Nothing was changed, because nobody could be asked. To agree, add --yes.") from None

    return confirm


@app.command()
def init(
    folder: Folder,
    name: Annotated[str, typer.Option(help="The name by which the coordinator and the other sites know this one.")],
    data: Annotated[Path, typer.Option(help="The site's visit table, or its BIDS folder.")],
    monitoring_listen: Annotated[str, typer.Option(help="The address for metrics and health checks.")] = "127.0.0.1",
) -> None:
    """Make a site's folder: site.toml, its private keys, and a public request.json."""
    from surlon_client.folder import init_site

    member = init_site(folder, name, data, monitoring_listen=monitoring_listen)
    typer.echo(f"Review the policy in {folder / 'site.toml'}, and send {folder / 'request.json'} to the coordinator.")
    typer.echo(f"Its fingerprint is {member.fingerprint}.")


@app.command()
def join(
    folder: Folder,
    federation: Annotated[Path, typer.Argument(help="The federation.json from the coordinator.")],
    yes: Yes = False,
) -> None:
    """Pin the coordinator's address and certificate authority, and the other sites' keys."""
    from surlon_client.folder import join as join_federation

    if not join_federation(folder, federation, _asking("Is the fingerprint confirmed?", yes)):
        raise typer.Abort
    typer.echo(f"Joined. `surlon site test {folder}` tries the connection.")


@app.command()
def test(folder: Folder) -> None:
    """Try the connection: DNS, proxy, TLS, clock and enrolment."""
    from surlon_client.diagnosis import diagnose

    for finding in diagnose(folder):
        if not finding.passed:
            raise UserError(f"{finding.stage}: {finding.detail}")
        typer.echo(f"ok  {finding.stage}: {finding.detail}")


@app.command()
def approve(
    folder: Folder,
    study: Annotated[Path, typer.Argument(help="The study file from the coordinator.")],
    data_set: Annotated[str | None, typer.Option(help="Which data set of site.toml, if it has several.")] = None,
    yes: Yes = False,
    trust_coordinator: Annotated[
        bool,
        typer.Option(
            "--trust-coordinator",
            help="Accept a study without epsilon. A coordinator that alters its software can then work out records.",
        ),
    ] = False,
) -> None:
    """Check the local data, say what will leave the site, and approve a study."""
    from surlon.core.terminal import progress_bars
    from surlon_client.approval import approve as approve_study

    with ExitStack() as bars:
        watch, ask = bars.enter_context(progress_bars()), _asking("Approve this study?", yes)

        def confirm(text: str) -> bool:
            bars.close()
            return ask(text)

        approved = approve_study(
            folder, study, confirm, trust_coordinator=trust_coordinator, data_set=data_set, watch=watch
        )
        if not approved:
            raise typer.Abort
    typer.echo(f"\nApproved. `surlon site withdraw {folder} {approved[:12]}` ends it.")


@app.command()
def withdraw(
    folder: Folder, study: Annotated[str, typer.Argument(help="The study file, or the hash that `status` shows.")]
) -> None:
    """Stop answering for a study, at once."""
    from surlon_client.approval import withdraw as withdraw_study

    typer.echo(f"Study {withdraw_study(folder, study)[:12]} is withdrawn, and its runs are closed.")


@app.command()
def start(folder: Folder) -> None:
    """Connect to the coordinator and answer for approved studies. Stays in the foreground."""
    from surlon_client.node import start_site

    start_site(folder)


@app.command()
def status(folder: Folder) -> None:
    """Show the connection, the approved studies, their runs and warnings, and the audit log's state."""
    from surlon_client.status import site_status

    typer.echo(site_status(folder))


@app.command()
def health(folder: Folder) -> None:
    """Exit with 0 if the running node is connected, and with 1 if not."""
    from surlon.service.monitoring import is_healthy
    from surlon_client.folder import SiteFolder

    raise typer.Exit(0 if is_healthy(SiteFolder.existing(folder).endpoints) else 1)
