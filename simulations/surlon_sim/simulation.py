"""A study on a simulated federation."""

from functools import partial
from pathlib import Path

import pandas as pd

from surlon.core.devices import resolve_device
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.data.study_file import StudySource, load_study
from surlon.models.fitted import FittedModel
from surlon_server.run import Run, run_study
from surlon_server.run_folder import claim
from surlon_server.validation import ValidationTask
from surlon_sim.in_process import federate
from surlon_sim.partitions import partition
from surlon_sim.scale_out.engine import IN_PROCESS, Engine, chosen_ray


def simulate(
    study: StudySource,
    out: Path | str | None = None,
    *,
    data: pd.DataFrame | Records | Path | str | None = None,
    evaluate: FittedModel | Path | str | None = None,
    recalibrate: bool = False,
    device: str = "auto",
    engine: Engine = IN_PROCESS,
    watch: Watcher = unwatched,
) -> Run:
    """Train and evaluate `study`, with its patients shared out among simulated sites.

    `data` takes the place of `[data] path`. With `out`, which must be new or empty, the run folder is written there.
    `evaluate` is a trained model to test on every patient instead, and with `recalibrate` to give their level of risk.
    With `engine="ray"`, or a `Ray` that names a cluster, the sites work side by side in processes of their own.
    """
    settings = load_study(study)
    if ray := chosen_ray(engine):
        from surlon_sim.scale_out.sites import federate_on_ray

        federated = partial(federate_on_ray, ray, device=device, watch=watch)
    else:
        federated = partial(federate, device=resolve_device(device))
    task = ValidationTask.of(settings, evaluate, recalibrate)
    job = task.run if task else run_study
    folder = None if out is None else Path(out)
    if folder is not None:
        claim(folder)
    records = data if isinstance(data, Records) else read_records(settings, data, watch=watch)
    return federated(
        settings,
        partition(records, settings),
        lambda federation, checkpoint: job(settings, federation, checkpoint, folder, watch),
    )
