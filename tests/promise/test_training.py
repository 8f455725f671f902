from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import surlon
from surlon.core import devices
from surlon.core.terminal import unwatched
from surlon.estimation.baseline import breslow_baseline
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.fit import fit_model
from surlon.estimation.job import Job
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.models.predictor import Predictor, build_network
from surlon.questions import separable_loss
from surlon.questions.follow_up import shared_grid
from surlon.questions.scorers import ModelScorer
from surlon_sim.partitions import partition
from surlon_sim.simulation import simulate
from surlon_sim.subsets import train_on
from training import small
from training.test_likelihood import pooled, separable

UNCOUPLED = {"ranking_weight": 0, "balance_weight": 0}


class Model:
    """With scans, some visits lacking one, and every weight disturbed unless `noise` is 0."""

    def __init__(self, noise=0.2, min_cell=10, **promise):
        self.study = small.scan_study(model={"kind": "promise", "promise": promise}, privacy={"min_cell": min_cell})
        self.records = small.with_scans(self.study, small.table(80))
        self.site, random = Workspace(self.study, self.records), np.random.default_rng(0)
        scaling, weights = small.scaling_of(self.study, self.records), build_network(self.study, 0).vector()
        self.linear = Predictor(scaling=scaling, linear=random.normal(0, 0.03, len(scaling.feature_mean)))
        self.predictor = self.linear.replace(network=np.float32(weights + noise * random.normal(size=len(weights))))
        self.edges = shared_grid(self.site.ask, self.study)
        self.baseline = breslow_baseline(
            self.site.ask, self.study, ModelScorer(predictor=self.linear), small.EVERYONE, self.edges
        )
        self.fitted = FittedModel(study=self.study, predictor=self.predictor, baseline=self.baseline)

    def loss_and_gradient(self, predictor, sites=1, cox=False):
        shares = np.array_split(np.arange(len(self.records)), sites)
        parts = [Workspace(self.study, self.records.take(share)) for share in shares]

        def ask(question):
            return sum(part.ask(question) for part in parts)

        scorer = ModelScorer(predictor=predictor, dropout_seed=1)
        if cox:
            return tuple(each[0, 0] for each in pooled(ask, self.study).loss_and_gradient(scorer))
        totals, gradient = separable(ask, self.study, scorer, self.baseline)
        return totals.mean_loss, gradient

    def gradient(self, **how):
        return self.loss_and_gradient(self.predictor, **how)[1]


def test_an_untrained_network_is_the_cox_model_on_the_linear_score():
    model = Model(noise=0, min_cell=1, focal_weight=0, **UNCOUPLED)
    cox = FittedModel(study=small.scan_study(), predictor=model.linear, baseline=model.baseline)
    records, horizons = model.records.take(np.flatnonzero(model.records.at_risk(4))), np.array([1, 6.5, 30])
    for at in (4, 6):
        ours, theirs = (each.forecast(records, at).survival(horizons) for each in (model.fitted, cox))
        np.testing.assert_allclose(ours, theirs, atol=1e-12)
    network = build_network(model.study, 0)
    of_score = np.concatenate([np.full(p.numel(), n == "score.weight") for n, p in network.named_parameters()])
    assert np.abs(model.gradient()[of_score]).max() > 1e-3
    np.testing.assert_allclose(model.gradient()[of_score], model.gradient(cox=True)[of_score], atol=1e-6)


def test_the_gradient_is_that_of_the_loss():
    model = Model()
    gradient = model.gradient(sites=2)
    step = np.float32(1e-3 * gradient / np.linalg.norm(gradient))
    up, down = (
        model.loss_and_gradient(model.predictor.replace(network=model.predictor.network + move), sites=2)[0]
        for move in (step, -step)
    )
    assert (up - down) / 2 == pytest.approx(gradient @ step, rel=2e-3)


def test_only_ranking_and_balance_depend_on_the_sites():
    plain, coupled = Model(**UNCOUPLED), Model()
    np.testing.assert_allclose(plain.gradient(sites=5), plain.gradient(), atol=1e-4)
    assert np.abs(coupled.gradient(sites=5) - coupled.gradient()).max() > 1e-3


def test_chunks_and_a_second_forward_pass_change_nothing(monkeypatch):
    model = Model()
    whole = model.gradient()
    monkeypatch.setattr(devices, "_CPU_CHUNK_FLOATS", 2**16)
    monkeypatch.setattr(separable_loss, "fits_in_memory", lambda *_, **__: False)
    np.testing.assert_allclose(model.gradient(), whole, atol=1e-4)


def test_no_loss_is_summed_over_fewer_than_min_cell_events():
    study = small.study(model={"kind": "promise", "calibration": "none"}, training={"max_steps": 1, "penalizer": 0.1})
    records, seen = surlon.read_records(study, small.table(100)), []
    for min_cell in (5, 10, 25):
        asked, settings = [], study.with_settings(privacy={"min_cell": min_cell})
        fit_model(small.job_of(settings, records, asked))
        losses = [each for each in asked if isinstance(each, separable_loss.SeparableLoss)]
        for selection in {
            one for each in losses for part in (each.training, each.validation) if part for one in part.selections
        }:
            assert (Workspace(study, records).cohort(selection).any(1) & records.event).sum() >= min_cell
        seen.append(any(each.validation for each in losses))
    assert seen[0] and not seen[-1]


