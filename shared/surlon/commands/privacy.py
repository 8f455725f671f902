from typing import Annotated

import typer

from surlon.cli import command_app, examples
from surlon.commands.options import StudyFile

app = command_app("Plan a study under differential privacy.")


@app.callback()
def _group() -> None:
    """Keeps `plan` a sub-command: Typer would otherwise make the only one the command itself."""


@app.command(epilog=examples("surlon privacy plan study.toml --sites 3"))
def plan(
    study: StudyFile,
    sites: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many sites take part. By default, those in the study's [federation] sites, or else its "
            "[simulation] sites.",
        ),
    ] = None,
) -> None:
    """Show how a study would spend its privacy budget.

    The study must set [privacy] epsilon. This lists everything that a site would send, and the noise that it would add.
    No data are read, and nothing is spent.
    """
    from surlon.core.errors import UserError
    from surlon.core.terminal import console, print_table
    from surlon.data.study_file import load_study
    from surlon.questions.plan import private_plan
    from surlon.reports.privacy import ABOUT_RELEASES, in_plain_words, release_contents, release_table

    loaded = load_study(study)
    if loaded.data.images and loaded.scans.is_undecided:
        console().print(
            "This plan takes the scans to be plain intensities. A study of heads or of pictures spends the same ε, but "
            "divides it differently: set [scans] method to see how."
        )
    try:
        lines = list(in_plain_words(loaded, sites or len(loaded.federation.sites) or loaded.simulation.sites))
    except UserError as error:
        raise UserError(f"{study}: {error}") from error
    budget = private_plan(loaded).budget
    table = release_table(budget)
    print_table("Everything that each site sends", table.header, table.rows)
    for line in (ABOUT_RELEASES, *release_contents(budget), "", *lines):
        console().print(line)
