"""Rows without a visit's time: another form of a dated visit, an enrolment, or the end of the study."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Flags, Floats
from surlon.core.spelling import MISSING, value_key, words
from surlon.data.cohort import redcap
from surlon.data.cohort.merging import comparable
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import Column

Keys = NDArray[np.int64]

# An event's place among the rows shows nothing, because exports get sorted. Only its name says when it was.
_ENROLMENT = r"enrol|screen|consent|regist|recruit|eligib|inclusi|intake|demograph|entry|einschluss|aufnahme|ingreso"
_BASELINE = r"base ?line|basal|basis|^(event 1|(visit|month|week|day) 0+)\b"
_END = r"\b(end|eos|eot|final|exit|fin|outcomes?|death|off study)\b|clos(e|ure|ing)|complet|withdr|termin|abschluss"
_OPENING_WORDS = (
    "enrol enroll enrolment enrollment screen screening prescreen prescreening consent consenting econsent "
    "registration registry recruitment eligibility inclusion intake demographic demographics entry einschluss "
    "einschlussvisite aufnahme ingreso registro baseline base basal basis basisvisite basiserhebung "
    "and und et y of at de d visit visite visita form forms event informed initial first pre line study trial patient "
    "participant subject data info information assessment assessments evaluation exam examination survey "
    "questionnaire questionnaires history medical clinical exclusion criteria randomisation randomization"
)
_ARM = r" arm \d+$"
_TIME_ZERO = r"\b(visit|month|week|day|year|[vmwdyt])? ?0+\b"
_LONGEST_EVENT = 18
"""REDCap cuts an event's name to this many characters."""


def _is_opening(event: str) -> bool:
    """By its whole name, because `screening_m12` and `annual_screening` come later."""
    name = re.sub(_ARM, "", event)
    parts, known = re.sub(_TIME_ZERO, " ", name).split(), _OPENING_WORDS.split()
    if len(name) == _LONGEST_EVENT and len(parts) > 1:
        parts[-1] = next((word for word in known if word.startswith(parts[-1])), parts[-1])
    is_named = re.search(f"{_ENROLMENT}|{_BASELINE}", name)
    return name == "event 1" or bool(is_named and set(parts) <= set(known))


@dataclass(frozen=True, eq=False)
class ExportRows:
    """What a REDCap export says about each row. In another table, all rows are alike."""

    visits: Visits

    def _labels(self, titles: tuple[str, str]) -> tuple[Keys, list[str]]:
        table = self.visits.table
        codes, values = Column(
            table, redcap.title_in(table, titles) or "", self.visits.rows, self.visits.findings
        ).spellings
        return codes, ["" if value_key(value) in MISSING else value for value in values]

    @cached_property
    def is_export(self) -> bool:
        return any(redcap.title_in(self.visits.table, titles) for titles in (redcap.EVENT, redcap.INSTRUMENT))

    @cached_property
    def events(self) -> tuple[Keys, list[str]]:
        return self._labels(redcap.EVENT)

    @cached_property
    def repeats(self) -> Flags:
        codes, values = self._labels(redcap.INSTANCE)
        forms, names = self._labels(redcap.INSTRUMENT)
        return np.array(list(map(bool, values)))[codes] | np.array(list(map(bool, names)))[forms]

    @property
    def kind(self) -> Keys:
        return 2 * self.events[0] + self.repeats

    @cached_property
    def _event_words(self) -> list[str]:
        return [words(re.sub(r"\(Arm \d.*", "", name)) for name in self.events[1]]

    def named(self, pattern: str) -> Flags:
        return np.array([bool(re.search(pattern, name)) for name in self._event_words])[self.events[0]]

    @cached_property
    def opens(self) -> Flags:
        """The rows of the first event. Without events, the row of the forms that do not repeat."""
        named = np.array(list(map(_is_opening, self._event_words)))[self.events[0]]
        return named | (self.is_export & ~self.named(".") & ~self.repeats)

    def tied(self, written: Floats) -> Floats:
        """The one time that each row's event has, or else that its instance has, if all instances pair off."""
        event = _keys(self.visits.owner, self.events[0])
        instance = _keys(event, self._labels(redcap.INSTANCE)[0])
        form, dated = _keys(event, self._labels(redcap.INSTRUMENT)[0]), ~np.isnan(written)
        dated_instances = np.unique(instance[dated & self.repeats], return_index=True)[1]
        # Each instrument counts its own instances, so after a skipped form the second may be of the third visit.
        times = np.bincount(event[dated & self.repeats][dated_instances], minlength=len(event))
        pairs_off = self.repeats & (np.bincount(form)[form] == times[event])
        # An instance of a form that has dates is a visit of its own. And to take the last of several instances, as
        # same_time would, could bring a much later value back to the event's date.
        apart = (np.bincount(form, dated)[form] > 0) | (
            (np.bincount(form)[form] > 1) & (self.visits.data.same_time == "last")
        )
        by_event = np.where(self.named(".") & ~(self.repeats & apart), _only(event, written), np.nan)
        return np.where(pairs_off & np.isnan(by_event), _only(instance, written), by_event)


def _keys(outer: Keys, inner: Keys) -> Keys:
    return np.unique(outer * (inner.max() + 1) + inner, return_inverse=True)[1]


