"""The tables of a check: who is left out, what the outcome looks like, and what is missing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from surlon.core.spelling import quoted, value_key
from surlon.core.wording import number_text
from surlon.data.cohort.flow import CohortFlow
from surlon.data.cohort.reading import Reading
from surlon.data.cohort.records import Records
from surlon.study.schema import Study

MOST_ROWS = 50
_FEW_AT_RISK = 10
_JUST_AFTER = 0.25
"""A visit just misses a landmark if it is late by at most this share of the usual gap between visits."""
_ABOUT_LANDMARKS = (
    "A landmark is a time at which a prediction is made. Its cohort is everyone who has had a visit by then, is free "
    "of the event and is still being followed."
)


@dataclass(frozen=True)
class Summary:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    advice: str = ""


def has_outcomes(records: Records) -> bool:
    """Whether any outcome could be read. If not, every count of events would be wrong."""
    return bool(np.isfinite(records.outcome.time).any())


def summaries(study: Study, reading: Reading, flow: CohortFlow) -> Iterator[Summary]:
    records = reading.records
    if not has_outcomes(records):
        yield from (_codes(study, reading), _inputs(study, records))
        return
    yield Summary("Cohort flow", flow.header(), flow.rows(), _ABOUT_LANDMARKS)
    yield _codes(study, reading)
    yield _events(study, records, flow)
    if len(records.visit_time) > len(records) and not records.episodes:
        yield _near_misses(study, records, flow)
    if records.site is not None:
        yield _sites(records)
    yield _inputs(study, records)


def _counts(label: str, counts: Iterable[int | np.integer]) -> list[str]:
    return [label, *(f"{count:,}" for count in counts)]


def _codes(study: Study, reading: Reading) -> Summary:
    data = study.data
    if data.outcome:
        rule = data.outcome
        meanings = {"eligible at the start": rule.from_, "event": rule.to, "competing event": rule.competing}
    else:
        meanings = dict(zip(("censored", "event", "competing event"), data.codes, strict=True))
    meaning = {value_key(code): text for text, codes in meanings.items() for code in codes} | {"": "missing"}
    other = "another diagnosis" if data.outcome else "not listed"
    column = reading.all_visits.column(data.status)
    counts = column.counts()
    if not (data.outcome or data.event_values or set(map(value_key, counts)) <= set(meaning)):
        meaning = {"": "missing"}
    rows = [
        [quoted(code)[1:-1] or "(blank)", meaning.get(value_key(code), other), f"{count:,}"]
        for code, count in list(counts.items())[:MOST_ROWS]
    ]
    return Summary(f"Codes in '{column.name}'", ["Code", "Read as", "Visits" if data.wide else "Rows"], rows)


def _events(study: Study, records: Records, flow: CohortFlow) -> Summary:
    outcome = records.outcome
    cohorts = [(start, records.at_risk(start)) for start in study.prediction.starts]
    rows, empty = [], []
    for horizon in study.prediction.horizons:
        ahead = study.data.duration(horizon)
        ends = [(start + horizon, cohort) for start, cohort in cohorts]
        events = [np.count_nonzero(cohort & outcome.event_by(end)) for end, cohort in ends]
        beyond = [np.count_nonzero(cohort & outcome.at_risk(end) & ~outcome.enters_after(end)) for end, cohort in ends]
        rows.append(_counts(f"Event within {ahead}", events))
        if outcome.competing is not None:
            others = [np.count_nonzero(cohort & outcome.of("competing").event_by(end)) for end, cohort in ends]
            rows.append(_counts(f"Competing event within {ahead}", others))
        rows.append(_counts(f"Followed beyond {ahead}", beyond))
        empty += [ahead] if 0 in events + beyond else []
    advice = f"Accuracy cannot be measured where either count is 0, as at {empty[0]}." if empty else ""
    if outcome.entry is not None:
        present = [np.count_nonzero(cohort & ~outcome.enters_after(start)) for start, cohort in cohorts]
        rows.insert(0, _counts("At risk at the landmark itself", present))
        if min(present) < _FEW_AT_RISK:
            advice += " Few have entered by a landmark, so each early event moves its risks a lot. Choose a later one."
    return Summary("Events at each landmark", flow.header(), rows, advice.strip())


def _handy(length: float) -> float:
    """A round number near `length`, such as 0.25, 1.5 or 45."""
    return float(f"{2 * length:.1g}") / 2


def _near_misses(study: Study, records: Records, flow: CohortFlow) -> Summary:
    gaps = np.diff(records.visit_time)[np.diff(records.owner) == 0]
    window = _handy(_JUST_AFTER * float(np.nanmedian(gaps))) if np.isfinite(gaps).any() else 0.0
    late = np.array(
        [
            np.count_nonzero(records.at_risk(start) & (records.visits_by(start + window) > records.visits_by(start)))
            for start in study.prediction.starts
        ]
    )
    unit, wider = study.data.time_unit, study.prediction.visit_window + window
    rows = [_counts("In the cohort", flow.patients), _counts(f"With a visit up to {window:g} {unit} too late", late)]
    advice = f"Those visits are not used. To take them in, set [prediction] visit_window = {wider:g}."
    return Summary("Visits that just miss a landmark", flow.header(), rows, advice * any(late > 0.1 * flow.patients))


def _sites(records: Records) -> Summary:
    assert records.site is not None
    names, home = np.unique(records.site.astype(str), return_inverse=True)
    patients, events = np.bincount(home), np.bincount(home[records.outcome.event], minlength=len(names))
    largest = np.argsort(-patients, kind="stable")[:MOST_ROWS]
    columns = {"Patients": patients, "Events": events}
    if records.competing is not None:
        columns["Competing events"] = np.bincount(home[records.competing], minlength=len(names))
    rows = [_counts(quoted(str(names[at]))[1:-1], (counts[at] for counts in columns.values())) for at in largest]
    title = "Sites" if len(names) == len(rows) else f"The largest {len(rows)} of {len(names):,} sites"
    return Summary(title, ["Site", *columns], rows)


def _inputs(study: Study, records: Records) -> Summary:
    def row(name: str, missing: np.ndarray, values: str) -> list[str]:
        never = np.logical_and.reduceat(missing, records.offsets[:-1])
        return [name, f"{missing.mean():.1%}", f"{never.mean():.1%}", values]

    rows = []
    for name, values in zip(study.data.numeric, records.numeric.T, strict=True):
        known = values[~np.isnan(values)]
        marks = [number_text(mark(known), 5) for mark in (np.min, np.max, np.median) if len(known)]
        spread = "{} to {}, median {}".format(*marks) if marks else "none"
        rows.append(row(name, np.isnan(values), spread))
    for (name, levels), codes in zip(study.data.categorical.items(), records.categorical.T, strict=True):
        counts = np.bincount(codes[codes >= 0], minlength=len(levels))
        rows.append(
            row(name, codes < 0, ", ".join(f"{level} ({n:,})" for level, n in zip(levels, counts, strict=True)))
        )
    if study.data.images:
        rows.append(row("Scans", records.scan_index < 0, f"{np.count_nonzero(records.scan_index >= 0):,}"))
    return Summary("Inputs", ["Input", "Visits without it", "Patients without it", "Values"], rows)
