import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from surlon.core import devices
from surlon.estimation.baseline import breslow_baseline
from surlon.features.batches import make_batch
from surlon.features.workspace import Workspace
from surlon.models.network import bound_score
from surlon.models.objectives.full_likelihood import objective_on
from surlon.models.predictor import Predictor, build_network
from surlon.questions.follow_up import count, shared_grid
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.scorers import LinearScorer, ModelScorer
from surlon.questions.separable_loss import Members, SeparableLoss
from surlon.survival.baseline import Baseline
from surlon.survival.cox import RiskSets, merge_small_cells
from surlon_sim.in_process import federate
from training import small


def pooled(ask, study):
    edges = shared_grid(ask, study)
    return PooledLikelihood.from_counts(ask, study, edges, [small.EVERYONE], count(ask, edges, [small.EVERYONE]))


def separable(ask, study, scorer, baseline, selection=small.EVERYONE):
    """The totals, and the gradient in the network's weights."""
    predictor, shifts = scorer.predictor, np.zeros((1, objective_on(study, baseline).shifts))
    alone = Members(weights=predictor.network[None], shifts=shifts, selections=(selection,))
    question = SeparableLoss(predictor=predictor, baseline=baseline, training=alone, dropout_seed=scorer.dropout_seed)
    totals, _, gradient = question.split(ask(question))
    return totals, gradient[0, : scorer.shape[1]]


def own_baseline(ask, study, predictor):
    return breslow_baseline(ask, study, ModelScorer(predictor=predictor), small.EVERYONE, shared_grid(ask, study))


def random_predictor(study, records):
    scaling = small.scaling_of(study, records)
    weights = build_network(study, 4).vector()
    weights += np.random.default_rng(0).normal(0, 0.1, len(weights)).astype(np.float32)
    return Predictor(scaling=scaling, linear=np.zeros(len(scaling.feature_mean)), network=weights, smoothness=4)


def autograd_on_pooled_patients(study, records, predictor, dropout_seed):
    network = build_network(study, predictor.smoothness).double()
    network.load_vector(predictor.network)
    loss, events = 0, 0
    for landmark in study.prediction.landmarks:
        cohort = records.take(np.flatnonzero(records.at_risk(landmark)))
        at = np.tile(study.prediction.landmarks, (len(cohort), 1))
        visible = np.stack([cohort.visits_by(time) for time in study.prediction.landmarks], axis=1)
        batch = make_batch(study, predictor.scaling, cohort, at, visible, dtype=torch.float64)
        score = network.run(batch, dropout_seed)[:, study.prediction.landmarks.index(landmark), 0]
        for patient in np.flatnonzero(cohort.event):
            loss = loss + score[cohort.time >= cohort.time[patient]].logsumexp(0) - score[patient]
            events += 1
    gradient = torch.autograd.grad(loss / events, list(network.parameters()))
    return loss.item() / events, torch.cat([part.flatten() for part in gradient]).numpy()


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), sites=st.integers(1, 12), skewed=st.booleans(), layers=st.integers(1, 2))
def test_the_federated_gradient_is_autograd_on_the_pooled_likelihood(seed, sites, skewed, layers):
    study = small.scan_study(
        privacy={"min_cell": 1}, prediction={"time_step": 1}, model={"vision_layers": layers, "sequence_layers": layers}
    )
    records = small.with_scans(study, small.table(30, seed), seed)
    assert len(set(records.time)) < len(records), "the cohort should have ties"
    labels = records.time * sites // 61 if skewed else np.random.default_rng(seed).integers(sites, size=len(records))
    scorer = ModelScorer(predictor=random_predictor(study, records), dropout_seed=seed)

    def on_its_own_baseline(federation, _):
        likelihood, edges = pooled(federation.ask, study), shared_grid(federation.ask, study)
        (sets,), (fit,), starts = likelihood.risk_sets, likelihood.fits(scorer), study.prediction.starts
        hazard = sets.baseline(edges, starts, fit)
        baseline = Baseline(edges=edges, cumulative_hazard=hazard, follow_up=np.full(len(starts), edges[-1]))
        return likelihood.loss(scorer), separable(federation.ask, study, scorer, baseline)[1]

    loss, gradient = federate(study, records.by_site(labels), on_its_own_baseline)
    # A site that trains by itself still takes the gradient over its own risk sets.
    local = pooled(Workspace(study, records).ask, study).loss_and_gradient(scorer)[1]

    expected_loss, expected = autograd_on_pooled_patients(study, records, scorer.predictor, seed)
    assert np.abs(expected).max() > 0.01
    assert loss[0, 0] == pytest.approx(expected_loss, abs=1e-6)
    np.testing.assert_allclose(gradient, expected, atol=3e-6)
    np.testing.assert_allclose(local[0, 0], expected, atol=3e-6)


