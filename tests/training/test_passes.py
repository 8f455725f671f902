"""The ways in which a site runs an ensemble's passes, against one plain pass for each member."""

import numpy as np
import pytest
import torch

import surlon
from surlon.core import devices
from surlon.data.cohort.roles import INNER_FOLDS
from surlon.estimation.baseline import breslow_baseline
from surlon.features.batches import chunks, floats_per_visit, make_batch
from surlon.features.workspace import Workspace
from surlon.models.network import with_linear_score
from surlon.models.networks.pooling import ExtentPooling, peaks
from surlon.models.objectives.full_likelihood import objective_on
from surlon.models.predictor import Predictor
from surlon.questions import separable_loss
from surlon.questions.follow_up import shared_grid
from surlon.questions.scorers import ModelScorer
from surlon.questions.separable_loss import Members, SeparableLoss
from training import small


def question_about(study, records, seed):
    site, random = Workspace(study, records), np.random.default_rng(0)
    predictor = Predictor.untrained(study, small.scaling_of(study, records))
    linear = ModelScorer(predictor=predictor.linear_alone())
    baseline = breslow_baseline(site.ask, study, linear, small.EVERYONE, shared_grid(site.ask, study))
    members = Members(
        weights=(predictor.network + random.normal(0, 0.05, (INNER_FOLDS, len(predictor.network)))).astype(np.float32),
        shifts=random.normal(0, 0.1, (INNER_FOLDS, objective_on(study, baseline).shifts)),
        selections=tuple(small.EVERYONE.replace(inner=fold) for fold in range(INNER_FOLDS)),
    )
    return SeparableLoss(predictor=predictor, baseline=baseline, training=members, dropout_seed=seed)


def plainly(study, records, question):
    """Each member's loss and then its gradient, from one batch of its own patients."""
    objective, starts = objective_on(study, question.baseline), study.prediction.starts
    for scorer, selection, shifts in question.scorers(question.training, question.dropout_seed):
        patients = np.flatnonzero(Workspace(study, records).cohort(selection).any(axis=1))
        network, shift = scorer.predictor.loaded_network(study), torch.tensor(shifts, requires_grad=True)
        if not len(patients):
            yield np.zeros(1 + len(scorer.predictor.network) + len(shifts))
            continue
        site = Workspace(study, records.take(patients))
        at = np.broadcast_to(starts, site.at_risk.shape)
        batch = make_batch(study, scorer.predictor.scaling, site.seen, at, site.rows.visible)
        added = network.run(batch, scorer.dropout_seed)[torch.tensor(site.at_risk)].double()
        targets = objective.targets(site.rows.landmark, site.rows.outcome)
        loss = objective.site_loss(with_linear_score(added, torch.zeros(len(added))), targets, shift)
        parts = torch.autograd.grad(loss, [*network.trainable.values(), shift], materialize_grads=True)
        yield torch.cat([part.flatten() for part in (loss.detach(), *parts)]).numpy()


@pytest.mark.parametrize(
    ("model", "scans", "patients", "floats", "seed", "stacked"),
    [
        ({}, True, 60, 2**23, 2**40 + 7, True),
        ({}, True, 1, 2**23, 3, True),
        ({"sequence_layers": 2}, False, 60, 2**23, None, True),
        ({"kind": "promise"}, True, 60, 2**23, 3, True),
        ({"kind": "cnn-lstm"}, False, 60, 2**23, 3, False),
        ({}, False, 150, 2**13, 3, False),
        ({"kind": "promise"}, False, 150, 2**13, 3, False),
    ],
    ids=["stacked", "one patient", "no dropout", "mixture", "one by one", "by fold", "mixture by fold"],
)
def test_members_answer_as_each_would_alone(model, scans, patients, floats, seed, stacked, monkeypatch):
    study = (small.scan_study if scans else small.study)(model=model)
    everyone = small.with_scans(study, small.table(200)) if scans else surlon.read_records(study, small.table(200))
    question, records = (
        question_about(study, everyone, seed),
        everyone.take(np.flatnonzero(everyone.at_risk(4))[:patients]),
    )
    calls, original = [], separable_loss.stacked_outputs
    monkeypatch.setattr(separable_loss, "stacked_outputs", lambda *given: calls.append(1) or original(*given))
    monkeypatch.setattr(devices, "_CPU_CHUNK_FLOATS", floats)
    found, expected = Workspace(study, records).ask(question), np.stack(list(plainly(study, records, question)))
    assert len(calls) == stacked and np.abs(expected[:, 1:]).max() > 0.01
    np.testing.assert_allclose(np.delete(found, range(1, 6), axis=1), expected, rtol=1e-4, atol=1e-4)


def test_a_large_site_runs_no_member_on_its_own_fold(monkeypatch):
    study, passed = small.study(), []
    records = surlon.read_records(study, small.table())
    question, site = question_about(study, records, 3), Workspace(study, records)
    monkeypatch.setattr(devices, "_CPU_CHUNK_FLOATS", 2**13)
    network = ModelScorer(predictor=question.predictor).network(site).members[0]
    network.register_forward_hook(lambda module, given, scores: passed.append(len(scores)))
    site.ask(question)
    assert sum(passed) == (INNER_FOLDS - 1) * site.at_risk.any(axis=1).sum()


@pytest.mark.parametrize(("patients", "sizes"), [(100, [100]), (150, [150]), (151, [100, 51]), (340, [100, 100, 140])])
def test_a_small_remainder_joins_the_last_chunk(patients, sizes):
    study = small.study()
    floats = 100 * (floats_per_visit(study) + study.model.heads)
    found = list(chunks(study, np.ones(patients, np.int64), floats))
    assert list(map(len, found)) == sizes and np.concatenate(found).tolist() == list(range(patients))


@pytest.mark.parametrize("spread", [0, 0.1, 100])
def test_the_poolings_are_their_formulas(spread):
    values = (spread * torch.randn(3, 7, 4, dtype=torch.float64)).requires_grad_()
    extent = ExtentPooling(4, 8).double()
    found = extent.detectors(values)
    above = (found - found.mean(1, keepdim=True)).relu()
    formulas = (20 * values).logsumexp(1) / 20, extent.mixing(((above.square().mean(1) + 0.001) / 0.02).log())
    for pooled, formula in zip((peaks(values), extent(values)), formulas, strict=True):
        torch.testing.assert_close(pooled, formula)
        torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), values)[0] for each in (pooled, formula)))
