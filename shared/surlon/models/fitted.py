"""A trained model: all that a prediction needs."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.core.devices import within_memory
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.features.levels import DoubtfulLevels
from surlon.features.workspace import Workspace
from surlon.models.objectives.base import Objective, objective_of
from surlon.models.predictor import Predictor
from surlon.models.scanner_effects import predictor_at
from surlon.models.site_baselines import OWN_SITE, site_baselines
from surlon.study.schema import Study
from surlon.survival.baseline import Baseline
from surlon.survival.forecast import Forecast
from surlon.survival.incidence import with_competing
from surlon.survival.isotonic import Calibration
from surlon.survival.outcome import Cause


class HazardModel(Bundle):
    """The hazard of one cause."""

    predictor: Predictor
    baseline: Baseline
    calibration: Calibration | None = None
    # Left out where there are none, so that a question is byte for byte the one whose answer a ledger holds.
    stratified: Selection | None = Field(None, exclude_if=lambda value: value is None)
    """While a model with site baselines trains: the patients on whom each site fits its own."""
    site_baselines: dict[str, Array] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """Once it has trained: a `cumulative_hazard` by site. A real site's copy has only its own, under the name ""."""

    def sites_of(self, records: Records) -> NDArray[Any]:
        """(n,) whose of `site_baselines` each patient gets, or None for the pooled one."""
        if OWN_SITE in self.site_baselines or records.site is None:
            return np.full(len(records), OWN_SITE if OWN_SITE in self.site_baselines else None, object)
        return np.where(np.isin(records.site, list(self.site_baselines)), records.site, np.array(None))

    def _at_sites(self, study: Study, sites: Sequence[Workspace], baselines: bool) -> Self:
        own = self.replace(predictor=predictor_at(study, self.predictor, sites), stratified=None)
        if self.stratified is None or not baselines:
            return own
        return own.replace(site_baselines=site_baselines(study, own.predictor, self.baseline, self.stratified, sites))

    def _forecasts(self, study: Study, records: Records, at: Floats, device: str) -> list[Forecast]:
        outputs = within_memory(lambda: self.predictor.outputs_over_time(study, records, at, device), device)
        objective = objective_of(study)
        strata: list[tuple[Any, Objective]] = [(slice(None), objective(study, self.baseline))]
        sites = self.sites_of(records) if self.site_baselines else None
        for name, hazard in self.site_baselines.items():
            if len(rows := np.flatnonzero(sites == name)):
                strata.append((rows, objective(study, self.baseline.replace(cumulative_hazard=hazard))))

        def forecast(outputs: torch.Tensor, times: Floats) -> Forecast:
            equivalent = self.baseline.equivalent_time(study.prediction, times, records.latest_input_by)

            def survival(horizons: Floats) -> Floats:
                curves = np.empty((len(times), len(horizons)))
                for rows, own in strata:
                    curves[rows] = own.survival(
                        outputs[rows], times[rows], np.asarray(horizons, float), equivalent[rows]
                    )
                return curves

            calibrated = self.calibration and self.calibration.apply(study.prediction, equivalent, survival)
            return Forecast(outputs[:, 0].numpy(), calibrated or survival)

        return list(map(forecast, outputs.unbind(1), at.T))


class FittedModel(HazardModel):
    """The event's hazard, with the study and any competing event's hazard."""

    study: Study
    competing: HazardModel | None = Field(None, exclude_if=lambda value: value is None)
    levels: DoubtfulLevels | None = Field(None, exclude_if=lambda value: value is None)
    """Of a run's final model. Format 1 has none."""

    @property
    def proportional(self) -> bool:
        """Whether one score orders the patients by their risk at every horizon."""
        return objective_of(self.study).proportional and not (self.competing or self.stratified or self.site_baselines)

    def of_cause(self, cause: Cause) -> "FittedModel":
        """One cause's model by itself, as if the other could not happen."""
        own = self.competing if cause == "competing" else self
        return FittedModel(study=self.study, **{name: getattr(own, name) for name in HazardModel.model_fields})

    def with_competing(self, other: "FittedModel") -> Self:
        return self.replace(competing=HazardModel(**{name: getattr(other, name) for name in HazardModel.model_fields}))

    def at_sites(self, sites: Sequence[Workspace], *, baselines: bool = True) -> Self:
        """A newly trained model, with these sites' baselines and scanners' effects. The coordinator's has none."""
        competing = self.competing and self.competing._at_sites(self.study, sites, baselines)
        return self._at_sites(self.study, sites, baselines).replace(competing=competing)

    def forecast(self, records: Records, at: float | Floats, device: str = "cpu") -> Forecast:
        """For every patient in `records`, from their visits up to `at`, given that they are event-free then."""
        return self.forecasts(records, np.broadcast_to(np.asarray(at, np.float64), len(records))[:, None], device)[0]

    def forecasts(self, records: Records, at: Floats, device: str = "cpu") -> list[Forecast]:
        """A `forecast` for each column of `at`, shaped (patients, times), at little more than the cost of one."""
        own = self._forecasts(self.study, records, at, device)
        if self.competing is None:
            return own
        others, both = self.competing._forecasts(self.study, records, at, device), self.competing.baseline
        return list(
            map(with_competing, own, others, (self.baseline.jumps(self.study.prediction, t, both) for t in at.T))
        )
