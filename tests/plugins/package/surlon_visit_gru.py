"""A plug-in, written as its own package would be: against surlon's public names alone."""

import torch
from torch import nn

import surlon


class Options(surlon.Options):
    hidden: int = 12


def latest(by_visit, batch):
    return by_visit.take_along_dim(batch.visible[..., None] - 1, dim=1)


class VisitGru(nn.Module):
    def __init__(self, study):
        super().__init__()
        inputs, hidden = surlon.table_width(study), study.model.options["hidden"]
        self.visits = nn.GRU(inputs, hidden, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(hidden, 1))

    def forward(self, batch):
        return self.head(latest(self.visits(batch.table)[0], batch))[..., 0]


class VisitMlp(nn.Module):
    """With a random buffer, a frozen layer and a layer that it never uses."""

    def __init__(self, study):
        super().__init__()
        inputs = surlon.table_width(study)
        self.register_buffer("phase", torch.randn(24))
        self.frozen = nn.Linear(inputs, 24).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(24, 1))

    def forward(self, batch):
        return self.head(torch.cos(3 * self.frozen(latest(batch.table, batch)) + self.phase))[..., 0]


class Squares(surlon.FeatureGroup):
    name = "squares"

    def columns(self):
        return [surlon.Column(f"{name} squared", block="squares") for name in self.study.data.numeric]

    def values(self, records, encoded, visits):
        numeric = len(self.study.data.numeric)
        return (
            (records.numeric[visits] - self.scaling.table_mean[:numeric]) * self.scaling.table_gain[0, :numeric]
        ) ** 2


KIND = surlon.ModelKind(network=VisitGru, options=Options)
LINEAR = surlon.ModelKind(features=(Squares,))