def _only(keys: Keys, values: Floats) -> Floats:
    low, high = np.full((2, len(keys)), np.nan)
    np.fmin.at(low, keys, values)
    np.fmax.at(high, keys, values)
    return np.where(low == high, low, np.nan)[keys]


def place_undated(
    visits: Visits, cohort: Visits, written: Floats, blank: Flags, names: Sequence[str]
) -> tuple[Visits, Floats, Flags, Flags]:
    """The rows and their times, which rows still need one, and which are at the origin. A visit measures `names`.

    A row that is no visit gets the time of the patient's first and is set aside: it speaks only of the patient.
    """
    data, rows = visits.data, ExportRows(visits)
    # Start and stop rows, and the sessions of a BIDS folder, are visits whatever they hold.
    if data.stop or visits.table.files or blank.all() or not (names or rows.is_export):
        return visits, written, blank, np.zeros_like(blank)
    written = np.where(blank, rows.tied(written), written) if rows.is_export else written
    if not (blank := blank & np.isnan(written)).any():
        return visits, written, blank, blank

    everyone = ExportRows(cohort)
    dated = cohort.column(data.visit_time or "").filled
    is_visit = np.isin(rows.kind, everyone.kind[dated])
    too_early = rows.named(_BASELINE) & (everyone.named(_ENROLMENT) & dated).any()
    opens, closes = blank & ~is_visit & rows.opens & ~too_early, blank & ~is_visit & rows.named(_END)
    # A baseline form often has a date field of its own, which is then the origin.
    is_start = re.search(f"{_ENROLMENT}|{_BASELINE}", words(data.origin or ""))
    at_origin = opens & rows.named(_BASELINE) & bool(is_start)
    blank, opens = blank & ~at_origin, opens & ~at_origin
    order = np.lexsort((written, ~at_origin, visits.owner))
    wrong, unused = np.zeros((2, len(blank)), bool)
    for name in names:
        values = comparable(visits, name)
        source = visits.first_where((~blank & (values > -np.inf))[order])
        first = np.where(blank, np.nan, values)[order[source]][visits.group]
        holds = blank & (values > -np.inf) & ~((name in (data.site, data.split, data.origin)) & (values == first))
        # What the enrolment measures again and again, such as a score, was measured at a visit of its own.
        wrong |= holds & np.where(opens, (first > -np.inf) & (values != first), ~closes | (name == data.status))
        unused |= holds & closes

    start = np.fmin.reduceat(written, visits.starts)[visits.group]
    visitless = np.logical_and.reduceat(blank, visits.starts)[visits.group]
    wrong |= visitless & (not rows.is_export)
    aside = np.zeros(len(visits.table), bool)
    aside[visits.rows] = blank & ~opens & ~wrong
    for chosen, reading in (
        (at_origin, "are of the baseline, so they are read as a visit at the origin"),
        (opens, "are of the enrolment, so their values count from the patient's first visit"),
        (unused, "are of the end of the study, so only their outcome is used, and none of their inputs"),
        (blank & ~opens & ~unused, "hold no input, so they are not read as visits, and only describe the patient"),
    ):
        if (chosen := chosen & ~wrong & ~visitless).any():
            visits.findings.note(
                f"{visits.place(int(chosen.argmax()))} has no '{visits.local.title(data.visit_time or '')}'. Such "
                f"rows ({chosen.sum():,}) {reading}."
            )
    # Enrolment rows go first, so that none stands for its visit.
    kept = np.flatnonzero(~visitless | wrong)
    kept = kept[np.lexsort((~opens[kept], visits.owner[kept]))]
    at_origin |= blank & ~wrong & np.logical_or.reduceat(at_origin, visits.starts)[visits.group]
    written = np.where(blank & ~wrong, start, written)
    return replace(visits, aside=aside).take(kept), written[kept], wrong[kept], at_origin[kept]


def refuse_later_events(visits: Visits, names: Sequence[str]) -> None:
    """Without times, all rows are of time 0. That would take a later event's values back to the start."""
    rows = ExportRows(visits)
    if len(visits.starts) == len(visits.rows) or (not rows.is_export and visits.data.same_time == "last"):
        return
    holds = {name: comparable(visits, name) > -np.inf for name in names if name != visits.data.site}
    if not rows.is_export:
        _refuse_scattered(visits, holds)
    elif len({kind for filled in holds.values() for kind in np.unique(rows.kind[filled])}) > 1:
        for name, filled in holds.items():
            visits.column(name).refuse_first(
                filled & ~rows.opens,
                "in an event or a repeating form that may come after the start. Set [data] visit_time, so that each "
                "value counts from its own visit.",
            )


def _refuse_scattered(visits: Visits, holds: dict[str, Flags]) -> None:
    """In a plain table, nothing shows that two rows are of one time. Rows that repeat one another do no harm."""
    counts = np.logical_or.reduce([np.diff(visits.owner, prepend=-1) != 0, *holds.values()])
    for name, filled in holds.items():
        apart = filled & np.logical_or.reduceat(counts & ~filled, visits.starts)[visits.group]
        visits.column(name).refuse_first(
            apart,
            "but another row of the patient lacks it, so it may be of a later visit. Set [data] visit_time, so that "
            'each value counts from its own visit. If all rows are of the start, set same_time = "last".',
        )