@pytest.mark.parametrize("validation", [False, True])
def test_a_constant_in_the_scores_leaves_the_mean_loss_alone(validation):
    study = small.study(prediction={"time_step": 1})
    frame = small.table()
    records = small.surlon.read_records(study, frame)
    ask, predictor = Workspace(study, records).ask, random_predictor(study, records)
    predictor = predictor.replace(linear=np.linspace(-0.3, 0.3, len(predictor.linear)))
    baseline, selection = own_baseline(ask, study, predictor), small.EVERYONE
    if validation:
        # Those that it was not fitted to may be followed for longer.
        shorter = small.surlon.read_records(study, frame[frame.end < 30])
        baseline, selection = own_baseline(Workspace(study, shorter).ask, study, predictor), selection.replace(inner=0)
    scaling = predictor.scaling
    moved = predictor.replace(scaling=scaling.replace(feature_mean=scaling.feature_mean + 3 * (predictor.linear > 0)))
    plain, other = (
        separable(ask, study, ModelScorer(predictor=each), baseline, selection)[0] for each in (predictor, moved)
    )
    assert abs(plain.excess - other.excess) > 10
    assert plain.mean_loss == pytest.approx(other.mean_loss, abs=1e-6)


def test_small_chunks_that_are_not_kept_give_the_same_gradient(monkeypatch):
    study = small.scan_study()
    records = small.with_scans(study, small.table(60))
    scorer = ModelScorer(predictor=random_predictor(study, records), dropout_seed=3)
    baseline = own_baseline(Workspace(study, records).ask, study, scorer.predictor)

    def gradients():
        ask = Workspace(study, records).ask
        return pooled(ask, study).loss_and_gradient(scorer)[1][0, 0], separable(ask, study, scorer, baseline)[1]

    whole = gradients()
    monkeypatch.setattr(devices, "_CPU_CHUNK_FLOATS", 20_000)
    monkeypatch.setattr(devices, "_CPU_KEPT_FLOATS", 0)
    np.testing.assert_allclose(gradients(), whole, atol=1e-6)


@pytest.mark.parametrize("size", [0.3, 30], ids=["ordinary scores", "huge scores"])
def test_with_merged_cells_the_gradient_is_still_that_of_the_loss(size):
    study = small.study(model={"kind": "cox"})
    records = small.surlon.read_records(study, small.table())
    scaling, likelihood = small.scaling_of(study, records), pooled(Workspace(study, records).ask, study)
    weights = np.random.default_rng(0).normal(0, size, (1, 1, 4))
    gradient = likelihood.loss_and_gradient(LinearScorer(scalings=(scaling,), weights=weights))[1]
    up, down = (
        likelihood.loss(LinearScorer(scalings=(scaling,), weights=weights + h * np.eye(4))) for h in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(gradient[0, 0], (up - down)[0] / 2e-5, atol=1e-6)


@given(seed=st.integers(0, 10**6), min_cell=st.integers(1, 12), landmarks=st.integers(1, 4))
@settings(max_examples=200)
def test_no_cell_is_small_and_the_derivatives_sum_to_zero(seed, min_cell, landmarks):
    random = np.random.default_rng(seed)
    edges, starts = np.arange(1.0, 41), np.sort(random.choice(30, landmarks, replace=False))
    exits = random.poisson(random.uniform(0.2, 3), (landmarks, 40)) * (edges > starts[:, None])
    differing = random.binomial(exits, random.choice([0, 0.1, 0.7])) * (starts < starts[-1])[:, None]
    counts = np.stack([random.binomial(exits, 0.6), exits, differing], -1).astype(float)
    sets = RiskSets(edges, counts, tuple(starts), min_cell)
    if not sets.landmarks_used.any():
        assert not len(sets.cell_edges)
        return
    cell = np.minimum(np.searchsorted(sets.cell_edges, edges), len(sets.cell_edges) - 1)
    sizes = np.stack([np.bincount(cell, row) for row in exits * sets.landmarks_used[:, None]])
    assert ((sizes == 0) | (sizes >= min_cell)).all()
    exp_sums = (sizes * random.lognormal(size=sizes.shape))[None]
    assert (sets.fit(exp_sums, np.zeros(1)).cell_hazard * exp_sums).sum() == pytest.approx(sets.event_terms)


def test_a_cell_starts_at_a_landmark_where_it_can():
    exits = np.array([[2, 2, 3, 2], [0, 0, 3, 2]], float)
    assert merge_small_cells(exits, 3, np.array([0, 2])).tolist() == [0, 2]


def test_scores_are_unchanged_up_to_fifteen_and_never_pass_twenty():
    bounded = bound_score(torch.tensor([-1e30, -15, 0.5, 15, 16, torch.inf]))
    assert bounded[:4].tolist() == [-20, -15, 0.5, 15] and 15.9 < bounded[4] < 16 and bounded[5] == 20
