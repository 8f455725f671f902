"""Calibration of predictions made between two trained landmarks, beside that at the landmarks.

python -m benchmarks.accuracy_between synthetic paper|atrophy
python -m benchmarks.accuracy_between real pbc|paquid FOLDER

`--by-calendar` interpolates as the models of 0.1.0 do.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import typer
from lifelines import KaplanMeierFitter

from benchmarks.accuracy import STUDIES
from benchmarks.promise import real_study
from surlon.core.arrays import Floats
from surlon.core.terminal import print_table
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import EVERYONE
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study
from surlon_sim.subsets import train_on

app = typer.Typer(add_completion=False)

_LANDMARKS = {"paper": (6, 24), "atrophy": (6, 18), "pbc": (1, 5), "paquid": (3, 10)}
"""Far enough apart that two planned visits lie between them."""
_WHEN = ("At a visit", "On any day", "First landmark", "Last landmark")
_FIRST_FRESH_SEED, _IN_A_COHORT, _GROUPS, _FOLDS = 10_000, 1000, 10, 5


def _trained(study: Study, records: Records, by_calendar: bool, device: str = "cpu") -> FittedModel:
    sites = {"all": records} if records.site is None else records.by_site()
    model = train_on(study, sites, EVERYONE, device=device).model
    return model.replace(baseline=model.baseline.replace(advance=None)) if by_calendar else model


def _predicted(models: Sequence[FittedModel], records: Records, seed: int, device: str = "cpu") -> list[Floats]:
    """For each of `_WHEN`, (patients at risk, 2 + models · horizons) the time left, the event and each risk."""
    prediction, (time, event) = models[0].study.prediction, records.outcome
    first, last = prediction.starts
    # The day of the question does not depend on the patient, or those with more visits would count more.
    asked = np.random.default_rng(seed).uniform(first, last, len(records))
    visit = records.offsets[:-1] + records.visits_by(asked)
    next_visit = np.where(visit < records.offsets[1:], np.append(records.visit_time, last)[visit], last)
    at = np.column_stack(np.broadcast_arrays(next_visit.clip(max=last), asked, first, last))
    chosen = at < time[:, None]
    chosen[:, 0] &= next_visit < last
    horizons = np.array(prediction.horizons)
    risks = np.concatenate(
        [[1 - each.survival(horizons) for each in model.forecasts(records, at, device)] for model in models], axis=2
    )
    return [np.column_stack([time - at[:, n], event, risks[n]])[chosen[:, n]] for n in range(len(_WHEN))]


def calibration_errors(time: Floats, event: Floats, risk: Floats, horizon: float, groups: int = _GROUPS) -> Floats:
    """(groups,) the Kaplan-Meier risk less the mean predicted risk, in equal parts of the patients by that risk."""
    return np.array(
        [
            1 - KaplanMeierFitter().fit(time[group], event[group]).predict(horizon) - risk[group].mean()
            for group in np.array_split(np.argsort(risk), groups)
        ]
    )


@app.command()
def synthetic(
    name: str,
    seeds: int = 5,
    patients: int = 20_000,
    max_steps: int = 300,
    by_calendar: bool = False,
    device: str = "cpu",
) -> None:
    """One model for each seed, tested on fresh patients."""
    make, source = STUDIES[name]
    settings = {"prediction": {"landmarks": _LANDMARKS[name]}, "training": {"max_steps": max_steps}}
    studies = [make(seed=seed, **settings) for seed in range(seeds)]
    models = [_trained(study, source.records(study), by_calendar, device) for study in studies]
    parts: list[list[Floats]] = []
    while sum(len(at_a_visit) for at_a_visit, *_ in parts) < patients:
        seed = _FIRST_FRESH_SEED + len(parts)
        parts.append(_predicted(models, source.make(_IN_A_COHORT, seed).records(studies[0]), seed, device))
    horizons, rows = studies[0].prediction.horizons, []
    for when, own in zip(_WHEN, zip(*parts, strict=True), strict=True):
        time, event, *columns = np.concatenate(own)[:patients].T
        for position, horizon in enumerate(horizons):
            errors = np.array([calibration_errors(time, event, r, horizon) for r in columns[position :: len(horizons)]])
            by_model = np.abs(errors).mean(axis=1)
            figures = by_model.mean(), by_model.max(), np.abs(errors).max(axis=1).mean(), errors.mean()
            rows.append([when, f"{horizon:g}", *(f"{figure:.3f}" for figure in figures)])
    header = ["When", "Horizon", "Calibration error", "Worst model's", "Worst tenth's", "Observed less predicted"]
    print_table(f"{name}: {seeds} models, {patients:,} fresh patients", header, rows)


@app.command()
def real(name: str, folder: Path, seeds: int = 5, max_steps: int = 300, by_calendar: bool = False) -> None:
    """The default model, with each patient predicted from the other folds. Every seed draws new folds and days."""
    study = real_study(name, folder).with_settings(
        model={"kind": "surlonformer"}, prediction={"landmarks": _LANDMARKS[name]}, training={"max_steps": max_steps}
    )
    records = read_records(study)
    parts: list[list[Floats]] = []
    for seed in range(seeds):
        folds = np.random.default_rng(seed).permutation(len(records)) % _FOLDS
        for fold in range(_FOLDS):
            model = _trained(study, records.take(np.flatnonzero(folds != fold)), by_calendar)
            parts.append(_predicted([model], records.take(np.flatnonzero(folds == fold)), len(parts)))
    horizons, rows = study.prediction.horizons, []
    for when, own in zip(_WHEN, zip(*parts, strict=True), strict=True):
        time, event, *risks = np.concatenate(own).T
        errors = (calibration_errors(time, event, *pair, groups=1)[0] for pair in zip(risks, horizons, strict=True))
        rows.append([when, str(len(time) // seeds), *(f"{error:.3f}" for error in errors)])
    print_table(f"{name}: observed less predicted", ["When", "Patients", *(f"{h:g} years" for h in horizons)], rows)


if __name__ == "__main__":
    app()
