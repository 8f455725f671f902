"""What several of a site's commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from surlon.core.errors import UserError

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder, which `surlon site init` makes.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]


def asking(question: str, yes: bool) -> Callable[[str], bool]:
    def confirm(text: str) -> bool:
        typer.echo(text)
        try:
            return yes or typer.confirm(f"\n{question}")
        except typer.Abort:
            if sys.stdin.isatty():
                raise
            raise UserError(
                "Nothing was changed, because this step needs a confirmation and no answer was given. To agree, add "
                "--yes."
            ) from None

    return confirm