def test_a_landmark_in_training_sees_what_a_prediction_sees_and_nothing_later():
    model = Model()
    scorer = ModelScorer(predictor=model.predictor)
    scorer.parameters(model.site, 0)
    with torch.no_grad():
        rows, outputs = (torch.cat(parts) for parts in zip(*scorer.outputs(model.site, small.EVERYONE), strict=True))
    patient, landmark = (index[rows] for index in np.nonzero(model.site.at_risk))
    at = np.array(model.study.prediction.starts)[landmark]
    alone = model.predictor.outputs(model.study, model.records.take(patient), at)
    np.testing.assert_allclose(outputs, alone, atol=1e-4)


def test_scans_and_scores_each_count_at_a_visit_that_lacks_the_other():
    model = Model()
    patient = model.records.take(np.flatnonzero(model.records.visits_by(8) == 3)[:1], np.array([3]))
    patient.numeric[2], patient.categorical[2], patient.scan_index[:] = np.nan, -1, (0, -1, 2)
    network_only = model.predictor.replace(linear=np.zeros(0))

    def score(**changes):
        return network_only.outputs(model.study, replace(patient, **changes), np.array([8.0]))[0, 0].item()

    other_value = patient.numeric + np.array([[0], [1], [0]])
    assert (
        len({round(s, 6) for s in (score(), score(scan_index=np.array([0, -1, 3])), score(numeric=other_value))}) == 3
    )


def test_it_learns_what_a_linear_score_cannot(run, curved):
    study, table = curved
    cox = simulate(study.with_settings(model={"kind": "cox"}), data=table).summary.evaluation
    found = run[0].summary.evaluation
    assert found.mean("auc") > cox.mean("auc") + 0.05
    assert found.mean("integrated_brier") < cox.mean("integrated_brier")
    assert found.mean("auprc") and found.mean("mean_auc")


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedadam"])
def test_local_strategies_lower_the_validation_loss(curved, strategy):
    study, table = curved
    study = study.with_settings(
        training={"strategy": strategy, "max_steps": 10, "penalizer": 0.2},
        model={"linear_path": False, "calibration": "none", "members": 2},
    )
    fit = train_on(study, partition(surlon.read_records(study, table), study), small.EVERYONE)
    losses = next(iter(fit.curves.values())).validation_loss
    assert min(losses.values()) < losses[0] - 0.02


def test_masks_change_nothing_and_a_second_run_asks_nothing_again(curved):
    study, table = curved[0], curved[1][:900]
    study = study.with_settings(training={"max_steps": 3, "penalizer": 0.1}, simulation={"sites": 3})
    records = surlon.read_records(study, table)
    plain, masked = (
        train_on(study.with_settings(simulation={"masks": masks}), partition(records, study), small.EVERYONE)
        for masks in (False, True)
    )
    assert [curve.digest() for curve in plain.curves.values()] == [curve.digest() for curve in masked.curves.values()]
    site = Workspace(study, records)
    job = Job(study, site.ask, 1, Checkpoint(), unwatched, small.EVERYONE)
    assert fit_model(job).model.digest() == fit_model(replace(job, ask=None)).model.digest()


def test_the_model_folder_predicts_alike_and_risk_never_falls(run, curved):
    horizons = np.arange(0.5, 25, 0.5)
    for landmark in ([4, 6.5, 8], "latest"):
        kept, loaded = (
            surlon.predict(each, curved[1], landmark, horizons) for each in (run[0].model, run[1] / "model")
        )
        pd.testing.assert_frame_equal(kept, loaded)
        survival = kept.dropna(subset="survival")["survival"].to_numpy().reshape(-1, len(horizons))
        assert len(survival) > 50 and (np.diff(survival) <= 0).all() and survival.min() >= 0 and survival.max() <= 1


def test_rewriting_all_that_follows_the_landmark_changes_no_prediction(run, curved):
    table = curved[1]
    later = table["month"] > 6
    rewritten = table.assign(end=1.0, died=1 - table["died"])
    rewritten.loc[later, ["a", "b", "arm", "month"]] = 9.0, np.nan, "x", 7.0
    rewritten = pd.concat([rewritten.drop_duplicates(["id", "month"]), table.drop_duplicates("id").assign(month=40)])
    before, after = (surlon.predict(run[0].model, each, 6) for each in (table, rewritten))
    pd.testing.assert_frame_equal(before, after, check_exact=True)
    assert not surlon.predict(run[0].model, table, 8).equals(surlon.predict(run[0].model, rewritten, 8))


@pytest.mark.parametrize(
    "settings",
    [
        {"data": {"numeric": (), "categorical": {}}},
        {"model": {"preset": "paper", "changes": False, "promise": {"views": ["latest"], "components": 1}}},
    ],
    ids=["scans alone", "least of everything"],
)
def test_unusual_studies_run_to_a_report_on_few_patients(settings):
    study = small.scan_study(model={"kind": "promise"}, training={"max_steps": 2}, simulation={"sites": 2})
    frame, study = small.table(50), study.with_settings(**settings)
    records = small.with_scans(small.scan_study(), frame)
    if not study.data.inputs:
        records = replace(records, numeric=records.numeric[:, :0], categorical=records.categorical[:, :0])
    titles = [section.title for section in simulate(study, data=records).summary.extra_sections]
    assert ("Attributions" if study.data.inputs else "Attention and components") in titles
