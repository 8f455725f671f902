"""A study on a simulated federation."""

from functools import partial
from pathlib import Path

import pandas as pd

from surlon.core.devices import resolve_device
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.data.study_file import StudySource, load_study
from surlon.features.workspace import Workspace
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

    Args:
        study: A study, its TOML file, or a mapping of the same shape.
        out: A new or empty folder for the model, the metrics and the report. By default nothing is written.
        data: The visit table, in place of `[data] path`.
        evaluate: A trained model, or its folder, to test on every patient in place of training one.
        recalibrate: With `evaluate`, also give that model these patients' level of risk.
        device: "auto", "cpu" or "cuda".
        engine: With "ray", or a `Ray` that names a cluster, the sites work side by side in processes of their own.
        watch: Called with the stage, the steps done and their total, to show progress.

    Returns:
        The run: its `model`, its `metrics` as a data frame, and the `summary` that the report shows.

    Examples:
        >>> import numpy as np, pandas as pd
        >>> rng = np.random.default_rng(0)
        >>> age = rng.normal(70, 8, 400)
        >>> months = rng.exponential(30 * np.exp((70 - age) / 8))
        >>> table = pd.DataFrame({"age": age, "months": months.clip(max=60), "died": months < 60})
        >>> study = {
        ...     "data": {"time": "months", "event": "died", "time_unit": "months", "numeric": ["age"]},
        ...     "model": {"kind": "cox"},
        ...     "prediction": {"landmarks": [0], "horizons": [12]},
        ... }
        >>> run = simulate(study, data=table)
        >>> print(run.summary.evaluation.mean("auc") > 0.7)
        True
    """
    settings = load_study(study)
    if ray := chosen_ray(engine):
        from surlon_sim.scale_out.sites import federate_on_ray

        federated = partial(federate_on_ray, ray, device=device, watch=watch)
    else:
        federated = partial(federate, device=resolve_device(device))
    task = ValidationTask.of(settings, evaluate, recalibrate)
    if task:
        trained = task.model.study.scans
        settings = settings.with_settings(scans={"registration": trained.registration})
        settings = settings.with_scans_found(trained.prepared_as)
    job = task.run if task else run_study
    folder = None if out is None else Path(out)
    if folder is not None:
        claim(folder)
    records = data if isinstance(data, Records) else read_records(settings, data, watch=watch)
    return federated(
        settings,
        partition(records, settings),
        lambda federation, checkpoint: job(
            settings, federation, checkpoint, folder, watch, [Workspace(settings, records)]
        ),
    )
