"""The patches' statistics against plain loops, and what the encoder learns from them."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.ndimage import gaussian_filter

from surlon.data.cohort.roles import Selection
from surlon.features.example import example_batch
from surlon.features.patch_statistics import Widths, patch_statistics
from surlon.features.patches import Patching
from surlon.models.predictor import build_network
from surlon_sim.cohorts.lesion import lesion_study
from surlon_sim.cohorts.synthetic import SyntheticCohort
from surlon_sim.subsets import train_on


def tails(values):
    offsets = values - values.mean()
    sides = [np.sqrt(np.mean(np.where(sign * offsets > 0, offsets, 0) ** 2)) for sign in (1, -1)]
    return np.array([values.mean(), offsets.max(), offsets.min(), *sides])


@pytest.mark.parametrize(("channels", "patch"), [(1, (4, 6)), (2, (3, 2, 4))])
def test_the_statistics_are_those_of_a_loop_over_patches(channels, patch):
    random, grid = np.random.default_rng(0), (2,) * len(patch)
    patching = Patching(channels, tuple(2 * side for side in patch), patch, grid)
    pixels = random.normal(0, 2, (2, patching.patches, channels, *patch))
    means, gain = random.normal(size=(patching.patches, channels)), random.uniform(1, 3, (3, channels))
    given = pixels.reshape(2, patching.patches, -1), means, [0, 0], np.array([0, 0.7]), gain
    found = patch_statistics(patching, *map(torch.tensor, given))[1, -1].numpy()
    own_means, rest = np.split(found, [2 * channels])
    runs = [run.reshape(channels, -1) for run in np.split(rest, channels * np.cumsum([19, 19, 5, 19]))]

    for channel in range(channels):
        first, later = (gaussian_filter(scan[-1, channel], 0.8) for scan in pixels)

        def levels(values, own=means[:, channel]):
            standard = (values + own[-1] - own.mean()) / np.sqrt(1 + own.var())
            excess = [np.maximum(sign * standard - at, 0).mean() for sign in (1, -1) for at in np.arange(7) / 2]
            return np.append(tails(values), np.log1p(100 * np.array(excess)) / 2)

        change, (_, of_change, of_slope) = levels(later) - levels(first), gain[:, channel]
        of_pixels = [np.arcsinh(tails((later - first) * factor)) for factor in (of_change, 0.7 * of_slope)]
        for run, wanted in zip(runs, [levels(later), change, of_pixels[0], 0.7 * change, of_pixels[1]], strict=True):
            np.testing.assert_allclose(run[channel], wanted, atol=1e-9)
        before, after = pixels[:, -1, channel].reshape(2, -1).mean(1) * patching.pixels**0.5
        wanted = [after, (after - before) * 0.7 * of_slope]
        np.testing.assert_allclose(own_means[channel::channels], wanted)


def test_a_view_that_the_scaling_leaves_out_is_not_read():
    study = lesion_study((8, 8), model={"patches": 2})
    network, batch = build_network(study), example_batch(study)
    network.load_vector(np.random.default_rng(0).normal(0, 0.2, len(network.vector())))

    def scores(slope_gain, slower):
        gain, factor = torch.tensor([[1.0], [1], [slope_gain]]), batch.slope_factor * slower
        found = patch_statistics(Patching.of(study), batch.patches, torch.zeros(4, 1), batch.first_scan, factor, gain)
        return network(batch._replace(patch_statistics=found, slope_factor=factor, scan_gain=gain))

    assert torch.equal(scores(0, 1), scores(0, 2)) and not torch.allclose(scores(1, 1), scores(1, 2))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"model": {"kind": "promise", "changes": False}}, True),
        ({"model": {"preset": "paper"}}, False),
        ({"model": {"preset": "paper", "patch_statistics": True}}, True),
        ({"model": {"kind": "cnn-lstm"}}, False),
        ({"privacy": {"epsilon": 3, "expected_patients": 500}}, False),
    ],
    ids=str,
)
def test_which_studies_have_statistics(settings, expected):
    study = lesion_study((8, 8), **settings)
    assert example_batch(study).patch_statistics.shape[2] == sum(Widths.of(study))
    assert bool(sum(Widths.of(study))) == expected


def spots(patients, seed):
    """Two scans each, of a bright or dark spot that lies anywhere and widens at a pace that is the risk."""
    random, (rows, columns) = np.random.default_rng(seed), np.indices((16, 16))
    risk, start = random.normal(0, 1.5, patients), random.uniform(1, 2.5, patients)
    row, column = random.uniform(3, 13, (2, patients, 1, 1, 1))
    months = np.column_stack([np.zeros(patients), random.uniform(6, 12, patients)])
    radius = start[:, None] + (0.6 + 0.25 * risk[:, None]) * months / 12
    sign = random.choice([-1, 1], (patients, 1, 1, 1))
    scans = sign / (1 + np.exp(3 * (np.hypot(rows - row, columns - column) - radius[..., None, None])))
    scans += random.normal(0, 0.1, scans.shape) + random.normal(0, 0.05, (patients, 2, 1, 1))
    time = 21 + random.exponential(30, patients) / np.exp(risk)
    each = {"participant_id": np.char.mod("%04d", np.arange(patients)), "followup": time.clip(max=99)}
    visits = pd.DataFrame(each | {"event": (time < 99) * 1, "hospital": "A"}).loc[np.arange(patients).repeat(2)]
    visits = visits.assign(month=months.ravel()).reset_index(drop=True)
    return SyntheticCohort(visits, scans.reshape(-1, 16, 16).astype(np.float32), risk)


def test_the_network_alone_learns_growth_in_any_place():
    model, fresh = {"linear_path": False, "members": 1, "patches": 4}, spots(200, 101)
    study = lesion_study((16, 16), model=model, training={"max_steps": 30})
    trained = train_on(study, {"A": spots(300, 100).records(study)}, Selection(role="all")).model
    assert np.corrcoef(trained.forecast(fresh.records(study), 18).score, fresh.risk)[0, 1] > 0.7
