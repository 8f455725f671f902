"""Running studies at the sites."""

from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import Evaluate, Recalibrate
from surlon_server.commands.options import Folder

app = command_app()


def _tell(notice: str) -> None:
    from surlon.core.terminal import console

    console(stderr=True).print(notice, soft_wrap=True)


@app.command(epilog=examples("surlon server offer fed study.toml"))
def offer(folder: Folder, study: Annotated[Path, typer.Argument(help="The study file.")]) -> None:
    """Send a study to the hospitals for their approval.

    Run it again to see which of them have approved.
    """
    from surlon_server.offering import offer as offer_study

    for site, approved in offer_study(folder, study, tell=_tell).items():
        typer.echo(f"{site} has {'approved the study' if approved else 'the offer, and has not approved it yet'}.")


@app.command(epilog=examples("surlon server run fed study.toml --out run"))
def run(
    folder: Folder,
    study: Annotated[Path, typer.Argument(help="The study file that the sites have approved.")],
    out: Annotated[Path, typer.Option(help="A new folder for the results, or that of the run to resume.")],
    start_from: Annotated[
        Path | None,
        typer.Option(
            help="Start the network from the weights of the earlier run in this folder. A private study cannot."
        ),
    ] = None,
    evaluate: Evaluate = None,
    recalibrate: Recalibrate = False,
) -> None:
    """Train and test a model across the hospitals.

    Every site of the study must have approved it, and `surlon server start` must be running. The command waits for any
    site that is not connected. If it is interrupted, the same command resumes the run.
    """
    from surlon.core.terminal import progress_bars
    from surlon.reports.closing import print_summary
    from surlon_server.deployed import run_deployed

    with progress_bars() as watch:
        finished = run_deployed(
            folder,
            study,
            out,
            start_from=start_from,
            evaluate=evaluate,
            recalibrate=recalibrate,
            watch=watch,
            tell=_tell,
        )
    if finished:
        print_summary(finished.summary)
    typer.echo(f"The run has finished. Report: {out / 'report.html'}")
