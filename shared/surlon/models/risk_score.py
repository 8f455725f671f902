"""A trained model's whole score as one `torch.nn.Module`."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surlon.data.cohort.records import Records
from surlon.features.batches import Batch, make_batch
from surlon.features.design import Design
from surlon.models.fitted import FittedModel
from surlon.models.network import bound_score


class Tensors(NamedTuple):
    """B patients at L landmarks, prepared as in training."""

    patients: NDArray[np.str_]
    """(B,) ids."""
    features: Tensor
    """(B, L, features) the design matrix of the linear score."""
    batch: Batch

    @classmethod
    def of(cls, model: FittedModel, records: Records, starts: NDArray[np.float64], device: str) -> Self:
        """Of the patients who have a visit by the first of `starts`, and at each more than failed scans."""
        visible = np.stack([records.visits_by(start) for start in starts], axis=1)
        blank = np.any([records.only_failed_scans_by(start) for start in starts], axis=0)
        chosen = np.flatnonzero(visible.all(axis=1) & ~blank)
        history, visible, scaling = (
            records.take(chosen, visible[chosen].max(axis=1)),
            visible[chosen],
            model.predictor.scaling,
        )
        features = Design(model.study, scaling).matrix(history, (history.offsets[:-1, None] + visible - 1).ravel())
        batch = make_batch(model.study, scaling, history, np.broadcast_to(starts, visible.shape), visible, device)
        return cls(history.patients, batch.at.new_tensor(features).unflatten(0, visible.shape), batch)

    def to(self, target: torch.dtype | torch.device | str) -> Self:
        """On another device, or with another type of float, as `nn.Module.to` would make a module."""

        def moved(value: Any) -> Any:
            keeps = not torch.is_tensor(value) or (isinstance(target, torch.dtype) and not value.is_floating_point())
            return value if keeps else value.to(target)

        return self._replace(features=moved(self.features), batch=Batch(*map(moved, self.batch)))


class RiskScore(nn.Module):
    """`linear` holds the linear score's weights, and `network` is the trained network, or None. Both are copies."""

    def __init__(self, model: FittedModel) -> None:
        super().__init__()
        predictor = model.predictor
        self.linear = nn.Parameter(torch.tensor(predictor.linear, dtype=torch.float32))
        self.network = None if predictor.network is None else predictor.loaded_network(model.study)
        self.eval()

    def forward(self, inputs: Tensors) -> Tensor:
        """(B, L) the `risk_score` of `predict`."""
        score = inputs.features @ self.linear
        return bound_score(score if self.network is None else score + self.network(inputs.batch))
