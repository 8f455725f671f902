"""Anything that forecasts, tested as a trained model would be."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from surlon.core.errors import UserError
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.estimation.evaluation import evaluate_held_out, exact_workspace
from surlon.models.fitted import FittedModel
from surlon.questions.follow_up import shared_grid
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.forecast import Forecast
from surlon.survival.grid import snap
from surlon.survival.metrics.results import Evaluation


class Forecaster(Protocol):
    """A `FittedModel` is one."""

    @property
    def proportional(self) -> bool:
        """Whether one score orders the patients at every horizon."""

    def forecast(self, records: Records, at: float, device: str = "cpu") -> Forecast:
        """For patients who are event-free at `at`, the start of one of the study's landmarks."""


Fitter = Callable[[Study, Records], Forecaster]
"""From the training patients of all sites, pooled, to a forecaster."""


class _Blinded(FittedModel):
    """Shows a forecaster neither outcomes nor later visits, so that no variant can use them."""

    forecaster: Any

    @property
    def proportional(self) -> bool:
        return self.forecaster.proportional

    def forecast(self, records: Records, at: float | NDArray[np.float64], device: str = "cpu") -> Forecast:
        known = records.take(np.arange(len(records)), records.visits_by(at))
        blind = replace(known, time=None, event=None, competing=None, entry=None, episodes=None)
        found = self.forecaster.forecast(blind, at, device)
        if self.study.data.has_competing and found.incidence is None:
            raise UserError(
                "The study has competing events, and its forecast has no `incidence`. 1 − survival would overstate the "
                "event's risk. Give the cumulative incidence, as surlon.survival.incidence.with_competing does."
            )
        if np.isnan(found.score).any():
            raise UserError("Its forecast has a score that is not a number. Give every patient one.")
        # Only the order counts, and evaluation would tie all scores beyond the range of surlon's own.
        return replace(found, score=rankdata(snap(found.score)) / len(known))

    def at_sites(self, sites: object, *, baselines: bool = True) -> Self:
        return self

    def digest(self, exclude: object = None) -> str:
        return str(id(self))


def evaluate_forecaster(
    study: Study, forecaster: Forecaster, test: Records, training: Records | None = None, device: str = "cpu"
) -> Evaluation:
    """Every metric on all of `test`, with no merging of small cells and no noise.

    A horizon beyond the follow-up of `training` gets no Brier score and no calibration.
    """
    if isinstance(forecaster, FittedModel):
        follow_up = forecaster.baseline.follow_up
    else:
        follow_up = np.full(len(study.prediction.landmarks), (training or test).outcome.time.max())
    baseline = Baseline(edges=np.zeros(0), cumulative_hazard=np.zeros(0), follow_up=follow_up)
    model = _Blinded.model_construct(study=study, baseline=baseline, forecaster=forecaster)  # type: ignore[call-arg]
    site = exact_workspace(study, test, device)
    return evaluate_held_out(site.ask, site.study, model, Selection(role="all"), shared_grid(site.ask, site.study))
