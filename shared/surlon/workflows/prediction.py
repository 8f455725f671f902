"""Dynamic survival prediction for new patients."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon.core.devices import resolve_device
from surlon.core.errors import UserError
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.reading import read_records
from surlon.data.cohort.records import NO_USABLE_SCAN, Reason, Records
from surlon.features.cautions import cautions
from surlon.features.levels import DoubtfulLevels, at_levels
from surlon.models.files import read_model
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study
from surlon.survival.grid import snap

LATEST = "latest"
TOO_EARLY = "unscored: last visit before the first landmark"
TOO_LATE = "unscored: last visit after the last landmark"
PAST_FOLLOW_UP = "unscored: horizon past follow-up"
FAILED_SCAN = "left out: failed scan"
Landmark = float | Literal["latest"]
COLUMNS = ["patient", "landmark", "horizon", "risk_score", "survival", "visits_used", "last_visit", "status"]
_RISKS = ["risk", "competing_risk"]


def predict(
    model: FittedModel | Path | str,
    table: pd.DataFrame | Records | Path | str,
    landmark: Landmark | Sequence[float] | None = None,
    horizons: float | Sequence[float] | None = None,
    *,
    patients: Path | str | None = None,
    device: str = "cpu",
    watch: Watcher = unwatched,
) -> pd.DataFrame:
    """Predict each patient's survival from their visits up to a landmark.

    Args:
        model: A model, or its folder.
        table: The patients' visits, with the study's input columns. It needs no outcome.
        landmark: One or several times within the trained range, or "latest" for each patient's last visit.
            By default the study's.
        horizons: How far ahead to predict, counted from the landmark. By default the study's.
        patients: A second table, with one row a patient.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        watch: Told how far the reading has come.

    Returns:
        One row for each patient, landmark and horizon. Given that the patient is event-free at the landmark, `risk` is
        the probability of the event by landmark + horizon, `competing_risk` that of a competing event first, and
        `survival` that of neither. With site baselines, `baseline` says whether the site's or the pooled one was used.
        The frame's `attrs["notes"]` say what you should know of the reading, such as each scan that failed, with its
        file and the remedy.

    Examples:
        >>> rows = surlon.predict(model, visits, landmark=6, horizons=[6, 12])
        >>> list(rows.columns[:5])
        ['patient', 'landmark', 'horizon', 'risk_score', 'survival']
    """
    model, device = read_model(model), resolve_device(device)
    landmarks, ahead = checked_request(model, landmark, horizons)
    records = records_to_score(model, table, landmarks, patients, watch)
    rows = prediction_rows(model, records, landmarks, ahead, device)
    rows.attrs["notes"] = records.notes
    return rows


def records_to_score(
    model: FittedModel,
    table: pd.DataFrame | Records | Path | str,
    landmarks: NDArray[np.float64] | None,
    patients: Path | str | None,
    watch: Watcher = unwatched,
) -> Records:
    """Without outcomes, and without anything after the last of `landmarks`."""
    if isinstance(table, Records):
        return table
    until = None if landmarks is None else landmarks.max() + model.study.prediction.visit_window
    study = model.study if patients is None else model.study.with_settings(data={"patients": Path(patients)})
    return read_records(study, table, outcomes=False, until=until, watch=watch)


def checked_landmarks(model: FittedModel, landmark: Landmark | Sequence[float] | None) -> NDArray[np.float64] | None:
    """None stands for each patient's latest visit."""
    if isinstance(landmark, str) and landmark.strip().lower() == LATEST:
        return None
    known = model.study.prediction.landmarks
    landmarks = _times("landmark", known if landmark is None else landmark)
    for time in landmarks:
        if not snap(known[0]) <= time <= snap(known[-1]):
            trained = trained_range(model.study)
            raise UserError(f"Landmark {time:g} is outside what the model knows: it was trained {trained}.")
    return landmarks


def checked_request(
    model: FittedModel, landmark: Landmark | Sequence[float] | None, horizons: float | Sequence[float] | None
) -> tuple[NDArray[np.float64] | None, NDArray[np.float64]]:
    """The landmarks (None for each patient's latest visit) and the horizons, if the model can speak for them."""
    prediction, unit = model.study.prediction, model.study.data.time_unit
    ahead = _times("horizons", prediction.horizons if horizons is None else horizons)
    if (ahead <= 0).any():
        raise UserError("Horizons are counted from the landmark, so they must be above 0.")
    landmarks = checked_landmarks(model, landmark)
    for time in prediction.landmarks[:1] if landmarks is None else landmarks:
        reach = float(_reach(model, np.array([time + prediction.visit_window]))[0])
        if ahead[-1] > reach:
            raise UserError(
                f"Horizon {ahead[-1]:g} is past the training patients' follow-up, which ends {reach:g} {unit} after "
                f"landmark {time:g}. Ask for shorter horizons."
            )
    return landmarks, ahead


