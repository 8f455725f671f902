"""Whole made-up heads as raw scans: the template's brain in each patient's own shape, inside a skull and a scalp."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import ndimage

from surlon.core.terminal import Watcher, unwatched
from surlon.data.scans.sampling import Sampler, scaling
from surlon.data.scans.shaping import resize
from surlon.data.scans.template import read_mni152
from surlon.data.scans.volumes import Volume
from surlon_sim.cohorts.atrophy import HIPPOCAMPI
from surlon_sim.cohorts.bids import write_tables
from surlon_sim.cohorts.rescans import Head, Protocol, save_scan

GRID, SHAPE = scaling(2, (-99, -133, -91)), (100, 116, 100)
PROTOCOLS = {"A": Protocol(), "B": Protocol(contrast=0.85, noise=0.03), "C": Protocol(contrast=1.15, blur_mm=0.8)}
"""By hospital."""
_LAYERS_MM, _LAYERS = (0, 3, 7, 9, 12, 14), (0.25, 0.15, 0.1, 1.1, 0.9, 0)
"""From the brain outwards: fluid, bone, scalp and air."""
_SHAPE_VOXELS, _SIZE_SPREAD, _MEAN_SIZE = 1.0, 0.03, 0.92
_YEARLY_LOSS, _YEARLY_SPREAD, _RISK_SPREAD = 0.03, 0.015, 1.3
_MEDIAN_MONTHS, _LAST_MONTH = 36, 84

STUDY_FILE = """\
name = "Atrophy in whole heads"

[data]
path = "bids"
site = "hospital"
patient = "participant_id"
visit_time = "month"
time = "followup"
event = "event"
time_unit = "months"
image = "T1w"           # heads get morphometry, with no further setting

[prediction]
landmarks = [18]
horizons = [24, 48]

[evaluation]
test_fraction = 0.33
"""


@cache
def _template_head() -> NDArray[np.float32]:
    brain = Sampler(read_mni152()).averaged(2).on(GRID, SHAPE)
    brain /= np.percentile(brain[brain > 0], 90)
    outside = 2 * ndimage.distance_transform_edt(~ndimage.binary_fill_holes(brain > _LAYERS[0]))
    return np.where(outside > 0, np.interp(outside, _LAYERS_MM, _LAYERS), brain).astype(np.float32)


def made_up_head(random: np.random.Generator) -> tuple[Head, NDArray[np.float32]]:
    """A head, and from 0 to 1 where its hippocampi lie."""
    knots = random.normal(0, _SHAPE_VOXELS, (3, 8, 8, 8)).astype(np.float32)
    voxels = np.indices(SHAPE, np.float32) + [resize(axis, SHAPE) for axis in knots]
    points = (GRID[:3, :3] @ voxels.reshape(3, -1) + GRID[:3, 3:]).T.astype(np.float32)
    region = (2 * HIPPOCAMPI.around(torch.from_numpy(points))[0]).clamp(max=1).numpy().reshape(SHAPE)
    affine = scaling(random.normal(_MEAN_SIZE, _SIZE_SPREAD, 3)) @ GRID
    return Head(Volume(ndimage.map_coordinates(_template_head(), voxels, order=1), affine)), region


def write_heads(folder: Path, patients: int, seed: int = 0, watch: Watcher = unwatched) -> pd.Series:
    """Write two scans a patient in BIDS, and study.toml.

    Returns each patient's true risk score, which the pace of the hippocampi's shrinking sets.
    """
    random = np.random.default_rng([seed, 3])
    pace, month = random.standard_normal(patients), random.uniform(12, 18, patients).round(1)
    onset = random.exponential(_MEDIAN_MONTHS / np.log(2), patients) / np.exp(_RISK_SPREAD * pace)
    people = pd.DataFrame(
        {
            "participant_id": np.char.mod("sub-%03d", np.arange(patients) + 1),
            "hospital": np.resize(list(PROTOCOLS), patients),
            "followup": 18 + np.minimum(onset, _LAST_MONTH).round(2) + 0.01,
            "event": (onset < _LAST_MONTH).astype(int),
        }
    )
    visits = pd.concat([people.assign(month=0.0), people.assign(month=month)], ignore_index=True)
    paths = write_tables(visits, _RISK_SPREAD * pace, folder / "bids")

    def scan_twice(patient: int) -> None:
        own = np.random.default_rng([seed, 4, patient])
        head, region = made_up_head(own)
        loss = region * np.float32((_YEARLY_LOSS + _YEARLY_SPREAD * pace[patient]) * month[patient] / 12)
        for row, moved in ((patient, None), (patients + patient, head.displacement(loss))):
            save_scan(head.scan(moved, PROTOCOLS[people["hospital"][patient]], own), paths[row])

    with ThreadPoolExecutor(2) as pool:
        for done, _ in enumerate(pool.map(scan_twice, range(patients)), 1):
            watch("Simulating heads", done, patients)
    (folder / "study.toml").write_text(STUDY_FILE, encoding="utf-8")
    return pd.Series(_RISK_SPREAD * pace, index=people["participant_id"])
