"""The weights that a question carries, and how a site scores its patients with them."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from surlon.core.bundle import Array, Bundle
from surlon.data.cohort.roles import Selection
from surlon.features.scaling import Scaling
from surlon.features.site_inputs import prepared_chunks, row_features, selected_rows
from surlon.features.workspace import Workspace
from surlon.models.network import Network, bound_score, with_linear_score
from surlon.models.predictor import Predictor, build_network


class Scored(NamedTuple):
    rows: Tensor
    scores: Tensor
    """(rows, members) in float64, attached to the parameters that gave them."""


class LinearScorer(Bundle):
    """Many linear scores at once, so that every penalty and every inner fold is fitted in the same trips."""

    kind: Literal["linear"] = "linear"
    scaling: Scaling
    weights: Array
    """(selections, members, features)"""

    @property
    def shape(self) -> tuple[int, int]:
        """Members, and weights in each."""
        return self.weights.shape[1], self.weights.shape[2]

    def parameters(self, site: Workspace, index: int) -> list[Tensor]:
        return [torch.tensor(self.weights[index], dtype=torch.float64, device=site.device, requires_grad=True)]

    def score(self, site: Workspace, selection: Selection, parameters: list[Tensor]) -> Iterator[Scored]:
        rows = torch.from_numpy(selected_rows(site, selection)).to(site.device)
        yield Scored(rows, bound_score((row_features(site, self.scaling) @ parameters[0].T).index_select(0, rows)))


class ModelScorer(Bundle):
    """A whole model. Its linear score is fixed, and its network is what trains."""

    kind: Literal["model"] = "model"
    predictor: Predictor
    dropout_seed: int | None = Field(None, ge=0)
    """Never applied to validation patients."""

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 0 if self.predictor.network is None else len(self.predictor.network)

    def network(self, site: Workspace) -> Network:
        smoothness = self.predictor.smoothness
        return site.keep("network", smoothness, lambda: build_network(site.study, smoothness).to(site.device))

    def parameters(self, site: Workspace, index: int) -> list[Tensor]:
        if self.predictor.network is None:
            return []
        network = self.network(site)
        network.load_vector(self.predictor.network)
        return network.parameter_list

    def score(self, site: Workspace, selection: Selection, parameters: list[Tensor]) -> Iterator[Scored]:
        return (Scored(rows, outputs[:, :1]) for rows, outputs in self.outputs(site, selection))

    def outputs(self, site: Workspace, selection: Selection) -> Iterator[Scored]:
        """The score, then the network's other outputs, under the weights that `parameters` loaded."""
        scaling, weights = self.predictor.scaling, self.predictor.linear
        linear = site.keep(
            "linear score",
            (scaling.contents(), weights.tobytes()),
            lambda: row_features(site, scaling) @ torch.tensor(weights, dtype=torch.float64, device=site.device),
        )
        if self.predictor.network is None:
            rows = torch.from_numpy(selected_rows(site, selection)).to(site.device)
            yield Scored(rows, bound_score(linear[rows, None]))
            return
        network, seed = self.network(site), None if selection.validation else self.dropout_seed
        for chunk in prepared_chunks(site, scaling, selection):
            added = network.outputs(chunk.batch, seed)[chunk.in_cohort]
            yield Scored(chunk.rows, with_linear_score(added, linear[chunk.rows]))


Scorer = Annotated[LinearScorer | ModelScorer, Field(discriminator="kind")]


def back_propagate(scored: Scored, parameters: list[Tensor], derivative: Tensor) -> Tensor:
    """The gradient, as one float64 vector, of a loss whose derivative in the scores is `derivative`."""
    # Given the derivative as an argument, torch would import sympy, which takes half a second.
    parts = torch.autograd.grad((scored.scores * derivative).sum(), parameters, materialize_grads=True)
    return torch.cat([part.reshape(-1) for part in parts]).double()
