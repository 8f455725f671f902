import numpy as np
import pytest
import torch
from lifelines import CoxPHFitter

from privacy import slow
from privacy.made_up import ordinary_patients, records_of, scan_study, table, table_study
from surlon.data.cohort.roles import Selection
from surlon.features.design import Design
from surlon.features.workspace import Workspace
from surlon.models.objectives.full_likelihood import FullLikelihood
from surlon.models.predictor import Predictor
from surlon.privacy.release import Exact
from surlon.questions.bounded import blank_predictor
from surlon.questions.gradients import LinearGradient, NetworkGradient
from surlon.questions.plan import plan_of
from surlon.survival.baseline import PiecewiseHazard
from surlon.survival.outcome import Outcome

TRAIN = Selection(role="train")
RECORDS = records_of(ordinary_patients(24))
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"patch_statistics": True},
        {"vision_layers": 2, "sequence_layers": 2},
        {"preset": "paper"},
        {"kind": "promise"},
        {"kind": "cnn-lstm"},
    ],
    ids=str,
)
def test_a_networks_gradients_equal_a_loop_over_single_patients(model):
    has_both = "preset" not in model and model.get("kind") != "cnn-lstm"
    study = scan_study(privacy={"train_network": None}, model=model).with_settings(
        privacy={"train_network": has_both or None}
    )
    blank, log_hazard = (
        Predictor.untrained(study, Design.blank(study).scaling).replace(smoothness=16),
        RANDOM.normal(-2, 0.5, plan_of(study).blank_hazard().log_hazard.shape),
    )
    weights = (blank.network + RANDOM.normal(0, 0.2, blank.network.shape)).astype(np.float32)
    predictor = blank.replace(network=weights, linear=RANDOM.normal(0, 0.1, blank.linear.shape))
    question = NetworkGradient(selection=TRAIN, predictor=predictor, log_hazard=log_hazard, dropout_seed=5)
    positions, gradients = zip(*question.per_patient(Workspace(study, RECORDS), Exact()), strict=True)
    fast = torch.cat([torch.cat(parts, 1) for parts in gradients])[np.argsort(np.concatenate(positions))]

    looped = slow.network_gradients(study, RECORDS, question)
    assert len(looped) > 10 and looped.norm(dim=1).min() > 1e-3
    torch.testing.assert_close(fast.double(), looped, rtol=1e-3, atol=2e-5)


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
    fast = torch.cat(question.per_patient(Workspace(study, RECORDS)), 1)
    torch.testing.assert_close(fast, slow.linear_gradients(study, RECORDS, question))


def test_with_fine_pieces_the_per_patient_loss_gives_the_cox_estimate():
    frame = table(150).drop(columns="id").round(3)
    study, pieces = table_study(), (0, *np.unique(frame.time))
    blank = FullLikelihood.on(study, PiecewiseHazard(pieces, np.zeros((1, len(pieces) - 1))))
    targets = blank.targets(np.zeros(len(frame), int), Outcome(frame.time.to_numpy(), frame.event.to_numpy(bool)))
    _, share, event = targets
    features, weights = torch.tensor(frame[["x", "y"]].to_numpy()), torch.zeros(2, dtype=torch.float64)
    optimiser = torch.optim.LBFGS([weights.requires_grad_()], line_search_fn="strong_wolfe")

    def profile():
        optimiser.zero_grad()
        score = features @ weights
        breslow = (event.sum(0) / (score.exp() @ share)).detach()
        (loss := blank.row_losses(score[:, None], targets, shift=breslow.clamp(min=1e-300).log()).sum()).backward()
        return loss

    optimiser.step(profile)
    np.testing.assert_allclose(weights.detach(), CoxPHFitter().fit(frame, "time", "event").params_, atol=1e-3)
