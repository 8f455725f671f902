from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.fft import idctn

from benchmarks.stock import StockModel, stock_batches
from surlon.data.cohort.roles import Selection
from surlon.estimation.scaling import fit_scaling
from surlon.features.batches import make_batch
from surlon.features.design import Design
from surlon.features.history import slope_factor, views
from surlon.features.patches import Patching
from surlon.features.workspace import Workspace
from surlon.models.networks.layers import KeyedDropout
from surlon.models.predictor import build_network
from training import small


def copy_layers(ours, theirs):
    for own, stock in zip(ours, theirs.layers, strict=True):
        attention = stock.self_attn
        attention.in_proj_weight.data = torch.cat([own.query.weight, own.key.weight, own.value.weight])
        attention.in_proj_bias.data = torch.cat([own.query.bias, torch.randn_like(own.query.bias), own.value.bias])
        attention.out_proj, stock.linear1, stock.linear2 = own.output, own.feed_forward[0], own.feed_forward[2]
        stock.norm1, stock.norm2 = own.attention_norm, own.feed_forward_norm


@pytest.mark.parametrize(("layers", "size"), [(1, [9, 12]), (3, [10, 7]), (2, [6, 6, 5])])
def test_the_fast_network_is_torchs_transformer_run_once_for_each_landmark(layers, size):
    model = {"vision_layers": layers, "sequence_layers": layers, "linear_path": False, "patch_statistics": False}
    study = small.scan_study(model=model, scans={"size": size, "volume": len(size) == 3})
    records = small.with_scans(study, small.table(30))
    study = study.with_settings(data={"numeric": [], "categorical": {}})
    visits = np.arange(len(records.visit_time))
    records = replace(
        records, numeric=records.numeric[:, :0], categorical=records.categorical[:, :0], scan_index=visits
    )
    records = records.take(np.flatnonzero(records.at_risk(4)))
    scaling, ours, stock = small.scaling_of(study, records), build_network(study, 2), StockModel(study).eval()

    in_pixels = Patching.of(study).from_cosines(ours.vision.projection_weight * ours.vision.prior)
    stock.projection.weight.data = in_pixels.transpose(0, 1).flatten(1)
    stock.position, stock.scan_summary = ours.vision.position, ours.vision.summary
    stock.visit_summary, stock.time = ours.sequence.summary, ours.time
    stock.head[0], stock.head[2] = ours.head.hidden, ours.head.score
    copy_layers(ours.vision.layers, stock.vision)
    copy_layers(ours.sequence.layers, stock.sequence)

    visible = np.stack([records.visits_by(4), records.visits_by(8)], axis=1)
    scores = ours(make_batch(study, scaling, records, np.tile([4, 8], (len(records), 1)), visible))
    for column, landmark in enumerate([4, 8]):
        expected = torch.cat([stock(batch) for batch in stock_batches(study, scaling, records, landmark, 7)])
        assert expected.std() > 1e-3
        torch.testing.assert_close(scores[:, column], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("patch", [(8, 8), (3, 5), (2, 3, 4)])
def test_the_cosine_basis_is_scipys(patch):
    components = np.random.default_rng(0).normal(size=patch)
    pixels = Patching(1, patch, patch, (1,) * len(patch)).from_cosines(torch.tensor(components).flatten())
    np.testing.assert_allclose(pixels.reshape(patch), idctn(components, norm="ortho"), atol=1e-12)


def test_a_patchs_summaries_are_its_mean_gradients_and_roughness():
    scan = torch.zeros(1, 1, 4, 8)
    scan[..., :4] = 3
    scan[..., 4:] = torch.tensor([1.0, -1, -1, 1])
    summaries = Patching(1, (4, 8), (4, 4), (1, 2)).summarise(scan)
    np.testing.assert_allclose(summaries.reshape(2, 4), [[3, 0, 0, 0], [0, 0, 0, 1]], atol=1e-6)


def test_views_equal_a_loop_over_each_patients_past():
    study = small.study()
    records = small.surlon.read_records(study, small.table(80))
    found = views(study, records, records.numeric, ~np.isnan(records.numeric), np.arange(len(records.owner)))
    for visit, patient in enumerate(records.owner):
        seen = [past for past in range(records.offsets[patient], visit + 1) if not np.isnan(records.numeric[past, 1])]
        expected = [np.nan] * 3
        if seen:
            change = records.numeric[seen[-1], 1] - records.numeric[seen[0], 1]
            elapsed = records.visit_time[seen[-1]] - records.visit_time[seen[0]]
            expected = [records.numeric[seen[-1], 1], change, change * slope_factor(elapsed, study)]
        np.testing.assert_allclose(found[visit, :, 1], expected)


def test_dropout_drops_its_rate_independently():
    keys = torch.arange(2000)

    def dropped(seed, place=0):
        batch = SimpleNamespace(keys=keys, seed=seed)
        return (KeyedDropout(0.25, place)(torch.ones(2000, 4, 8), batch) == 0).flatten(1).double()

    assert dropped(1).mean() == pytest.approx(0.25, abs=0.01)
    correlation = torch.corrcoef(torch.cat([dropped(1), dropped(2), dropped(1, place=1)], dim=1).T)
    assert (correlation - torch.eye(96)).abs().max() < 0.1


def test_normalisation_sees_training_patients_only():
    study, training = small.scan_study(), Selection(role="train")
    records = small.with_scans(study, small.table())
    hidden = ~training.mask(records, study)[records.owner] | (records.visit_time > 8)
    altered = replace(
        records,
        numeric=records.numeric + 100 * hidden[:, None],
        scans=records.scans + 100 * hidden[:, None, None, None].astype(np.float32),
    )
    before, after = (fit_scaling(Workspace(study, data).ask, study, training).scaling for data in (records, altered))
    assert before.contents() == after.contents()


@pytest.mark.parametrize("kind", ["cox", "surlonformer", "fpca-cox"])
def test_patients_without_a_scan_leave_the_scan_features_mean_and_spread_alone(kind):
    study = small.scan_study(model={"kind": kind, "components": 2, "summaries": False}, privacy={"min_cell": 1})
    records = small.with_scans(study, small.table())
    records = replace(records, scan_index=np.where(records.owner % 2, -1, records.scan_index))
    scanned = records.take(np.arange(0, len(records), 2))
    everyone, alone = (small.scaling_of(study, each) for each in (records, scanned))
    of_scans = slice(Design(study, alone).spans["table"].stop, None)
    assert alone.feature_gain[of_scans].all()
    np.testing.assert_allclose(everyone.feature_gain[of_scans], alone.feature_gain[of_scans], rtol=1e-5)
    np.testing.assert_allclose(everyone.feature_mean[of_scans], alone.feature_mean[of_scans], atol=1e-6)

    # Both cohorts have a few rows before a first scan, which must not count either.
    site = Workspace(study, records)
    rows = Design(study, everyone).of_rows(site, missing=np.nan)[:, of_scans]
    by_patient = pd.DataFrame(rows).groupby(site.rows.patient)
    centred = by_patient.last() if Design(study, everyone).centred_columns.any() else by_patient.mean()
    np.testing.assert_allclose(centred.mean(), 0, atol=1e-9)
    assert (by_patient.mean() ** 2).mean().mean() == pytest.approx(1)
