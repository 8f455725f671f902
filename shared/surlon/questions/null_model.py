"""The likelihood's first two derivatives where every score is zero. Settings are chosen on these alone.

However many weights are tried on that approximation, the answers hold no more than a selection's weighted sums of its
features and of their products. Sums of exp(score) at as many weights could be solved for the rows.
"""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor

from surlon.core.blocks import first_rows, patient_blocks, row_blocks
from surlon.core.bundle import Array
from surlon.data.cohort.roles import INNER_FOLDS
from surlon.features.cells import Cells, NullModel
from surlon.features.design import RowFeatures, row_features
from surlon.features.question import Question
from surlon.features.scaling import Scaling
from surlon.features.workspace import Workspace
from surlon.questions.stratified import own_likelihood
from surlon.study.schema import Study

MOST_PENALTIES = 14
SEARCH_STEPS = 30
_PATIENTS_FOR_A_COLUMN, _MOST_COLUMNS = 8, 700


def is_narrow(patients: float, varying: float, columns: float) -> bool:
    """Whether the `Information` of a design with so many columns, of which some are `varying`, may be asked for."""
    return patients >= _PATIENTS_FOR_A_COLUMN * varying and columns <= _MOST_COLUMNS


class _AboutTheNullModel(Question):
    wide: ClassVar[bool] = True

    nulls: tuple[NullModel, ...] = Field(min_length=1, max_length=INNER_FOLDS)
    scalings: tuple[Scaling, ...] = Field(min_length=1, max_length=INNER_FOLDS)
    """One for all selections, or one for each."""

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.model.linear_path

    def terms(self, site: Workspace, index: int) -> tuple[RowFeatures, Tensor, Tensor]:
        """Every row's features; and its expected and observed events, (rows, 1), which are 0 outside the selection.

        With a baseline for each site, the null model is the site's own, and the features are centred within it.
        """
        null, selection = self.nulls[index], self.nulls[index].cells.selection
        stratified = site.study.model.baseline == "site"

        def build() -> tuple[Tensor, Tensor]:
            events = _own_events(site, null.cells) if stratified else null.events(site)
            expected, observed = (
                torch.tensor(each * site.is_selected(selection), device=site.device) for each in events
            )
            return expected[:, None], observed[:, None]

        features = row_features(site, self.scalings)[index % len(self.scalings)]
        expected, observed = site.keep(("null model", selection), null.contents(), build)
        if stratified:
            mean = expected.T @ features.values / expected.sum().clamp(min=1e-300)
            features = replace(features, values=features.values - mean)
        return features, expected, observed


def _own_events(site: Workspace, pooled: Cells) -> tuple[NDArray[np.float64], ...]:
    """`NullModel.events` under the site's own hazard, at the landmarks that are summed."""
    edges, used = pooled.exposure.edges if pooled.exposure else pooled.edges, pooled.landmarks_used.astype(bool)
    (null,) = own_likelihood(site, edges, (pooled.selection.whole,)).nulls
    if not null.cells.size:
        return np.zeros(len(site.rows.patient)), np.zeros(len(site.rows.patient))
    return tuple(each * used[site.rows.landmark] for each in null.events(site))


class ScoreSums(_AboutTheNullModel):
    """(selections, 2, features + mixes) Σ U and Σ U² over patients.

    A patient's U is Σ (observed − expected)·x over their rows.
    """

    reveals: ClassVar[str] = (
        "how each feature of the linear score is associated with the outcome, and the variance of that"
    )

    mixes: Array
    """(mixes, features)"""

    @classmethod
    def quota(cls, study: Study) -> int:
        return 4

    def check(self, study: Study) -> None:
        if len(self.mixes) > 64:
            raise ValueError("it asks for too many mixes of features")

    def shape(self, study: Study) -> tuple[int, ...]:
        return len(self.nulls), 2, sum(self.mixes.shape)

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        sums = torch.zeros(self.shape(site.study), dtype=torch.float64, device=site.device)
        mixes, patient = torch.tensor(self.mixes, device=site.device), site.rows.patient
        firsts = first_rows(patient)
        for index, total in enumerate(sums):
            features, expected, observed = self.terms(site, index)
            residual, own_mixes = observed - expected, mixes[:, features.kept]
            columns = torch.cat([features.kept, torch.arange(features.width, total.shape[1], device=site.device)])
            for rows, starts in patient_blocks(firsts, *features.values.shape):
                own = residual[rows] * features.values[rows]
                if len(starts) < len(own):
                    owner = torch.tensor(np.unique(patient[rows], return_inverse=True)[1], device=site.device)
                    own = own.new_zeros(len(starts), own.shape[1]).index_add_(0, owner, own)
                own = torch.hstack([own, own @ own_mixes.T]) if len(mixes) else own
                total.index_add_(1, columns, torch.stack([own.sum(0), own.square_().sum(0)]))
        return sums.cpu().numpy()


