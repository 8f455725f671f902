import numpy as np
import pytest
import torch
from lifelines import CoxPHFitter
from surlon.privacy.losses import Exposure, HasPatientLoss, cox_loss

from privacy.made_up import ordinary_patients, records_of, scan_study, table
from surlon.data.cohort.roles import Selection
from surlon.features.batches import make_batch
from surlon.features.design import linear_features
from surlon.features.patches import scan_summaries
from surlon.features.workspace import Workspace
from surlon.models.predictor import build_network
from surlon.questions.allocation import budget_of
from surlon.questions.bounded import blank_predictor
from surlon.questions.gradients import SHIFT_SCALE, LinearGradient, NetworkGradient
from surlon.questions.plan import plan_of

TRAIN = Selection(role="train")
RECORDS = records_of(ordinary_patients(24))
RANDOM = np.random.default_rng(0)


def one_by_one(study, scaling):
    """Each training patient alone: records, landmarks reached, linear features and exposure."""
    starts = np.array(study.prediction.starts)
    for index in np.flatnonzero(~RECORDS.held_out & (RECORDS.time > starts[0])):
        own = RECORDS.take(np.array([index]))
        visible, reached = np.concatenate([own.visits_by(start) for start in starts]), own.time > starts
        features = linear_features(study, scaling, own, scan_summaries(study, own), visible - 1)
        exposure = Exposure.of((own.time - starts)[None], own.event[None], budget_of(study).pieces)
        yield own, visible, torch.tensor(reached), torch.tensor(features), exposure


def flat_gradient(loss, parameters):
    return torch.cat([part.ravel() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)])


@pytest.mark.parametrize(
    "model",
    [{}, {"vision_layers": 2, "sequence_layers": 2}, {"preset": "paper"}, {"kind": "promise"}, {"kind": "cnn-lstm"}],
    ids=str,
)
def test_a_networks_gradients_equal_a_loop_over_single_patients(model):
    has_both = "preset" not in model and model.get("kind") != "cnn-lstm"
    study = scan_study(privacy={"train_network": None}, model=model).with_settings(
        privacy={"train_network": has_both or None}
    )
    blank, log_hazard = (
        blank_predictor(study, 16),
        RANDOM.normal(-2, 0.5, plan_of(study).blank_hazard().log_hazard.shape),
    )
    weights = (blank.network + RANDOM.normal(0, 0.2, blank.network.shape)).astype(np.float32)
    predictor = blank.replace(network=weights, linear=RANDOM.normal(0, 0.1, blank.linear.shape))
    question = NetworkGradient(selection=TRAIN, predictor=predictor, log_hazard=log_hazard, dropout_seed=5)
    positions, gradients = zip(*question.per_patient(Workspace(study, RECORDS), rate=1), strict=True)
    fast = torch.cat([torch.cat(parts, 1) for parts in gradients])[np.argsort(np.concatenate(positions))]

    network, shift = build_network(study, 16).double(), torch.zeros(log_hazard.shape[1], requires_grad=True)
    network.load_vector(weights)
    slow = []
    for own, visible, reached, features, exposure in one_by_one(study, predictor.scaling):
        at = np.array([study.prediction.starts])
        batch = make_batch(study, predictor.scaling, own, at, visible[None], dtype=torch.float64)
        linear = (features @ torch.tensor(predictor.linear))[None]
        if isinstance(network, HasPatientLoss):
            targets = network.patient_targets(study, baseline_of(study, log_hazard), *own.outcome)
            losses = network.patient_loss(batch, linear, targets, 5)
        else:
            losses = cox_loss(linear + network(batch, 5), torch.tensor(log_hazard) + shift, exposure)
        slow.append(flat_gradient(losses[0, reached].sum() / len(reached), [*network.parameters(), shift]))
    assert len(slow) > 10 and torch.stack(slow).norm(dim=1).min() > 1e-3
    torch.testing.assert_close(fast.double(), torch.stack(slow), rtol=1e-3, atol=2e-5)


def test_the_linear_scores_closed_form_equals_autograd_on_single_patients():
    study = scan_study()
    blank, log_hazard = blank_predictor(study), RANDOM.normal(-2, 0.5, plan_of(study).blank_hazard().log_hazard.shape)
    scale, coefficients = RANDOM.normal(0, 0.3, (2, len(blank.linear))) * (RANDOM.random(len(blank.linear)) < 0.8)
    question = LinearGradient(
        selection=TRAIN,
        purpose="linear score",
        scaling=blank.scaling,
        scale=scale,
        coefficients=coefficients,
        log_hazard=log_hazard,
    )
    weights = torch.tensor(coefficients[scale != 0], requires_grad=True)
    shift, slow = torch.zeros(log_hazard.shape[1], dtype=torch.float64, requires_grad=True), []
    for _, _, reached, features, exposure in one_by_one(study, blank.scaling):
        score = (features * torch.tensor(scale))[:, scale != 0] @ weights
        losses = cox_loss(score[None], torch.tensor(log_hazard) + SHIFT_SCALE * shift, exposure)
        slow.append(flat_gradient(losses[0, reached].sum() / len(reached), [weights, shift]))
    torch.testing.assert_close(torch.cat(question.per_patient(Workspace(study, RECORDS)), 1), torch.stack(slow))


def test_with_fine_pieces_the_per_patient_loss_gives_the_cox_estimate():
    frame = table(150).drop(columns="id").round(3)
    exposure = Exposure.of(frame.time.to_numpy(), frame.event.to_numpy(bool), (0, *np.unique(frame.time)))
    features, weights = torch.tensor(frame[["x", "y"]].to_numpy()), torch.zeros(2, dtype=torch.float64)
    optimiser = torch.optim.LBFGS([weights.requires_grad_()], line_search_fn="strong_wolfe")

    def profile():
        optimiser.zero_grad()
        score = features @ weights
        breslow = (exposure.event.sum(0) / (score.exp() @ exposure.share)).detach()
        (loss := cox_loss(score, breslow.clamp(min=1e-300).log(), exposure).sum()).backward()
        return loss

    optimiser.step(profile)
    np.testing.assert_allclose(weights.detach(), CoxPHFitter().fit(frame, "time", "event").params_, atol=1e-3)
