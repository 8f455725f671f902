"""The survival head, and what it reads of the table at a landmark."""

from math import pi, sqrt

import numpy as np
import torch
from torch import Tensor, nn

from surlon.features.batches import Batch
from surlon.features.history import has_history
from surlon.features.summaries import summary_spans, summary_width
from surlon.features.table import column_names, table_width
from surlon.models.network import Priors
from surlon.models.networks.layers import KeyedDropout
from surlon.study.schema import Study

_PRECISION = 0.3
_MEAN_SIZE = sqrt(2 / pi)
"""Of a standard normal value."""


def prior_of(layer: nn.Linear, events: float, free: int = 0) -> Priors:
    """It leaves the first `free` inputs alone.

    On two layers in a row it is a group lasso on the hidden units, whose threshold follows √(inputs · events), as the
    noise in a unit's gradient does.
    """
    return {layer.weight: _PRECISION * layer.in_features * sqrt(events) * (np.arange(layer.in_features) >= free)}


class LatestInputs:
    """The table at each landmark's latest visit. With summaries, also how far from usual its history has been."""

    def __init__(self, study: Study) -> None:
        spans, none = summary_spans(study), slice(0, 0)
        self._views = slice(len(column_names(study)) if spans and not has_history(study) else table_width(study))
        self._summaries = slice(spans.get("rank", none).stop, summary_width(study))  # The ranks are in the table.
        self._history = slice(spans.get("mean", none).start, spans.get("highest", none).stop)
        self.width = sum(own.stop - (own.start or 0) for own in (self._views, self._summaries, self._history))

    def __call__(self, batch: Batch) -> Tensor:
        """(B, L, width)"""
        latest = batch.visible[..., None] - 1
        table, summaries = (each.take_along_dim(latest, dim=1) for each in (batch.table, batch.summaries))
        unusual = summaries[..., self._history].abs() - _MEAN_SIZE
        return torch.cat([table[..., self._views], summaries[..., self._summaries], unusual], dim=-1)


class SurvivalHead(nn.Module):
    """A perceptron with one hidden layer, on the latest inputs and, if there are `visits`, a summary of them."""

    def __init__(self, study: Study, *, start_at_zero: bool, visits: bool = True) -> None:
        super().__init__()
        width, self.latest = study.model.width, LatestInputs(study)
        self.dropout = KeyedDropout(study.model.dropout * study.summarises, place=2)
        self.hidden = nn.Linear(width * visits + self.latest.width, width)
        # The partial likelihood ignores a constant, so a bias could only drift.
        self.score = nn.Linear(width, 1, bias=False)
        if start_at_zero:
            nn.init.zeros_(self.score.weight)

    def forward(self, summary: Tensor | None, batch: Batch) -> Tensor:
        inputs = self.latest(batch) if summary is None else torch.cat([summary, self.latest(batch)], dim=-1)
        return self.score(self.dropout(nn.functional.gelu(self.hidden(inputs)), batch)).squeeze(-1)
