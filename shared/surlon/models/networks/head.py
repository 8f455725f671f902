"""The survival head, and what it reads of the table at a landmark."""

from math import pi, sqrt

import numpy as np
import torch
from torch import Tensor, nn

from surlon.features.batches import Batch
from surlon.features.history import has_history
from surlon.features.summaries import summary_spans
from surlon.features.table import column_names, table_width
from surlon.models.network import Priors
from surlon.models.networks.layers import KeyedDropout
from surlon.study.schema import Study

_PRECISION = 0.08
_HISTORY = ("mean", "lowest", "highest")
_PLAIN = ("missing", "bend", "count", *_HISTORY)
"""The ranks are in the table already."""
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
        spans = summary_spans(study)
        self._views = len(column_names(study)) if spans and not has_history(study) else table_width(study)
        self._plain, self._unusual = ([spans[name] for name in names if name in spans] for names in (_PLAIN, _HISTORY))
        self.width = self._views + sum(span.stop - span.start for span in self._plain + self._unusual)

    def __call__(self, batch: Batch) -> Tensor:
        """(B, L, width)"""
        latest = torch.arange(len(batch.visible), device=batch.visible.device)[:, None], batch.visible - 1
        table, summaries = batch.table[..., : self._views][latest], batch.summaries[latest]
        unusual = (summaries[..., span].abs() - _MEAN_SIZE for span in self._unusual)
        return torch.cat([table, *(summaries[..., span] for span in self._plain), *unusual], dim=-1)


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
