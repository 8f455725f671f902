"""Calibration of predictions made at a patient's latest visit, when that falls between two trained landmarks.

python -m benchmarks.accuracy_between paper|atrophy
"""

from collections.abc import Sequence

import numpy as np
import typer
from lifelines import KaplanMeierFitter
from numpy.typing import NDArray

from benchmarks.accuracy import STUDIES
from surlon.core.terminal import print_table
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import Selection
from surlon.models.fitted import FittedModel
from surlon_sim.subsets import train_on

Floats = NDArray[np.float64]
_LANDMARKS = {"paper": (6, 24), "atrophy": (6, 18)}
"""Far enough apart that two planned visits lie between them."""
_FIRST_FRESH_SEED, _IN_A_COHORT, _GROUPS = 10_000, 1000, 10


def _at_a_visit_between(models: Sequence[FittedModel], records: Records, seed: int, device: str) -> Floats:
    """(patients, 2 + models · horizons) the time left, the event and each risk, from one visit picked in advance."""
    prediction, (time, event) = models[0].study.prediction, records.outcome
    # The day of the question does not depend on the patient, or those with more visits would count more.
    asked = np.random.default_rng(seed).uniform(prediction.starts[0], prediction.starts[-1], len(records))
    visit = records.offsets[:-1] + records.visits_by(asked)
    has_next = visit < records.offsets[1:]
    at = np.where(has_next, records.visit_time[np.minimum(visit, len(records.visit_time) - 1)], np.inf)
    chosen = np.flatnonzero(at < np.minimum(time, prediction.starts[-1]))
    seen, horizons = records.take(chosen), np.array(prediction.horizons)
    risks = [1 - model.forecast(seen, at[chosen], device).survival(horizons) for model in models]
    return np.column_stack([time[chosen] - at[chosen], event[chosen], *risks])


def calibration_errors(time: Floats, event: Floats, risk: Floats, horizon: float) -> Floats:
    """(10,) the Kaplan-Meier risk less the mean predicted risk, in tenths of the patients by predicted risk."""
    return np.array(
        [
            1 - KaplanMeierFitter().fit(time[group], event[group]).predict(horizon) - risk[group].mean()
            for group in np.array_split(np.argsort(risk), _GROUPS)
        ]
    )


def main(name: str, seeds: int = 5, patients: int = 20_000, device: str = "cpu") -> None:
    make, source = STUDIES[name]
    studies = [make(seed=seed, prediction={"landmarks": _LANDMARKS[name]}) for seed in range(seeds)]
    models = [train_on(s, source.records(s).by_site(), Selection(role="all"), device=device).model for s in studies]
    parts: list[Floats] = []
    while sum(map(len, parts)) < patients:
        seed = _FIRST_FRESH_SEED + len(parts)
        parts.append(_at_a_visit_between(models, source.make(_IN_A_COHORT, seed).records(studies[0]), seed, device))
    time, event, *columns = np.concatenate(parts)[:patients].T
    horizons, rows = studies[0].prediction.horizons, []
    for position, horizon in enumerate(horizons):
        errors = np.array([calibration_errors(time, event, r, horizon) for r in columns[position :: len(horizons)]])
        by_model = np.abs(errors).mean(axis=1)
        figures = by_model.mean(), by_model.max(), np.abs(errors).max(axis=1).mean(), errors.mean()
        rows.append([f"{horizon:g}", *(f"{figure:.3f}" for figure in figures)])
    header = ["Horizon", "Calibration error", "Worst model's", "Worst tenth's", "Observed less predicted"]
    print_table(f"{name}: {seeds} models, {patients:,} fresh patients", header, rows)


if __name__ == "__main__":
    typer.run(main)
