"""What every network has in common: its call, its dropout, and its weights as one vector."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surlon.features.batches import Batch

SCORE_LIMIT = 15.0
_SATURATION = 5.0
_LOW_31_BITS = 2**31 - 1


def bound_score(score: Tensor) -> Tensor:
    """Unchanged within ±15 and saturating at ±20, so that Σ exp(r) has a known range without asking for a maximum."""
    within = score.clamp(-SCORE_LIMIT, SCORE_LIMIT)
    return within + _SATURATION * torch.tanh((score - within) / _SATURATION)


def with_linear_score(outputs: Tensor, linear: Tensor) -> Tensor:
    """A network's `outputs` (n, outputs), of which the first becomes the whole, bounded score."""
    return torch.cat([bound_score(linear + outputs[:, 0])[:, None], outputs[:, 1:]], dim=1)


def keyed_dropout(values: Tensor, rate: float, keys: Tensor, seed: int | None, place: int) -> Tensor:
    """Dropout on `values` (B, n, width) whose mask is a hash of the patient, the seed and the position.

    So a second pass sees the same mask, and the mask depends on no site, chunk or device. `place` tells apart the
    uses in one network. Without a seed, nothing is dropped.
    """
    if seed is None or not rate:
        return values
    state = _mix(keys ^ ((seed * 16 + place) * 0x2545F491 & _LOW_31_BITS))
    position = torch.arange(values.shape[1] * values.shape[2], device=values.device).view(values.shape[1:])
    kept = _mix((state[:, None, None] + position * 0x3C6EF372) & _LOW_31_BITS) >= int(rate * 2**31)
    return values * kept / (1 - rate)


def _mix(state: Tensor) -> Tensor:
    for multiplier in (0x7FEB352D, 0x046CA68B):
        state = (state ^ (state >> 15)) * multiplier & _LOW_31_BITS
    return state ^ (state >> 16)


class Network(nn.Module):
    def forward(self, batch: Batch, dropout_seed: int | None = None) -> Tensor:
        """(B, L) what the network adds to each patient's score at each landmark."""
        raise NotImplementedError

    def outputs(self, batch: Batch, dropout_seed: int | None = None) -> Tensor:
        """(B, L, outputs) that score, then anything else that the network says."""
        return self(batch, dropout_seed)[..., None]

    @cached_property
    def parameter_list(self) -> list[Tensor]:
        """Walking the modules anew at each step costs a small site as much as a layer does."""
        return list(self.parameters())

    def is_silent(self) -> bool:
        """Whether the output is sure to be zero, as it is when validation found nothing to add to the linear score."""
        return False

    def vector(self) -> NDArray[np.float32]:
        return nn.utils.parameters_to_vector(self.parameters()).detach().cpu().numpy()

    def load_vector(self, weights: NDArray[np.floating]) -> None:
        parameters = self.parameter_list
        vector = torch.tensor(weights, dtype=parameters[0].dtype, device=parameters[0].device)
        for parameter, part in zip(parameters, vector.split([p.numel() for p in parameters]), strict=True):
            parameter.data = part.view_as(parameter)

    def penalised(self) -> NDArray[Any]:
        """How much the elastic net acts on each entry: on weight matrices, not biases, gains or embeddings."""
        parts = [np.full(p.numel(), p.ndim > 1 and "weight" in name) for name, p in self.named_parameters()]
        return np.concatenate(parts)


class SurvivalHead(nn.Module):
    """A perceptron with one hidden layer, on a summary of the visits and the latest covariates."""

    def __init__(self, width: int, covariates: int, *, start_at_zero: bool) -> None:
        super().__init__()
        self.hidden = nn.Linear(width + covariates, width)
        # The partial likelihood ignores a constant, so a bias could only drift.
        self.score = nn.Linear(width, 1, bias=False)
        if start_at_zero:
            nn.init.zeros_(self.score.weight)

    def forward(self, summary: Tensor, batch: Batch) -> Tensor:
        latest = batch.table.take_along_dim(batch.visible[..., None] - 1, dim=1)
        return self.score(nn.functional.gelu(self.hidden(torch.cat([summary, latest], dim=-1)))).squeeze(-1)
