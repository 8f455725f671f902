"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

StudyFile = Annotated[Path, typer.Argument(help="The study file.", metavar="STUDY")]
ModelFolder = Annotated[Path, typer.Argument(help="A run's model folder.")]
Table = Annotated[Path, typer.Argument(help="The visit table, or a BIDS or CAPS folder.")]
Patients = Annotated[Path | None, typer.Option(help="A second table, with one row a patient.")]
Landmark = Annotated[
    str | None, typer.Option(help="A time, a list of times, or 'latest' for each last visit. By default the study's.")
]
Horizons = Annotated[str | None, typer.Option(help="Times after the landmark, such as 12,24. By default the study's.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Evaluate = Annotated[
    Path | None, typer.Option(metavar="MODEL", help="Test this trained model on every patient, instead of training.")
]
Recalibrate = Annotated[
    bool, typer.Option("--recalibrate", help="Also write the tested model with these patients' level of risk.")
]
