"""The true risk of a synthetic cohort as a variant: the best that any model could do on the same test patients."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from surlon.data.cohort.records import Records
from surlon.study.schema import Study
from surlon.survival.forecast import Forecast
from surlon_sim.cohorts.synthetic import SyntheticCohort
from surlon_sim.comparison.sources import SyntheticSource
from surlon_sim.comparison.variants import Variant

TRUTH = "true risk"


@dataclass(frozen=True)
class TrueRisk:
    cohort: SyntheticCohort
    patient_column: str | None
    proportional: bool = True

    def forecast(self, records: Records, at: float, device: str = "cpu") -> Forecast:
        assert self.cohort.baseline is not None
        hazard, everyone = self.cohort.baseline.cumulative_hazard, self.cohort.visits[self.patient_column].unique()
        risk = self.cohort.risk[np.searchsorted(everyone, records.patients)]
        return Forecast(risk, lambda ahead: np.exp(-np.exp(risk)[:, None] * (hazard(at + ahead) - hazard(at))))


def truth_variant(source: SyntheticSource) -> Variant:
    return Variant(TRUTH, fit=partial(_true_risk, source))


def _true_risk(source: SyntheticSource, study: Study, training: Records) -> TrueRisk:
    return TrueRisk(source.cohort(study.seed), study.data.patient)