def trained_range(study: Study) -> str:
    """Such as "from 12 to 18 months"."""
    first, last = study.prediction.landmarks[0], study.prediction.landmarks[-1]
    return (f"at {first:g}" if first == last else f"from {first:g} to {last:g}") + f" {study.data.time_unit}"


def _times(name: str, given: object) -> NDArray[np.float64]:
    try:
        times = np.unique(snap(given.split(",") if isinstance(given, str) else given))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        times = np.array([])
    if not len(times) or not np.isfinite(times).all():
        raise UserError(f"{name}: '{given}' is not a list of numbers such as 12,24.")
    return times


def _reach(model: FittedModel, at: NDArray[np.float64]) -> NDArray[np.float64]:
    """The longest horizon that follow-up supports from each time."""
    landmark = np.searchsorted(snap(model.study.prediction.starts), snap(at), side="right") - 1
    return snap(model.baseline.follow_up[np.maximum(landmark, 0)] - at)


def prediction_rows(
    model: FittedModel,
    records: Records,
    landmarks: NDArray[np.float64] | float | None,
    horizons: NDArray[np.float64],
    device: str,
) -> pd.DataFrame:
    """`predict`'s rows at these landmarks, or with None at each patient's latest visit."""
    prediction, known = model.study.prediction, len(records)
    shape = known + len(records.left_out), np.size(landmarks)  # type: ignore[arg-type]
    status = np.full(shape, "", object)
    status[known:, :] = np.array([f"unscored: {Reason(why).text}" for why in records.left_out.reason], object)[:, None]
    shown = np.full(shape, np.nan if landmarks is None else landmarks)
    if landmarks is None:
        last = records.visit_time[records.offsets[1:, None] - 1]
        at = np.maximum(last, prediction.starts[0])
        status[:known][last < snap(prediction.landmarks[0])] = TOO_EARLY
        status[:known][last > snap(prediction.starts[-1])] = TOO_LATE
        # As in every other row, the horizons count from landmark + window.
        shown[:known] = np.where(status[:known] == "", snap(at - prediction.visit_window), last)
    else:
        at = shown[:known] + prediction.visit_window
    visits = np.stack([records.visits_by(time) for time in at.T], axis=1)
    status[:known][visits == 0] = f"unscored: {Reason.NO_VISIT.text}"
    blank = np.stack([records.only_failed_scans_by(time) for time in at.T], axis=1)
    status[:known][blank & (status[:known] == "")] = f"unscored: {NO_USABLE_SCAN}"
    levels = model.levels or DoubtfulLevels(unseen={}, rare={})
    for own, seen in zip(status[:known].T, visits.T, strict=True) if levels.unseen else ():
        history = records.take(np.arange(known), np.maximum(seen, 1))
        for level, has in at_levels(model.study, history, levels.unseen).items():
            own[has & (own == "")] = f"unscored: no training patient had {level}"

    score, last_visit, used = np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape, np.int64)
    survival, beyond = np.full((*shape, len(horizons)), np.nan), np.zeros((*shape, len(horizons)), bool)
    risk = survival.copy()
    wanted = np.flatnonzero((status == "").any(axis=1))
    forecasts = model.forecasts(records.take(wanted), at[wanted], device) if len(wanted) else []
    for column, forecast in enumerate(forecasts):
        if (has_visit := status[wanted, column] == "").any():
            rows = wanted[has_visit], column
            history = records.take(rows[0], visits[rows])
            score[rows], survival[rows] = forecast.score[has_visit], forecast.survival(horizons)[has_visit]
            risk[rows] = forecast.risk(horizons)[has_visit]
            used[rows], last_visit[rows] = visits[rows], history.visit_time[history.offsets[1:] - 1]
            said = cautions(model.study, model.predictor.scaling, levels.rare, history, at[rows])
            failed = history.failed_scans_by(at[rows]) > 0
            said[failed] = [FAILED_SCAN if other == "ok" else f"{FAILED_SCAN}; {other}" for other in said[failed]]
            status[rows] = said
            beyond[rows] = horizons > _reach(model, at[rows])[:, None]

    survival, risk = (np.where(beyond, np.nan, each.round(10)) for each in (survival, risk))
    columns = np.broadcast_arrays(
        np.concatenate([records.patients, records.left_out.patients])[:, None, None],
        shown[..., None],
        horizons,
        score.round(10)[..., None],
        survival,
        used[..., None],
        last_visit[..., None],
        np.where(beyond, PAST_FOLLOW_UP, status[..., None]),
        risk,
        (1 - survival - risk).round(10).clip(0) * bool(model.competing) + 0.0,
    )
    table = pd.DataFrame({name: column.ravel() for name, column in zip(COLUMNS + _RISKS, columns, strict=True)})
    if model.study.model.baseline == "site":
        own = np.pad(model.sites_of(records) != np.array(None), (0, len(records.left_out)))
        used_baseline = np.where(own, "site", "pooled").repeat(risk[0].size if len(risk) else 0)
        table["baseline"] = np.where(np.isnan(risk.ravel()), "", used_baseline)
    return table
