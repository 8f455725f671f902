"""SurLonFormer (arXiv 2508.09328): vision encoder → causal sequence encoder → survival head."""

import torch
from torch import Tensor, nn

from surlon.features.batches import Batch
from surlon.features.history import has_history, view_count
from surlon.features.table import column_names
from surlon.models.network import Network, Priors
from surlon.models.networks.head import SurvivalHead, prior_of
from surlon.models.networks.layers import KeyedDropout
from surlon.models.networks.sequence import SequenceEncoder, TimeEmbedding
from surlon.models.networks.vision import vision_encoder
from surlon.study.schema import Study


class SurLonFormer(Network):
    """One token for each visit, from its scan, table and time. A Transformer reads those up to each landmark.

    Args:
        study: Its `[model]` gives the sizes, and its `[data]` and `[scans]` say which parts there are.
    """

    def __init__(self, study: Study) -> None:
        super().__init__()
        settings, columns = study.model, len(column_names(study))
        covariates = columns * view_count(study)
        self.visit_dropout, self.summary_dropout = (KeyedDropout(settings.dropout, place) for place in (0, 1))
        self.vision = vision_encoder(study)
        # One row of a table is no sequence, and the head reads it better alone.
        reads_visits = self.vision is not None or has_history(study) or not study.summarises
        # As published, covariates reach only the head. Their history joins the visits with the other changes.
        in_visits = reads_visits and columns and (settings.changes or self.vision is None)
        # Summaries give the head the changes. Visit by visit, their noise would let the encoder tell patients apart.
        self.token_values = columns if study.summarises else covariates
        self.table = nn.Linear(self.token_values + columns, settings.width) if in_visits else None
        self.time = TimeEmbedding(study) if reads_visits and settings.visit_times else None
        self.sequence = SequenceEncoder(settings) if reads_visits else None
        silent = settings.linear_path or study.summarises or study.has_patch_statistics
        self.head = SurvivalHead(study, start_at_zero=silent, visits=reads_visits)
        self.has_prior = bool(columns) and not settings.preset
        self.stackable = self.vision is None or settings.vision_layers == 1

    def forward(self, batch: Batch) -> Tensor:
        if self.sequence is None:
            return self.head(None, batch)
        parts = []
        if self.vision is not None:
            parts.append(self.vision(batch))
        if self.table is not None:
            parts.append(self.table(torch.cat([batch.table[..., : self.token_values], batch.observed], dim=-1)))
        if self.time is not None:
            parts.append(self.time(batch.time))
        visits = self.visit_dropout(sum(parts[1:], parts[0]), batch)
        summary = self.sequence(visits, batch.visible)
        return self.head(self.summary_dropout(summary, batch), batch)

    def priors(self, events: float) -> Priors:
        priors: Priors = {} if self.vision is None else {**self.vision.priors()}
        if self.has_prior:
            # Scans take many steps to show anything. A prior would have closed their way into the head by then.
            free = 0 if self.vision is None else self.head.hidden.out_features
            priors |= prior_of(self.head.hidden, events, free) | prior_of(self.head.score, events)
            priors |= {} if self.table is None else prior_of(self.table, events)
        return priors

    def is_silent(self) -> bool:
        return not self.head.score.weight.any()
