"""A few made-up patients, on whom a plug-in is tried before it sees a real one."""

import numpy as np
import torch

from surlon.data.cohort.records import Records
from surlon.features.batches import Batch, make_batch
from surlon.features.scaling import public_scaling
from surlon.study.schema import Study

PATIENTS, VISITS, LANDMARKS = 5, 3, 2
"""All different, so that swapped axes show."""


def example_records(study: Study, later: int = 0, others: int = 0) -> Records:
    """`later` redraws the first patient's last visit, and `others` every other patient."""
    draws = np.repeat([0, later, others], [VISITS - 1, 1, (PATIENTS - 1) * VISITS])
    randoms, scaling = [np.random.default_rng(seed) for seed in enumerate(draws.tolist())], public_scaling(study)
    numeric, levels = len(study.data.numeric), np.array(list(map(len, study.data.categorical.values())), np.int32)
    standard = np.array([random.normal(size=numeric) for random in randoms])
    scans = np.array([random.random(scaling.scan_mean.shape, np.float32) for random in randoms])
    return Records(
        patients=np.arange(PATIENTS).astype(str),
        keys=np.arange(PATIENTS, dtype=np.uint64) << np.uint64(33),
        offsets=np.arange(PATIENTS + 1) * VISITS,
        visit_time=(np.arange(len(draws)) % VISITS + draws / 10) * study.prediction.horizons[0],
        numeric=scaling.table_mean[:numeric] + standard / scaling.table_gain[0, :numeric],
        categorical=(np.array([random.random(len(levels)) for random in randoms]) * levels).astype(np.int32),
        scan_index=np.arange(len(draws)) if study.scan_channels else np.full(len(draws), -1),
        scans=scans if study.scan_channels else None,
    )


def example_batch(study: Study, dtype: torch.dtype = torch.float32, later: int = 0, others: int = 0) -> Batch:
    """The first landmark sees every visit but the last, and the second sees all."""
    visible = np.tile([VISITS - 1, VISITS], (PATIENTS, 1))
    at = (visible - 0.5) * study.prediction.horizons[0]
    return make_batch(study, public_scaling(study), example_records(study, later, others), at, visible, dtype=dtype)
