"""Local epochs on a site's own Cox loss, for the strategies that aggregate weights."""

from math import ceil
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from surlon.core.bundle import Array
from surlon.data.cohort.roles import MOST_BATCHES, Selection
from surlon.features.design import row_features
from surlon.features.question import Question
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.models.objectives.base import objective_of
from surlon.models.optimisers import Adam, ElasticNet
from surlon.models.prior import Prior
from surlon.models.regularisation import network_rule
from surlon.questions.likelihood import PooledLikelihood
from surlon.questions.scorers import LinearScorer, ModelScorer
from surlon.questions.separable_loss import Members, OnABaseline, SeparableLoss
from surlon.questions.stratified import own_likelihood
from surlon.study.schema import Study

LINEAR_ROUNDS = 80
_LINEAR_STEPS_IN_AN_EPOCH = 3
_LOCAL_BATCH = 256


def _proximal_mu(study: Study) -> float:
    return study.training.proximal_mu if study.training.strategy == "fedprox" else 0


class LocalLinearUpdate(Question):
    """(selections, members, coefficients) their change, times the site's number of events."""

    reveals: ClassVar[str] = "how the linear score's weights changed in training on the site's patients"

    scalings: tuple[Scaling, ...] = Field(min_length=1)
    prior: Prior
    coefficients: Array
    penalty: ElasticNet
    edges: Array
    selections: tuple[Selection, ...] = Field(min_length=1)

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.training.strategy != "exact" and study.model.linear_path

    @classmethod
    def quota(cls, study: Study) -> int:
        return 2 * LINEAR_ROUNDS

    def check(self, study: Study) -> None:
        if self.coefficients.shape[:2] != (len(self.selections), 1) or len(self.selections) > 1:
            raise ValueError("it asks for more than one linear score")

    def shape(self, study: Study) -> tuple[int, ...]:
        return self.coefficients.shape

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        likelihood, mu = own_likelihood(site, self.edges, self.selections), _proximal_mu(site.study)
        key = self.scalings[0].contents(), self.prior.contents(), self.selections
        step = 1 / (site.keep(("curvature", self.selections[0].cause), key, lambda: self._curvature(site)) + mu)
        coefficients = self.coefficients
        for _ in range(site.study.training.local_epochs * _LINEAR_STEPS_IN_AN_EPOCH):
            scorer = LinearScorer(scalings=self.scalings, weights=self.prior.weights(coefficients))
            gradient = self.prior.by_coefficient(likelihood.loss_and_gradient(scorer)[1])
            coefficients = self.penalty.shrink(
                coefficients - step * (gradient + mu * (coefficients - self.coefficients)), step
            )
        events = np.array([sets.event_terms for sets in likelihood.risk_sets])
        return (coefficients - self.coefficients) * events[:, None, None]

    def _curvature(self, site: Workspace) -> float:
        """The largest variance of the features in any direction, by power iteration: the loss's curvature at zero."""
        rows = site.selected_rows(self.selections[0].replace(inner=None))
        if not len(rows):
            return 1
        features = row_features(site, self.scalings)[0].take(rows)
        features = torch.hstack([features, features @ torch.tensor(self.prior.mixes, device=site.device).T])
        scale = torch.tensor(self.prior.scale.max(axis=(0, 1)), device=site.device)
        features = (features - features.mean(0)) * scale
        direction = features.new_ones(features.shape[1])
        for _ in range(20):
            direction = features.T @ (features @ torch.nn.functional.normalize(direction, dim=0)) / len(rows)
        return max(float(direction.norm()), 1)


class LocalNetworkUpdate(OnABaseline):
    """(members, weights + 1) the change in the weights, then the site's loss, each times its number of events.

    Only a mixture of hazards stands on the baseline. A Cox model has the site's own risk sets.
    """

    reveals: ClassVar[str] = "how each network's weights changed in training on the site's patients, and the loss there"
    wide: ClassVar[bool] = False
    batched: ClassVar[bool] = False

    members: Members
    events: PositiveFloat
    """Over all sites, which sets the strength of the prior."""
    edges: Array
    dropout_seed: int = Field(ge=0)

    @property
    def patients(self) -> Selection:
        return self.members.selections[0].whole

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.training.strategy != "exact" and study.kind.network is not None

    @classmethod
    def quota(cls, study: Study) -> int:
        return SeparableLoss.quota(study)

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(self.members.weights), self.members.weights.shape[1] + 1

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        members = self.scorers(self.members, self.dropout_seed)
        return np.stack([self._update(site, scorer, selection) for scorer, selection, _ in members])

    def _update(self, site: Workspace, scorer: ModelScorer, selection: Selection) -> NDArray[np.float64]:
        training, start = site.study.training, scorer.predictor.network
        assert start is not None
        # The members cut their patients into the same batches, and so share the prepared chunks.
        patients = site.cohort(selection.replace(inner=None)).any(axis=1).sum()
        batches = min(ceil(patients / min(_LOCAL_BATCH, training.batch_size)) or 1, MOST_BATCHES)
        selections = tuple(selection.replace(batch=batch, batches=batches) for batch in range(batches))
        likelihood = own_likelihood(site, self.edges, selections)
        rule = network_rule(site.study, scorer.network(site).members[0], self.events)
        adam, first_epoch_loss = Adam.start(start), 0.0
        for step in range(training.local_epochs * batches):
            batch = likelihood.only(step % batches)
            if not (events := batch.risk_sets[0].event_terms):
                continue
            loss, gradient = self._loss_and_gradient(
                site, batch, adam.weights, (scorer.dropout_seed or 0) * 1009 + step
            )
            pull = _proximal_mu(site.study) * (adam.weights - start)
            adam = rule.step(adam, gradient + pull)
            first_epoch_loss += loss * events * (step < batches)
        events = sum(sets.event_terms for sets in likelihood.risk_sets)
        return np.append((adam.weights - start).astype(np.float64) * events, first_epoch_loss)

    def _loss_and_gradient(
        self, site: Workspace, batch: PooledLikelihood, weights: NDArray[np.floating], seed: int
    ) -> tuple[float, NDArray[np.float64]]:
        if objective_of(site.study).proportional:
            scorer = ModelScorer(predictor=self.predictor.replace(network=weights), dropout_seed=seed)
            loss, gradient = batch.loss_and_gradient(scorer)
            return loss[0, 0], gradient[0, 0]
        alone = Members(weights=weights[None], shifts=np.zeros((1, 0)), selections=batch.selections)
        question = SeparableLoss(predictor=self.predictor, baseline=self.baseline, training=alone, dropout_seed=seed)
        totals, _, gradient = question.split(site.ask(question))
        return totals.mean_loss, gradient[0]
