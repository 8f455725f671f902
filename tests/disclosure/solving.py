"""Rows from totals. Each attack is given every patient's outcome, and looks for inputs that give the same totals."""

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from disclosure.totals import of_kind
from surlon.features.batches import Batch
from surlon.models.objectives.full_likelihood import objective_on
from surlon.questions.cox import CoxGradient, RiskSums
from surlon.questions.scorers import LinearScorer
from surlon.survival.outcome import Outcome


def affine(scaling):
    """The features of a `cox` model are rows · gain + offset."""
    gain = scaling.table_gain[0] * scaling.feature_gain
    return gain, -scaling.table_mean * gain - scaling.feature_mean * scaling.feature_gain


def equations(heard, time, event, members):
    """For each sum over some cells: who is in which, the weights on the raw rows, and what was asked and answered."""
    for question, total in of_kind(heard, RiskSums | CoxGradient):
        scorer, is_sum = question.scorer, isinstance(question, RiskSums)
        linear = isinstance(scorer, LinearScorer)
        scaling, weights = (
            (scorer.scalings[0], scorer.weights[0, 0])
            if linear
            else (scorer.predictor.scaling, scorer.predictor.linear)
        )
        cells = question.cells[0]
        inside = (np.searchsorted(cells.edges, time) == np.arange(len(cells.edges))[:, None]) & members(cells.selection)
        hazard = None if is_sum else question.cell_hazards[0].ravel() @ inside
        summed = event * inside.any(0) * (not is_sum or question.gradient_follows)
        yield inside, summed, affine(scaling), weights, hazard, total.ravel()


def misfit_and_jacobian(rows, found):
    misfits, jacobians = [], []
    for inside, event, (gain, offset), weights, hazard, total in found:
        features = rows * gain + offset
        score = features @ weights
        risk = np.exp(score.clip(-20, 20))
        if hazard is None:
            sums = inside @ risk
            misfits.append(np.append(np.log(sums / total[:-1]), event @ score - total[-1]))
            jacobians.append(np.vstack([inside * risk / sums[:, None], event])[..., None] * weights * gain)
        else:
            residual = hazard * risk - event
            misfits.append(residual @ features - total)
            through_risk = (features * (hazard * risk)[:, None]).T[..., None] * weights
            jacobians.append((through_risk + residual[:, None] * np.eye(len(gain))[:, None]) * gain)
    return np.concatenate(misfits), np.concatenate(jacobians).reshape(-1, rows.size)


def from_risk_sums(heard, time, event, members=lambda selection: True, steps=25, more=None):
    """Damped Gauss-Newton on every cell sum and gradient at once, trusting two more digits at each stage.

    `more` gives the misfit and the Jacobian of further totals at some rows.
    """
    found = list(equations(heard, time, event, members))
    gain, offset = found[0][2]
    gain = np.where(gain == 0, 1, gain)
    standard = np.random.default_rng(0).normal(0, 0.3, (len(time), len(gain)))

    def at(standard):
        rows = (standard - offset) / gain
        parts = [misfit_and_jacobian(rows, found), *([more(rows)] if more else [])]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    for precision in 10.0 ** np.arange(1, 10, 2):
        damping = 1.0
        for _ in range(steps):
            misfit, jacobian = at(standard)
            cost = ((precision * misfit) ** 2).sum() + (standard**2).sum()
            left, sizes, right = np.linalg.svd(precision * jacobian / np.tile(gain, len(time)), full_matrices=False)
            pull = sizes * (left.T @ (precision * misfit)) + right @ standard.ravel()
            while damping < 1e20:
                trial = standard - (pull / (sizes**2 + 1 + damping) @ right).reshape(standard.shape)
                if ((precision * at(trial)[0]) ** 2).sum() + (trial**2).sum() < cost:
                    standard, damping = trial, damping / 10
                    break
                damping *= 10
    return (standard - offset) / gain


def from_network_gradients(study, steps, seen, time, event, iterations=150):
    """L-BFGS on the ranks, until every member's gradient at `steps` is the one that was heard. One visit a patient.

    `seen` says which patients each member trains on.
    """
    scaling, count = steps[0][0].predictor.scaling, len(time)
    fitted, columns = scaling.summaries, len(scaling.table_mean)
    targets = objective_on(study, steps[0][0].baseline).targets(np.zeros(count, int), Outcome(time, event))
    heard = [
        (question.predictor.replace(network=weights).loaded_network(study, dtype=torch.float64), *rest)
        for question, answer in steps
        for weights, *rest in zip(
            question.training.weights, question.training.shifts, seen, question.split(answer)[2], strict=True
        )
    ]
    objective = objective_on(study, steps[0][0].baseline)
    rows = torch.tensor(np.random.default_rng(0).normal(0, 0.3, (count, columns)), requires_grad=True)
    zeros, ones = torch.zeros(count, 1, dtype=torch.float64), torch.ones(count, 1, dtype=torch.int64)

    def mismatch():
        table = torch.nn.functional.pad(rows, (0, scaling.table_gain.size - columns))
        summaries = (torch.hstack([0 * rows, rows, rows**2]) - torch.tensor(fitted.mean)) * torch.tensor(fitted.gain)
        batch = Batch(
            *[zeros[:0]] * 5,
            0 * ones,
            table[:, None],
            zeros[..., None] + torch.ones(columns),
            zeros,
            zeros,
            ones,
            ones[:, 0],
            summaries[:, None],
        )
        total = 0
        for network, shift, own, gradient in heard:
            loss = objective.row_losses(network(batch), targets, torch.tensor(shift, dtype=torch.float64))[own].sum()
            parts = torch.autograd.grad(
                loss / event[own].sum(), list(network.trainable.values()), create_graph=True, materialize_grads=True
            )
            guess = torch.cat([part.flatten() for part in parts])
            wanted = torch.tensor(gradient[: len(guess)])
            total = total + (guess - wanted).square().sum() / wanted.square().sum()
        rows.grad = torch.autograd.grad(total.log(), rows)[0]
        return total.log().detach()

    with sdpa_kernel(SDPBackend.MATH):
        torch.optim.LBFGS([rows], max_iter=iterations, history_size=50, line_search_fn="strong_wolfe").step(mismatch)
    return rows.detach().numpy()
