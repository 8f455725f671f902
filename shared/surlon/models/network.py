"""What every network has in common: its call, its modes, and its weights as one vector."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from surlon.features.batches import Batch

Priors = dict[Tensor, ArrayLike]
"""The precision of some weights' normal priors, at `network_penalizer = 1`. Each broadcasts against its weight."""

UNDAMPED_SCORE = 15.0
_SATURATION = 5.0


def bound_score(score: Tensor) -> Tensor:
    """Unchanged within ±15 and saturating at ±20, so that Σ exp(r) has a known range without asking for a maximum."""
    within = score.clamp(-UNDAMPED_SCORE, UNDAMPED_SCORE)
    return within + _SATURATION * torch.tanh((score - within) / _SATURATION)


def with_linear_score(outputs: Tensor, linear: Tensor) -> Tensor:
    """A network's `outputs` (n, outputs), of which the first becomes the whole, bounded score."""
    return torch.cat([bound_score(linear + outputs[:, 0])[:, None], outputs[:, 1:]], dim=1)


class Network(nn.Module):
    stackable = False
    """Whether several copies can run as one under `torch.func.vmap`, with a tensor for `Batch.seed`, and gain by it."""

    def forward(self, batch: Batch) -> Tensor:
        """(B, L) what the network adds to each patient's score at each landmark."""
        raise NotImplementedError

    def outputs(self, batch: Batch) -> Tensor:
        """(B, L, outputs) that score, then anything else that the objective needs."""
        return self(batch)[..., None]

    def run(self, batch: Batch, dropout_seed: int | None) -> Tensor:
        """`outputs` in training mode with a seed, and in evaluation mode without. One seed gives one dropout mask."""
        if self.training != (dropout_seed is not None):
            self.train(dropout_seed is not None)
        return self.outputs(batch._replace(seed=dropout_seed))

    def is_silent(self) -> bool:
        """Whether the output is sure to be zero, as it is before a network on a linear score has trained."""
        return False

    @cached_property
    def trainable(self) -> dict[str, Tensor]:
        """Walking the modules anew at each step costs a small site as much as a layer does."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def constants(self) -> dict[str, Tensor]:
        """What a `state_dict` holds beside the trained weights: buffers and frozen parameters.

        No message may hold an infinity, so an attention mask is left to be built anew.
        """
        trained = set(map(id, self.trainable.values()))
        state = self.state_dict(keep_vars=True).items()
        return {name: value.data for name, value in state if id(value) not in trained and value.isfinite().all()}

    def vector(self) -> NDArray[np.float32]:
        return nn.utils.parameters_to_vector(self.trainable.values()).detach().cpu().numpy()

    def load_vector(self, weights: NDArray[np.floating]) -> None:
        parameters = list(self.trainable.values())
        vector = torch.tensor(weights, dtype=parameters[0].dtype, device=parameters[0].device)
        for parameter, part in zip(parameters, vector.split([p.numel() for p in parameters]), strict=True):
            parameter.data = part.view_as(parameter)

    def priors(self, events: float) -> Priors:
        """For a study in which so many training patients have the event."""
        return {}

    def prior_precision(self, events: float) -> NDArray[np.float64]:
        priors = self.priors(events)
        return np.concatenate([np.full(p.shape, priors.get(p, 0), float).ravel() for p in self.trainable.values()])

    def penalised(self) -> NDArray[Any]:
        """How much the elastic net acts on each entry: on weight matrices, and not on biases, gains or positions."""
        return np.concatenate(
            [np.full(p.numel(), p.ndim > 1 and "weight" in name) for name, p in self.trainable.items()]
        )
