"""One patient at a time, by the textbook's formulas: what the fast sums are compared with."""

from itertools import pairwise

import numpy as np
import torch

from privacy.made_up import baseline_of
from surlon.features.batches import make_batch
from surlon.features.design import Design
from surlon.models.objectives.base import objective_of
from surlon.models.predictor import build_network
from surlon.questions.gradients import SHIFT_SCALE
from surlon.questions.plan import plan_of


def training_patients(study, records):
    """Each one's own records, and the landmarks that they reach."""
    starts = np.array(study.prediction.starts)
    for index in np.flatnonzero(~records.held_out & (records.time > starts[0])):
        own = records.take(np.array([index]))
        yield own, own.time > starts


def exposure(study, own):
    """(landmarks, pieces) the share of each piece at risk, and 1 in the piece of the event."""
    pieces, starts = plan_of(study).pieces, study.prediction.starts
    share, event = torch.zeros(2, len(starts), len(pieces) - 1, dtype=torch.float64)
    for landmark, start in enumerate(starts):
        elapsed = own.time[0] - start
        for piece, (begin, end) in enumerate(pairwise(pieces)):
            if elapsed > begin:
                share[landmark, piece] = (min(elapsed, end) - begin) / (end - begin)
                event[landmark, piece] = float(own.event[0] and elapsed <= end)
    return share, event


def cox_loss(study, own, score, log_hazard):
    """(landmarks,) the negative full log likelihood."""
    (share, event), log_rate = exposure(study, own), log_hazard + score[:, None]
    return (share * log_rate.exp() - event * log_rate).sum(1)


def visible(study, own):
    return np.concatenate([own.visits_by(start) for start in study.prediction.starts])


def features(study, scaling, own):
    return torch.tensor(Design(study, scaling).matrix(own, visible(study, own) - 1))


def outputs(study, predictor, network, own, dropout_seed):
    """(landmarks, outputs) the whole score, then the network's other outputs."""
    at = np.array([study.prediction.starts])
    batch = make_batch(study, predictor.scaling, own, at, visible(study, own)[None], dtype=torch.float64)
    added = network.run(batch, dropout_seed)[0]
    linear = features(study, predictor.scaling, own) @ torch.tensor(predictor.linear)
    return torch.column_stack([linear + added[:, 0], added[:, 1:]])


def network_of(study, predictor):
    network = build_network(study, predictor.smoothness).double()
    network.load_vector(predictor.network)
    return network


def flat_gradient(losses, reached, parameters):
    loss = losses[torch.tensor(reached)].sum() / len(reached)
    return torch.cat([part.ravel() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)])


def network_gradients(study, records, question):
    """(patients, weights + pieces)"""
    network, objective = network_of(study, question.predictor), objective_of(study)
    shift, found = torch.zeros(question.log_hazard.shape[1], dtype=torch.float64, requires_grad=True), []
    for own, reached in training_patients(study, records):
        rows = outputs(study, question.predictor, network, own, question.dropout_seed)
        if objective.proportional:
            losses = cox_loss(study, own, rows[:, 0], torch.tensor(question.log_hazard) + shift)
        else:
            mixture, landmarks = objective(study, baseline_of(study, question.log_hazard)), np.arange(len(rows))
            losses = mixture.row_losses(rows, mixture.targets(landmarks, own.outcome.take(0 * landmarks)))
        found.append(flat_gradient(losses, reached, [*network.parameters(), shift]))
    return torch.stack(found)


def linear_gradients(study, records, question):
    """(patients, features whose scale is not 0 + pieces)"""
    used = question.scale != 0
    weights = torch.tensor(question.coefficients[used], requires_grad=True)
    shift, found = torch.zeros(question.log_hazard.shape[1], dtype=torch.float64, requires_grad=True), []
    for own, reached in training_patients(study, records):
        score = (features(study, question.scaling, own) * torch.tensor(question.scale))[:, used] @ weights
        losses = cox_loss(study, own, score, torch.tensor(question.log_hazard) + SHIFT_SCALE * shift)
        found.append(flat_gradient(losses, reached, [weights, shift]))
    return torch.stack(found)
