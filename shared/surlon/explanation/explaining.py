"""From a model and a table to one patient's explanation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from surlon.core.devices import resolve_device
from surlon.core.errors import UserError
from surlon.core.files import require_unused
from surlon.core.spelling import quoted, tidy
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.reading import read
from surlon.data.cohort.records import Records
from surlon.data.scans.descriptors import open_picture
from surlon.data.tables.findings import Findings
from surlon.explanation.case import Case
from surlon.explanation.contributions import contributions
from surlon.explanation.descriptors import departures_of
from surlon.explanation.folder import write_explanation
from surlon.explanation.occlusion import occlude
from surlon.explanation.results import Explanation
from surlon.explanation.spaces import spaces_of
from surlon.models.files import read_model
from surlon.models.fitted import FittedModel
from surlon.survival.grid import snap
from surlon.workflows.prediction import Landmark, checked_request, prediction_rows, trained_range

_CURVE_POINTS = 100


def explain(
    model: FittedModel | Path | str,
    table: pd.DataFrame | Path | str,
    patient: str | int,
    out: Path | str | None = None,
    *,
    landmark: Landmark | Sequence[float] | None = None,
    horizons: float | Sequence[float] | None = None,
    patients: Path | str | None = None,
    detail: int = 1,
    device: str = "cpu",
    watch: Watcher = unwatched,
) -> Explanation:
    """Show why the model gives one patient their risk, and their outlook at earlier landmarks.

    Args:
        model: A model, or its folder.
        table: A table that holds the patient's visits.
        patient: An id or, in a table without ids, a row's number from 1.
        out: A new or empty folder for the page, pictures and tables.
        landmark: As for `predict`. The last one is explained.
        horizons: As for `predict`.
        patients: A second table, with one row a patient.
        detail: The number of masked regions along each side of a patch.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        watch: Told how far the work has come.

    Returns:
        The `predictions`, each input's `contributions` and, with scans, the `occlusion` maps. With competing
        events those are about the event's score, and `competing_contributions` about the other's.

    Examples:
        >>> sorted(surlon.explain(model, visits, "7").contributions["input"])
        ['age', 'sex']
    """
    model, device, patient = read_model(model), resolve_device(device), tidy(str(patient))
    landmarks, ahead = checked_request(model, landmark, horizons)
    if detail < 1:
        raise UserError(
            f"detail is {detail}, but it is the number of parts into which each side of a patch is cut. Give 1 or more."
        )
    if out is not None:
        require_unused(Path(out))
    study = model.study if patients is None else model.study.with_settings(data={"patients": Path(patients)})
    prediction, findings = study.prediction, Findings()
    until = None if landmarks is None else landmarks[-1] + prediction.visit_window
    reading = read(study, table, findings, outcomes=False, until=until, only=patient, watch=watch)
    findings.raise_problems()
    # Everyone else counts as left out, and would get rows too.
    others = reading.records.left_out
    records = replace(reading.records, left_out=others.take(others.patients == patient))

    watch("Explaining", 0, 1)
    last = None if landmarks is None else float(landmarks[-1])
    rows = _own_rows(model, records, patient, last, ahead, device)
    if rows["survival"].isna().all():
        raise UserError(_why_unscored(model, reading.all_visits.table.name, patient, rows["status"].iloc[0]))
    at = max(records.visit_time[-1], prediction.starts[0]) if until is None else until
    earlier = np.union1d(snap(prediction.landmarks), [] if landmarks is None else landmarks)
    shown = [*earlier[snap(earlier + prediction.visit_window) < snap(at)].tolist(), last]
    fine = np.union1d(snap(np.linspace(0, ahead[-1], _CURVE_POINTS + 1)), ahead)
    every = pd.concat([_own_rows(model, records, patient, time, fine, device) for time in shown], ignore_index=True)
    start = np.repeat([at if time is None else time + prediction.visit_window for time in shown], len(fine))

    files = reading.scans.usable_files if reading.scans else []
    case = replace(Case.of(model, records, 0, float(at), device), departures=departures_of(files, study))
    chances = ["survival", *["risk", "competing_risk"] * bool(model.competing)]
    found = Explanation(
        case=case,
        predictions=every[every["horizon"].isin(ahead)].reset_index(drop=True),
        curves=every.assign(time=snap(start + every["horizon"]))[["landmark", "time", *chances]].dropna(),
        contributions=contributions(case),
        competing_contributions=model.competing and contributions(replace(case, model=model.of_cause("competing"))),
        occlusion=occlude(case, detail) if len(case.scanned) else None,
        spaces=spaces_of(files, study.scans) if files else (),
        pictures=tuple(open_picture(each.paths[0], study.scans) for each in files if case.departures is not None),
        notes=tuple(findings.notes),
    )
    if out is not None:
        write_explanation(found, Path(out))
    return found


def _own_rows(
    model: FittedModel,
    records: Records,
    patient: str,
    landmark: float | None,
    horizons: NDArray[np.float64],
    device: str,
) -> pd.DataFrame:
    rows = prediction_rows(model, records, landmark, horizons, device)
    return rows[rows["patient"] == patient]


def _why_unscored(model: FittedModel, table: str, patient: str, status: str) -> str:
    return (
        f"{table}: patient {quoted(patient)} has no prediction to explain ({status.removeprefix('unscored: ')}). "
        f"Check their rows, --horizons and --landmark. The model predicts {trained_range(model.study)}."
    )
