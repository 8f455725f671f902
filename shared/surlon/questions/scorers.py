"""The weights that a question carries, and how a site scores its patients with them."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.roles import Selection
from surlon.features.chunks import prepared_chunks
from surlon.features.design import RowFeatures, row_features
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.models.ensemble import Ensemble
from surlon.models.fitted import FittedModel
from surlon.models.network import bound_score, with_linear_score
from surlon.models.predictor import Predictor
from surlon.models.scanner_effects import predictor_at


class Scored(NamedTuple):
    rows: Tensor
    scores: Tensor
    """(rows, members) in float64, attached to the parameters that gave them."""


class LinearScorer(Bundle):
    """A linear score for each of several selections, so that all inner folds are fitted in the same trips."""

    kind: Literal["linear"] = "linear"
    scalings: tuple[Scaling, ...] = Field(min_length=1)
    """One for all selections, or one for each."""
    weights: Array
    """(selections, members, features)"""

    @property
    def shape(self) -> tuple[int, int]:
        """Members, and weights in each."""
        return self.weights.shape[1], self.weights.shape[2]

    def parameters(self, site: Workspace, index: int) -> list[Tensor]:
        return [torch.tensor(self.weights[index], dtype=torch.float64, device=site.device, requires_grad=True)]

    def design(self, site: Workspace, index: int) -> tuple[RowFeatures, Tensor]:
        """Every row's features for that selection, and its first member's weights."""
        features = row_features(site, self.scalings)[index % len(self.scalings)]
        return features, features.values.new_tensor(self.weights[index, 0])

    def score(self, site: Workspace, index: int, selection: Selection, parameters: list[Tensor]) -> Iterator[Scored]:
        features, _ = self.design(site, index)
        rows = torch.from_numpy(site.selected_rows(selection)).to(site.device)
        yield Scored(rows, bound_score(features.scores(parameters[0]).index_select(0, rows)))


class ModelScorer(Bundle):
    """A whole model. Its linear score is fixed, and its network is what trains."""

    kind: Literal["model"] = "model"
    predictor: Predictor
    dropout_seed: int | None = Field(None, ge=0)
    """Never applied to validation patients."""

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 0 if self.predictor.network is None else len(self.predictor.network)

    def network(self, site: Workspace) -> Ensemble:
        """The site's copy, with these weights loaded."""
        assert self.predictor.network is not None
        network = self.kept_network(site)
        network.load_vector(self.predictor.network)
        return network

    def kept_network(self, site: Workspace) -> Ensemble:
        """The site's copy, with whatever weights were loaded last."""
        predictor = self.predictor
        assert predictor.network is not None
        key = (
            len(predictor.network),
            predictor.network_weight,
            predictor.smoothness,
            *(value.tobytes() for value in predictor.constants.values()),
        )
        return site.keep("network", key, lambda: predictor.loaded_network(site.study, site.device))

    def parameters(self, site: Workspace, index: int) -> list[Tensor]:
        return [] if self.predictor.network is None else list(self.network(site).trainable.values())

    def score(self, site: Workspace, index: int, selection: Selection, parameters: list[Tensor]) -> Iterator[Scored]:
        return (Scored(rows, outputs[:, :1]) for rows, outputs in self.outputs(site, selection))

    def linear_score(self, site: Workspace) -> Tensor:
        """(rows,) as the site's own copy of the model will give it."""

        def build() -> Tensor:
            own = predictor_at(site.study, self.predictor, [site])
            weights = torch.tensor(own.linear, dtype=torch.float64, device=site.device)
            return row_features(site, [own.scaling])[0].scores(weights)

        return site.keep("linear score", (self.predictor.scaling.contents(), self.predictor.linear.tobytes()), build)

    def outputs(self, site: Workspace, selection: Selection) -> Iterator[Scored]:
        """The score, then the network's other outputs, under the weights that `parameters` loaded."""
        scaling, linear = self.predictor.scaling, self.linear_score(site)
        if self.predictor.network is None:
            rows = torch.from_numpy(site.selected_rows(selection)).to(site.device)
            yield Scored(rows, bound_score(linear[rows, None]))
            return
        network, seed = self.kept_network(site), None if selection.validation else self.dropout_seed
        for chunk in prepared_chunks(site, scaling, selection):
            added = network.run(chunk.batch, seed)[chunk.in_cohort]
            yield Scored(chunk.rows, with_linear_score(added, linear[chunk.rows]))


class StoredScorer(Bundle):
    """A finished model, which builds its inputs by its own study. Under `--evaluate` that is not the site's."""

    kind: Literal["stored"] = "stored"
    model: FittedModel

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 0

    def parameters(self, site: Workspace, index: int) -> list[Tensor]:
        return []

    def score(self, site: Workspace, index: int, selection: Selection, parameters: list[Tensor]) -> Iterator[Scored]:
        model = self.model
        if len(site.selected_rows(selection)):
            yield Scored(*predictor_at(model.study, model.predictor, [site]).row_scores(model.study, site, selection))


Scorer = Annotated[LinearScorer | ModelScorer | StoredScorer, Field(discriminator="kind")]


def back_propagate(scored: Scored, parameters: list[Tensor], derivative: Tensor) -> Tensor:
    """The gradient, as one float64 vector, of a loss whose derivative in the scores is `derivative`."""
    # Given the derivative as an argument, torch would import sympy, which takes half a second.
    parts = torch.autograd.grad((scored.scores * derivative).sum(), parameters, materialize_grads=True)
    return torch.cat([part.reshape(-1) for part in parts]).double()
