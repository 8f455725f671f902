"""A few made-up patients, on whom a plug-in is tried before it sees a real one."""

from typing import NamedTuple

import numpy as np
import torch

from surlon.data.cohort.records import Records
from surlon.data.scans.descriptors import descriptor_count
from surlon.features.batches import Batch, make_batch
from surlon.features.scaling import public_scaling
from surlon.study.schema import Study

PATIENTS, VISITS, LANDMARKS = 5, 3, 2
"""All different, so that swapped axes show."""


class Change(NamedTuple):
    """What must not move the first patient's result at their last visit but one."""

    later: bool = False
    """Their last visit is another."""
    others: bool = False
    """So are all other patients' visits."""
    lengths: bool = False
    """Whoever is changed also has more visits."""


UNCHANGED = Change()


def example_records(study: Study, change: Change = UNCHANGED) -> Records:
    """With histories of several lengths. The second patient's first visit has no value and no scan."""
    changed = np.repeat([change.later, change.others], [1, PATIENTS - 1])
    counts = np.array([VISITS, VISITS, 2, VISITS, 1]) + 2 * change.lengths * changed
    owner = np.repeat(np.arange(PATIENTS), counts)
    place = np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
    redrawn, blank = changed[owner] & ((owner > 0) | (place >= VISITS - 1)), (owner == 1) & (place == 0)
    randoms = [np.random.default_rng(seed) for seed in np.column_stack([owner, place, redrawn])]
    scaling, numeric = public_scaling(study), len(study.data.numeric)
    levels = np.array(list(map(len, study.data.categorical.values())), np.int32)
    standard = np.array([random.normal(size=numeric) for random in randoms])
    codes = (np.array([random.random(len(levels)) for random in randoms]) * levels).astype(np.int32)
    scans = np.array([random.random(scaling.scan_mean.shape, np.float32) for random in randoms])
    described = len(study.data.images) * descriptor_count(study.scans)
    descriptors = np.array([random.standard_normal(described, np.float32) for random in randoms])
    standard[blank], codes[blank] = np.nan, -1
    return Records(
        patients=np.arange(PATIENTS).astype(str),
        keys=np.arange(PATIENTS, dtype=np.uint64) << np.uint64(33),
        offsets=np.append(0, counts.cumsum()),
        visit_time=(place + redrawn / 10) * study.prediction.horizons[0],
        numeric=scaling.table_mean[:numeric] + standard / scaling.table_gain[0, :numeric],
        categorical=codes,
        scan_index=np.where(~blank & bool(study.scan_channels), np.arange(len(owner)), -1),
        scans=scans if study.scan_channels else None,
        descriptors=descriptors if described else None,
    )


def example_batch(study: Study, dtype: torch.dtype = torch.float32, change: Change = UNCHANGED) -> Batch:
    """The first patient's first landmark sees every visit but the last, and their second sees all."""
    records, most = example_records(study, change), np.tile([VISITS - 1, VISITS], (PATIENTS, 1))
    at, visible = (most - 0.5) * study.prediction.horizons[0], np.minimum(most, np.diff(records.offsets)[:, None])
    return make_batch(study, public_scaling(study), records, at, visible, dtype=dtype)
