"""The draft itself: inputs, scans, landmarks and horizons, as a commented study file."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.core.spelling import column_key, listed, words
from surlon.data.cohort.deaths import names_death
from surlon.data.cohort.reading import Reading, read
from surlon.data.cohort.visits import read_ids
from surlon.data.cohort.wide import as_visits, wide_titles
from surlon.data.scans.errors import ScanError
from surlon.data.scans.method import with_method
from surlon.data.scans.reading import read_scan
from surlon.data.study_file import load_study
from surlon.data.tables.bids import PARTICIPANT, SESSION, SESSION_MONTH, read_bids
from surlon.data.tables.column import Column
from surlon.data.tables.findings import Findings
from surlon.data.tables.reading import TableSource, read_patient_table, read_table
from surlon.data.tables.table import Table
from surlon.study.data import DAYS_IN, DataSettings, TableFormat
from surlon.study.local import LocalColumns
from surlon.study.presets import preset_settings
from surlon.study.scans import ScanSettings
from surlon.workflows.drafting.families import beside_a_baseline, find_layout, names_a_later_time, numbered_repeats
from surlon.workflows.drafting.patient_ids import id_by_values
from surlon.workflows.drafting.profile import MOST_LEVELS, Profile
from surlon.workflows.drafting.roles import Guesses, guess_roles
from surlon.workflows.drafting.suspects import suspects
from surlon.workflows.drafting.text import study_text
from surlon.workflows.drafting.times import guess_times
from surlon.workflows.drafting.wide import ask_for_times, draft_wide

_SMALLEST_HEAD_MM, _MOST_FILES_TRIED = 100, 15
_CODINGS = ("event_values", "censored_values", "competing_values")
_LATER = re.compile(r"\b(death|died|dead|censor|censored|outcome|event|followup|dx|los|length of stay|discharged?)\b")
_UNTIMED = {"landmarks": [0], "horizons": [1]}


@dataclass(frozen=True)
class Draft:
    text: str
    """The study file."""
    questions: tuple[str, ...]
    """What the data could not settle. Each also stands in the text."""


def draft_study(
    table: TableSource,
    *,
    patients: "str | PathLike[str] | None" = None,
    relative_to: "str | PathLike[str]" = ".",
    sheet: str | None = None,
    patients_sheet: str | None = None,
    encoding: str = "utf-8",
) -> Draft:
    """Draft a study from the names and values of a table's columns.

    Args:
        table: The visit table: a data frame, a file or a BIDS folder.
        patients: A second table, with one row a patient.
        relative_to: The folder that the draft's paths are relative to.
        sheet: The visit table's sheet, in a workbook.
        patients_sheet: The same for `patients`.
        encoding: The encoding of text tables.

    Returns:
        The study file's `text`, and the `questions` that only its author can settle.

    Examples:
        >>> 'event = "event"' in surlon.draft_study(visits).text
        True
    """
    form, findings = TableFormat(sheet=sheet, patients_sheet=patients_sheet, encoding=encoding), Findings()
    path = Path(table) if isinstance(table, str | PathLike) else None
    second = None if patients is None else Path(patients)
    clinical = second if second and second.is_dir() else None
    if path and path.is_dir():
        visits = read_bids(path, clinical, None, form, Findings())
    else:
        visits = read_table(table, None, form, findings)
    patient_table = read_patient_table(second, table, None, form, findings) if second and not clinical else None
    findings.raise_problems()
    if not len(visits):
        raise UserError(f"{visits.name} has a header but no rows. Export it again.")

    guesses = _profiles(visits, patient_table)
    if preset := _adni_preset(visits):
        present = set(map(column_key, visits.header))
        usual = preset_settings(preset)
        guesses.data = {"preset": preset, "numeric": [name for name in usual["numeric"] if column_key(name) in present]}
        guesses.data |= {} if "ptgender" in present else {"categorical": {}}
        guesses.data |= {} if "site" in present else {"site": ""}
    else:
        guesses = _guess_roles_and_inputs(guesses, visits, patient_table)
    omitted = guesses.omitted
    data = guesses.data | form.model_dump(exclude_defaults=True)

    prediction: dict[str, Any] = dict(_UNTIMED)
    # Times and leaks are the same whichever way round an undecided coding is.
    undecided = {key: guesses.questions[key][0] for key in _CODINGS if key in guesses.questions}
    if "outcome.competing" in guesses.questions:
        undecided["outcome"] = data["outcome"] | {"competing": guesses.questions["outcome.competing"][0]}
    reading = _trial(data | undecided | ({"patients": second} if second else {}), table, guesses)
    _ask_about_inputs(guesses)
    _ask_about_competing_events(guesses, reading)
    if reading is None:
        guesses.questions["horizons"] = None, "choose the landmarks and horizons, in the table's unit of time."
    else:
        prediction = guess_times(reading.records, data.get("time_unit", "months"))
    data["numeric"] = [name for name in data["numeric"] if name not in omitted]
    if not preset and (levels := {name: each for name, each in data.pop("categorical").items() if name not in omitted}):
        data["categorical"] = levels
    located = {
        key: os.path.relpath(place.parent.resolve() / place.name, Path(relative_to).resolve())
        for key, place in (("path", path), ("patients", second))
        if place
    }
    scans = _guess_scans(guesses.chosen["image"]) if "image" in guesses.chosen else {}
    name = path.resolve().stem[:200] if path else "study"
    text = study_text(name, located | data, scans, prediction, guesses.questions, omitted)
    return Draft(text, tuple(f"{key}: {question}" for key, (_, question) in guesses.questions.items()))


def _guess_roles_and_inputs(guesses: Guesses, visits: Table, patients: Table | None) -> Guesses:
    own = [each for each in guesses.free.values() if each.column.table is visits]
    own = own if np.all(np.diff(guesses.owner) != 0) else []
    layout = find_layout(own)
    wide = layout and draft_wide(layout, guesses)
    if layout and wide and wide.is_timed:
        data = DataSettings.model_construct(time_unit="days").model_copy(update=wide.settings)
        members = wide_titles(data, LocalColumns())
        constants = [name for name in visits.cells if name not in members]
        long, rows, _ = as_visits(visits, constants, data, LocalColumns(), outcomes=True)
        guesses = _profiles(long, patients, rows)
        timing = guesses.free.pop(wide.settings["visit_time"])
        guesses.data |= wide.settings
        guesses.chosen |= {"visit_time": timing} if wide.has_columns_of_time else {}
    guess_roles(guesses)
    if layout and wide and not wide.is_timed and (later := [name for name in layout.later if name in guesses.free]):
        numbered = {each.name for family in layout.families.values() for each in family.values()}
        if {guesses.data.get("time"), guesses.data.get("event")} <= numbered:
            guesses.leave_out(later, "it is numbered as the outcome is")
            _ask_which_endpoint(guesses, later)
        else:
            guesses.omitted |= dict.fromkeys(later, "it looks like a later visit's column")
            ask_for_times(guesses, wide, later)
    left = [each for each in own if each.name in guesses.free]
    repeats = dict.fromkeys(beside_a_baseline(own) + numbered_repeats(left))
    others = [name for name in repeats if name in guesses.free and name not in guesses.omitted]
    wide_names = guesses.data.get("wide", ())
    guesses.leave_out([name for name in others if name not in wide_names], "it repeats a measure of the baseline")
    _guess_inputs(guesses)
    return guesses


def _profiles(visits: Table, patients: Table | None, wide_rows: NDArray[np.int64] | None = None) -> Guesses:
    """Every column, with each patient's rows together. `wide_rows` are the visits' rows in a wide table."""
    quiet, everyone = Findings(), np.arange(len(visits))
    named = {name: Profile(Column(visits, name, everyone, quiet)) for name in visits.cells}
    guesses = Guesses(named, everyone if wide_rows is None else wide_rows)

    def identifies(each: Profile) -> bool:
        shared = patients is None or column_key(each.name) in map(column_key, patients.cells)
        return shared and each.kind not in ("empty", "scan") and each.rank("site") is None

    ids = guesses.take("patient", identifies)
    if not ids and wide_rows is None and (ids := id_by_values(list(named.values()))) and identifies(ids):
        guesses.assign("patient", ids)
        guesses.questions["patient"] = None, f"rows with the same '{ids.name}' agree in other columns. Is it the id?"
    if not ids or "patient" not in guesses.data:
        if patients is not None:
            raise UserError(
                f"{visits.name} and {patients.name} share no id column. Name it alike in both, such as 'id'."
            )
        guesses.questions["patient"] = "", "if a patient can have several rows, name the id column."
        return guesses

    def owners(table: Table) -> tuple[np.ndarray, np.ndarray]:
        title = next(name for name in table.cells if column_key(name) == column_key(ids.name))
        return read_ids(table, DataSettings.model_construct(patient=title, time_unit="days"), LocalColumns(), quiet)

    known, owner = owners(visits)
    rows = np.argsort(owner, kind="stable")
    columns = {}
    if patients is not None:
        theirs, their_owner = owners(patients)
        row_of = {theirs[at]: row for row, at in enumerate(their_owner) if at >= 0}
        partner = np.array([row_of.get(patient, -1) for patient in known] + [-1])[owner]
        rows = rows[partner[rows] >= 0]
        columns = {name: Column(patients, name, partner[rows], quiet) for name in patients.cells}
    columns |= {name: Column(visits, name, rows, quiet) for name in visits.cells}
    free = {name: Profile(column) for name, column in columns.items() if column_key(name) != column_key(ids.name)}
    return Guesses(free, owner[rows], guesses.data, guesses.questions)


def _adni_preset(table: Table) -> str | None:
    titles = set(map(column_key, table.header))
    if not {"rid", "examdate", "dx", "viscode"} <= titles:
        return None
    return "tadpole-mci-ad" if "dxchange" in titles else "adnimerge-mci-ad"


def _guess_inputs(guesses: Guesses) -> None:
    numeric, categorical, data, omitted = [], {}, guesses.data, guesses.omitted
    patients = len(np.unique(guesses.owner))
    scans = sorted((each for each in guesses.free.values() if each.kind == "scan"), key=lambda each: each.name != "T1w")
    if scans:
        guesses.chosen["image"] = guesses.free.pop(scans[0].name)
        data["image"] = scans[0].name
    closing = _closing_rows(guesses)
    for name, each in guesses.free.items():
        if name in omitted:
            continue
        spoken = words(name)
        levels = each.levels + (each.column.possible_levels() if each.kind == "text" else [])
        if (
            name in (PARTICIPANT, SESSION, SESSION_MONTH)
            or {"id", "unnamed"} & set(spoken.split())
            or each.numbers_the_rows
        ):
            omitted[name] = "it looks like an id"
        elif each.rank("split") is not None:
            omitted[name] = "it looks like a split of the patients"
        elif each.kind == "scan":
            omitted[name] = "more scans: make image a list to add them"
        elif each.kind in ("empty", "date") or len(levels) == 1:
            omitted[name] = {"empty": "it is empty", "date": "it holds dates"}.get(each.kind, "it has one value")
        elif _is_time_at_risk(each):
            omitted[name] = "its name suggests a start or an end of follow-up"
        elif names_death(name) or _LATER.search(spoken):
            omitted[name] = "its name suggests that it is not known at the visit"
        elif names_a_later_time(name):
            guesses.leave_out([name], "its name suggests a later visit")
        elif closing is not None and not each.known[~closing].any():
            guesses.leave_out([name], "it is filled in only beside the outcome")
        elif each.kind == "number":
            numeric.append(name)
            data |= {"detection_limits": True} if each.has_limits else {}
            data |= {"missing": ["inf", "-inf"]} if each.has(r"(?i)^\s*-?inf\s*$") else {}
        elif len(levels) <= min(MOST_LEVELS, max(patients // 2, 3)):
            categorical[name] = levels
        else:
            omitted[name] = "it is text with many different values"
    data |= {"numeric": numeric, "categorical": categorical}


def _closing_rows(guesses: Guesses) -> NDArray[np.bool_] | None:
    """The rows of an end-of-study form, if the outcome stands on those alone."""
    event, is_first = guesses.chosen.get("event"), np.diff(guesses.owner, prepend=-2) != 0
    return event.known if event and event.known[is_first].mean() < 0.5 else None


def _is_time_at_risk(column: Profile) -> bool:
    # T0, T1 and so on are as likely to be measurements.
    named = any(column.rank(role) is not None for role in ("start", "stop", "entry"))
    return named and column.kind == "number" and len(column.name) > 2


def _ask_which_endpoint(guesses: Guesses, others: list[str]) -> None:
    data = guesses.data
    if others and "event" in data:
        own = listed([data.get("time") or data["stop"], data["event"]])
        guesses.questions.setdefault(
            "event", (None, f"is the outcome in {own}, or in {listed(dict.fromkeys(others))}?")
        )


def _ask_about_inputs(guesses: Guesses) -> None:
    if doubtful := list(dict.fromkeys(guesses.doubtful)):
        guesses.questions["trusted"] = (
            doubtful,
            f"what seems to be known only after the visit is left out: {listed(doubtful, 6)}. If one was known at the "
            "visit, list it both here and among the inputs.",
        )


def _ask_about_competing_events(guesses: Guesses, reading: Reading | None) -> None:
    """What a check would say of columns that the draft does not use."""
    if reading is None or not reading.doubts:
        return
    doubt, questions = reading.doubts[0], guesses.questions
    if not doubt.is_death:
        codes = doubt.settings["competing_values"]
        finding = f"'{doubt.column}' has a third status, {listed(codes)}, which this draft counts as censoring."
        remedy = (
            f'If it rules the event out, set event = "{doubt.column}", and remove the # before event_values, '
            "censored_values and competing_values."
        )
        questions["competing_values"] = codes, f"{finding} {remedy}"
        for key in ("event", "event_values", "censored_values"):
            questions[key] = doubt.settings[key], "this depends on what you decide for competing_values."
        return
    remedy = "set this" if doubt.settings else doubt.remedy
    finding = f"'{doubt.column}' shows deaths of patients without the event. To let them compete with it, {remedy}."
    for key, value in (doubt.settings or {"competing_time": ""}).items():
        questions[key] = value, finding
        finding = "this goes with competing_time."
    if "competing_time" in questions:
        year = DAYS_IN["years"] / DAYS_IN[reading.all_visits.data.time_unit]
        questions["competing_within"] = round(year), "how long after the last follow-up does a death still count?"
    questions["censor_deaths"] = True, "or else count death as censoring, which makes every risk too high."


def _trial(data: dict[str, Any], table: TableSource, guesses: Guesses) -> Reading | None:
    """Reads the draft without its scans, to learn the times and which inputs give the outcome away."""
    data = {key: value for key, value in data.items() if key != "image"}
    findings, omitted = Findings(), guesses.omitted
    try:
        reading = read(load_study({"data": data, "prediction": _UNTIMED}), table, findings)
    except UserError:
        return None
    doubtful, endpoints = ({}, []) if "preset" in data else suspects(reading.records, reading.all_visits.data, guesses)
    leaks = doubtful | reading.leaks
    omitted |= {name: f"it {cause}" for name, cause in leaks.items()}
    guesses.doubtful += [name for name, cause in leaks.items() if not cause.startswith("restates")]
    _ask_which_endpoint(guesses, endpoints)
    if leaks and "preset" not in data:
        # One of them may be a fuller status, which is searched only once it is no input.
        data["numeric"] = [name for name in data["numeric"] if name not in omitted]
        data["categorical"] = {name: levels for name, levels in data["categorical"].items() if name not in omitted}
        return _trial(data, table, guesses)
    return reading if (reading.records.outcome.time > 0).any() else None


def _guess_scans(images: Profile) -> dict[str, Any]:
    """The method that `auto` would find, written out. A volume that is too small for a head needs no template."""
    paths = [str(images.column.table.folder / name) for name in images.levels]
    if _is_smaller_than_a_head(paths):
        slices = {"size": [64, 64], "plane": "axial", "slices": [0.5]}
        return {"method": "intensity", **slices, "template": "none", "align": False, "normalise": "all"}
    if not any(map(os.path.exists, paths)):
        return {"method": "auto"}
    method = with_method(ScanSettings(), paths, by_format=False).prepared_as
    return {"method": method} | ({"size": [64, 64]} if method == "intensity" else {})


def _is_smaller_than_a_head(paths: list[str]) -> bool:
    """Judged from the first file that can be read."""
    for path in paths[:_MOST_FILES_TRIED]:
        with suppress(ScanError, OSError):
            if isinstance(scan := read_scan(path), np.ndarray):
                return False
            return bool((np.linalg.norm(scan.affine[:3, :3], axis=0) * scan.values.shape).max() < _SMALLEST_HEAD_MM)
    return False