class Information(_AboutTheNullModel):
    """(features + 1, features + 1) Σ expected·x xᵀ, where x ends in a 1.

    With few patients for its size it would give the span of their rows.
    """

    reveals: ClassVar[str] = "how the table's inputs vary together, once, if there are far more patients than inputs"

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        return study.model.linear_path and not study.scan_channels and not any(study.l1_ratios("linear score"))

    @classmethod
    def quota(cls, study: Study) -> int:
        return 2

    def check(self, study: Study) -> None:
        if len(self.nulls) > 1 or self.nulls[0].cells.selection.inner is not None:
            raise ValueError("it is only for all of a model's training patients")

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(self.scalings[0].feature_mean) + 1,) * 2

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        features, expected, _ = self.terms(site, 0)
        values, total = features.values, expected.new_zeros(self.shape(site.study))
        products = values.new_zeros((values.shape[1],) * 2)
        for rows in row_blocks(*values.shape):
            products.addmm_(values[rows].T, values[rows] * expected[rows])
        total[features.kept, :-1] = features.widened(products)
        total[-1] = total[:, -1] = torch.cat([features.sums(expected[:, 0]), expected.sum(0)])
        return total.cpu().numpy()


class QuadraticLoss(_AboutTheNullModel):
    """(selections, members, …) Σ expected·(r + r²/2) − observed·r, and then its gradient in the features.

    Without `gradient` it comes in parts: Σ (observed − expected)·rᵏ for k = 0, 1, and Σ expected·rᵏ for k = 0, 1, 2.
    """

    reveals: ClassVar[str] = "how the features of the linear score vary together, in the directions that are tried"

    weights: Array
    """(selections, members, features)"""
    gradient: bool

    @model_validator(mode="after")
    def _few_members(self) -> Self:
        if self.weights.ndim != 3 or len(self.weights) != len(self.nulls) or self.weights.shape[1] > MOST_PENALTIES:
            raise ValueError("the weights do not match the selections")
        return self

    @classmethod
    def applies_to(cls, study: Study) -> bool:
        """A plain Cox model whose penalty is given has nothing to choose."""
        return study.model.linear_path and (study.cross_fits or study.training.penalizer is None)

    @classmethod
    def quota(cls, study: Study) -> int:
        return 2 * (SEARCH_STEPS + 1)

    def shape(self, study: Study) -> tuple[int, ...]:
        return *self.weights.shape[:2], 1 + self.weights.shape[2] if self.gradient else 5

    def compute(self, site: Workspace) -> NDArray[np.float64]:
        sums = []
        for index, weights in enumerate(torch.tensor(self.weights, device=site.device)):
            features, expected, observed = self.terms(site, index)
            scores = features.scores(weights)
            if self.gradient:
                loss = (scores * (expected * (1 + scores / 2) - observed)).sum(0)[:, None]
                sums.append(torch.hstack([loss, features.sums((expected * (1 + scores) - observed).T)]))
            else:
                powers = torch.stack([scores**power for power in range(3)])
                sums.append(torch.vstack([((observed - expected) * powers[:2]).sum(1), (expected * powers).sum(1)]).T)
        return torch.stack(sums).cpu().numpy()
