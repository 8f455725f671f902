import shlex
from pathlib import Path
from typing import Annotated

import typer

from surlon.cli import command_app, examples

app = command_app()


@app.command(epilog=examples("surlon synthesise atrophy --out atrophy"))
def synthesise(
    name: Annotated[
        str,
        typer.Argument(
            help="What sets the risk: atrophy (how fast the hippocampi shrink), texture (a fine pattern in the white "
            "matter), lesion (how fast one grows) or heads (atrophy, in raw scans of whole heads)."
        ),
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the BIDS data and the study file.")],
    patients: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="The number of patients, over all the hospitals.")
    ] = 700,
    seed: Annotated[int, typer.Option(min=0, help="The random seed. Another seed gives other patients.")] = 0,
    volume: Annotated[
        bool, typer.Option("--volume", help="Write whole 3D brains, instead of one coronal slice of each.")
    ] = False,
) -> None:
    """Make up a study of repeated brain scans.

    The scans are written as NIfTI files in the BIDS layout, with a study file. Each patient's true risk is known, so a
    model can be judged against it.
    """
    from surlon.core.terminal import console
    from surlon_sim.cohorts import writing

    study = writing.synthesise(name, out, patients=patients, seed=seed, volume=volume)
    console().print(f"Next: surlon simulate {shlex.quote(str(study))} --out run", soft_wrap=True)
