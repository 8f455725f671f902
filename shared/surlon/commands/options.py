"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

StudyFile = Annotated[Path, typer.Argument(help="The study file, such as `surlon init` drafts.", metavar="STUDY")]
ModelFolder = Annotated[Path, typer.Argument(help="The folder of a trained model, such as run/model.")]
Table = Annotated[
    Path,
    typer.Argument(
        help="A table with one row for each visit or patient, or a folder of scans in the BIDS or CAPS layout."
    ),
]
Patients = Annotated[
    Path | None, typer.Option(help="A second table with one row for each patient, such as demographics or outcomes.")
]
Landmark = Annotated[
    str | None,
    typer.Option(
        help="When the prediction is made, in the study's unit of time: one time, a list such as 12,24, or 'latest' "
        "for each patient's last visit. By default, the study's landmarks."
    ),
]
Horizons = Annotated[
    str | None,
    typer.Option(help="How far to look ahead from the landmark, such as 12,24. By default, the study's horizons."),
]
Device = Annotated[
    str,
    typer.Option(
        help="Where to compute: cpu, cuda, cuda:N for one of several GPUs, or auto for a GPU if there is one."
    ),
]
Evaluate = Annotated[
    Path | None,
    typer.Option(
        metavar="MODEL",
        help="Train nothing, and validate the trained model in this folder on all of the study's patients.",
    ),
]
Recalibrate = Annotated[
    bool,
    typer.Option(
        "--recalibrate",
        help="After validating a model, also save a copy whose overall level of risk is adjusted to these patients.",
    ),
]
