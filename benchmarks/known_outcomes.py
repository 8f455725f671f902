"""`known_risk` with a competing event, delayed entry and categorical columns, and a model in closed form."""

from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.known_risk import HAZARD, known_model, known_study, records_of
from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study
from surlon.survival.forecast import Forecast
from surlon.survival.grid import snap

LEVELS = {"sex": ["F", "M"], "stage": ["I", "II", "III"]}


def outcome_study(min_cell: int = 10, *, competing: bool = False, entry: bool = False, **tables: Any) -> Study:
    data: dict[str, Any] = {"categorical": LEVELS, "entry": "entry" if entry else None}
    data |= {"event_values": [1], "censored_values": [0], "competing_values": [2]} if competing else {}
    return known_study(min_cell, landmarks=[0], horizons=[24]).with_settings(data=data).with_settings(**tables)


def _competing_hazard(x: Floats, z: Floats) -> Floats:
    return HAZARD * np.exp(0.3 * x + 0.8 * z)


def outcome_cohort(
    patients: int, seed: int, *, competing: bool = False, entry: bool = False, censoring: float = 1 / 90
) -> Records:
    """The event's hazard is HAZARD · exp(x), and any competing one's also depends on z. `stage` goes with x.

    With `entry`, 60% would enter within 30 months, and are seen only if they are then still free of both events.
    Censoring counts from entry.
    """
    rng, drawn = np.random.default_rng(seed), 3 * patients if entry else patients
    x, z, noise = rng.normal(size=(3, drawn))
    begins = rng.uniform(-20, 30, drawn).clip(0) * entry
    onset = rng.exponential(np.exp(-x) / HAZARD)
    other = rng.exponential(1 / _competing_hazard(x, z)) if competing else np.full(drawn, np.inf)
    time = np.min([onset, other, begins + rng.exponential(1 / censoring, drawn), np.full(drawn, 120)], axis=0)
    records = replace(
        records_of(x, time, onset == time),
        numeric=np.column_stack([x, z]),
        categorical=np.column_stack([rng.integers(2, size=drawn), np.digitize(x + 2 * noise, [-1, 1])]),
        competing=(other == time) if competing else None,
        entry=snap(begins) if entry else None,
    )
    return records.take(np.flatnonzero(snap(time) > snap(begins))[:patients])


class _ClosedForm(FittedModel):
    effect: float
    hazard: float

    @property
    def proportional(self) -> bool:
        return not self.study.data.has_competing

    def at_sites(self, *_: Any, **__: Any) -> "_ClosedForm":
        return self

    def forecast(self, records: Records, at: float | Floats, device: str = "cpu") -> Forecast:
        x, z = records.numeric[records.offsets[:-1]].T[..., None]
        own = self.hazard * np.exp(self.effect * x)
        both = own + _competing_hazard(x, z) * self.study.data.has_competing

        def incidence(ahead: Floats) -> Floats:
            return own / both * -np.expm1(-both * ahead)

        return Forecast(
            self.effect * x[:, 0], lambda ahead: np.exp(-both * ahead), None if self.proportional else incidence
        )


def outcome_model(study: Study, effect: float = 1, hazard: float = HAZARD) -> FittedModel:
    """The true model of `outcome_cohort` by default. It works with `summed`, not through messages."""
    plain = known_model(known_study(**study.prediction.model_dump()), effect, hazard)
    return _ClosedForm(study=study, predictor=plain.predictor, baseline=plain.baseline, effect=effect, hazard=hazard)
