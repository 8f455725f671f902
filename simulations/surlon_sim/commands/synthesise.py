import shlex
from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app

app = command_app()


@app.command()
def synthesise(
    name: Annotated[str, typer.Argument(help="atrophy, texture or lesion.")],
    out: Annotated[Path, typer.Option(help="A new folder for the BIDS data and the study file.")],
    patients: Annotated[int, typer.Option(min=1, max=1_000_000, help="Over all four hospitals.")] = 700,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives other patients.")] = 0,
    volume: Annotated[bool, typer.Option("--volume", help="Whole brains, in place of one coronal slice.")] = False,
) -> None:
    """Write a synthetic study of repeated brain scans, whose true risk is known, as NIfTI in BIDS."""
    from surlon.core.terminal import console
    from surlon_sim.cohorts import writing

    study = writing.synthesise(name, out, patients=patients, seed=seed, volume=volume)
    console().print(f"Next: surlon simulate {shlex.quote(str(study))} --out run", soft_wrap=True)
