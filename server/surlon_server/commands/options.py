"""What several of the coordinator's commands share."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[
    Path, typer.Argument(metavar="DIR", help="The coordinator's folder, which `surlon server init` makes.")
]
