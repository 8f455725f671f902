"""From a table, a folder or a data frame to `Records`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.core.spelling import column_key
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.competing import with_competing
from surlon.data.cohort.death_search import censoring_doubts
from surlon.data.cohort.deaths import Doubt, report_doubts
from surlon.data.cohort.episodes import first_events, read_episodes, with_time_at_risk
from surlon.data.cohort.form_dates import refuse_later_forms
from surlon.data.cohort.inputs import numbers_of, read_inputs
from surlon.data.cohort.keys import patient_keys
from surlon.data.cohort.later_inputs import later_inputs
from surlon.data.cohort.leakage import find_leaks
from surlon.data.cohort.merging import one_row_a_visit
from surlon.data.cohort.outcomes import KEPT, Reasons, derived_outcomes, diagnoses, stated_outcomes, with_entry
from surlon.data.cohort.records import LeftOut, Reason, Records
from surlon.data.cohort.redcap import ROW_LABELS
from surlon.data.cohort.renamed_scans import refuse_renamed_scans
from surlon.data.cohort.scan_files import VisitScans, read_scans
from surlon.data.cohort.sites import NO_SITE, patient_sites, visit_scanners
from surlon.data.cohort.timeline import Clock, order_in_time
from surlon.data.cohort.unmatched import report_unmatched, with_visitless
from surlon.data.cohort.visits import Visits, open_visits
from surlon.data.study_file import StudySource, load_study
from surlon.data.tables.column import BLANK, UNLISTED
from surlon.data.tables.findings import Findings
from surlon.data.tables.reading import TableSource
from surlon.study.data import PLACEHOLDER, DataSettings
from surlon.study.local import LocalColumns
from surlon.study.schema import Study
from surlon.survival.grid import snap
from surlon.survival.outcome import Outcome

_TRAIN, _TEST = ("train", "training"), ("test", "testing")


@dataclass(frozen=True, eq=False)
class Reading:
    """Records with what a check also needs. Where there are problems, values are missing and nothing may train."""

    records: Records
    all_visits: Visits
    scans: VisitScans | None
    leaks: dict[str, str]
    """Each input that gives the outcome away, and how."""
    doubts: list[Doubt]
    """What the table shows of competing events that the study takes for censoring."""

    def checked(self) -> Records:
        """The records with their notes, or one `UserError` that lists every problem."""
        findings = self.all_visits.findings
        findings.raise_problems()
        return replace(self.records, notes=tuple(findings.notes))


def read_records(
    study: StudySource,
    source: "TableSource | None" = None,
    *,
    outcomes: bool = True,
    until: float | None = None,
    local: LocalColumns | None = None,
    watch: Watcher = unwatched,
) -> Records:
    """Read a study's patients into arrays.

    Args:
        study: A study, its file, or a mapping of the same shape.
        source: A data frame or a path, in place of `[data] path`.
        outcomes: If false, no outcome or split column is read, and the site only to harmonise the scans.
        until: No input or scan of a visit after this time is read.
        local: How a site's table differs from the study's description.
        watch: Told how far the reading has come.

    Returns:
        The patients, ordered by id, and their visits.

    Raises:
        UserError: With every problem in the data.

    Examples:
        >>> records = surlon.read_records(study, visits)
        >>> len(records), records.numeric.shape
        (120, (240, 1))
    """
    study = load_study(study)
    records = read(study, source, Findings(), outcomes=outcomes, until=until, local=local, watch=watch).checked()
    pa.default_memory_pool().release_unused()  # Arrow would hold on to the memory of the table's text.
    return records


def read(
    study: Study,
    source: "TableSource | None",
    findings: Findings,
    *,
    outcomes: bool = True,
    until: float | None = None,
    local: LocalColumns | None = None,
    only: str | None = None,
    trains: bool = True,
    approved: bool = False,
    legacy: bool = False,
    watch: Watcher = unwatched,
) -> Reading:
    """Reads on past problems, and adds them to `findings`. It raises only those that leave nothing to read.

    With `only`, a patient's id, no other patient's visits or scans are read. Unless the patients have `outcomes` and
    the study `trains` on them, the site and the scanner are read only if the table has them. Data that a site has
    `approved` is not searched again for deaths that count as censoring, for unlikely values or for inputs from later
    on, so that a run that has begun can go on. `legacy` reads as release 0.1.0 did: a visit's last row replaces its
    others, fewer dates and no unchecked boxes are blank, and a BIDS session without the named run has no scan.
    """
    data = study.data if local is None else _localised(study, local)
    if local is None and study.simulation.partition == "scanner":
        data = data.model_copy(update={"site": study.simulation.scanner})
    findings.notes += local.unused(study.data) if local else []
    scanner, trains = study.scans.scanner, trains and outcomes
    site_column = data.site if outcomes or study.predicts_by_site else None
    origins = [name for name in (site_column, scanner) if name]
    # A real site with one scanner needs no column for it.
    optional = () if trains and local is None else origins
    everyone = open_visits(
        data,
        source,
        local or LocalColumns(),
        findings,
        outcomes=outcomes,
        more=origins,
        optional=optional,
        approved=approved,
        legacy=legacy,
    )
    if local and scanner and everyone.column(scanner).absent:
        findings.note(f"{everyone.table.name} has no column '{local.title(scanner)}', so it counts as one scanner's.")
    data, count, cohort = everyone.data, len(everyone.ids), everyone
    if only is not None:
        everyone = everyone.of_patient(only)
    reason = np.full(count, KEPT)
    if everyone.patient_table is not None:
        reason[everyone.patient_rows < 0] = Reason.NOT_IN_PATIENT_TABLE
        report_unmatched(everyone, outcomes=outcomes)

    def leave_out(visits: Visits, why: NDArray[np.int64]) -> Visits:
        reason[visits.owner[visits.starts]] = why
        return visits.take(reason[visits.owner] == KEPT)

    measured = _measured(everyone, scanner, outcomes)
    all_visits, clock = order_in_time(
        everyone.take(reason[everyone.owner] == KEPT), cohort.take(reason[cohort.owner] == KEPT), measured
    )
    assert all_visits.time is not None
    if not approved:
        refuse_later_forms(all_visits, clock, source, [*data.inputs], study.prediction.starts)
    visits = all_visits
    if until is not None and not outcomes:
        visits = visits.take(~(all_visits.time > snap(until)))
    has_sites = site_column and (trains or not visits.column(site_column).absent)
    site = _sites(all_visits, visits) if has_sites else None
    has_episodes = bool(outcomes and data.stop)
    if has_episodes:
        reason[visits.owner] = Reason.NO_TIME_AT_RISK
        visits = with_time_at_risk(visits, clock)
        reason[visits.owner] = KEPT
    # Start and stop rows that begin together overlap, which is refused.
    single = visits if has_episodes else one_row_a_visit(visits, measured)
    single = leave_out(single, np.where(_eligible(single, visits, outcomes), KEPT, Reason.INELIGIBLE))
    by_patient: dict[str, Any] = {"site": site}
    episodes, doubts = None, []
    if outcomes:
        # Any row of a patient may hold the outcome.
        visits = visits.take(reason[visits.owner] == KEPT)
        if has_episodes:
            visits, episodes = single, read_episodes(single, clock)
        outcome, why = _outcomes(visits, clock, episodes, study.prediction.starts[0])
        if not approved:
            stays = why == KEPT
            doubts = censoring_doubts(visits.take(stays[visits.group]), clock, outcome.take(stays), source)
            report_doubts(visits, doubts, trains=trains)
        found = vars(outcome) | {"held_out": _held_out(visits) if data.split else None}
        by_patient |= {name: _spread(visits, values, 0) for name, values in found.items() if values is not None}
        single = leave_out(single, why)
    assert single.time is not None
    visits = single if until is None else single.take(~(single.time > snap(until)))
    assert visits.time is not None
    kept = visits.owner[visits.starts]
    reason[(reason == KEPT) & (np.bincount(kept, minlength=count) == 0)] = Reason.NO_VISIT

    numeric, categorical = read_inputs(visits)
    scans = read_scans(visits, study, watch, to_predict=not outcomes, sites=site) if data.images else None
    if scans and not approved:
        refuse_renamed_scans(visits, scans)
    gone = reason != KEPT
    left_out = LeftOut(everyone.ids[gone], reason[gone], None if site is None else site[gone])
    records = Records(
        patients=everyone.ids[kept],
        keys=np.empty(0, np.uint64),
        offsets=np.append(visits.starts, len(visits.rows)),
        visit_time=visits.time,
        numeric=numeric,
        categorical=categorical,
        scan_index=np.full(len(visits.rows), -1) if scans is None else scans.index,
        **({} if scans is None else scans.in_records()),
        scanner=visit_scanners(visits.column(scanner)) if scanner else None,
        **{name: values[kept] for name, values in by_patient.items() if values is not None},
        episodes=episodes and episodes.take(np.isin(single.rows, visits.rows)),
        left_out=with_visitless(left_out, everyone) if outcomes else left_out,
    )
    later = {} if approved or not outcomes else later_inputs(records, visits, clock, study.prediction.starts[0], source)
    leaks = _refuse_leaks(records, visits, later) if outcomes else {}
    keys = patient_keys(records, bool(data.patient), scans)
    return Reading(replace(records, keys=keys), all_visits, scans, leaks, doubts)


def _measured(visits: Visits, scanner: str | None, outcomes: bool) -> list[str]:
    """The columns of the visit table that belong to a visit, and not to the patient."""
    data, table = visits.data, visits.table
    names = [name for name in data.columns(outcomes=False) if name not in (data.visit_time, data.origin)]
    names += [name for image in data.images for name in PLACEHOLDER.findall(image)]
    names += [*data.inputs, *filter(None, [scanner, data.status if outcomes and data.outcome else None])]
    labels = set(map(column_key, (*ROW_LABELS, data.patient or "")))
    return [n for n in dict.fromkeys(names) if visits.local.title(n) in table.cells and column_key(n) not in labels]


def _sites(all_visits: Visits, visits: Visits) -> NDArray[Any]:
    """For every id. Rows beyond those of `visits` are asked only where these do not name the site."""
    if visits is not all_visits:
        named = visits.owner[visits.column(visits.data.site or "").filled]
        visits = all_visits.take(np.isin(all_visits.rows, visits.rows) | ~np.isin(all_visits.owner, named))
    return _spread(visits, patient_sites(visits), NO_SITE)


def _outcomes(visits: Visits, clock: Clock, episodes: Outcome | None, first_landmark: float) -> tuple[Outcome, Reasons]:
    data, reason = visits.data, np.full(len(visits.starts), KEPT)
    if episodes:
        return first_events(visits, episodes, first_landmark), reason
    if data.outcome:
        outcome, reason = derived_outcomes(visits, data.outcome, first_landmark)
    else:
        outcome = stated_outcomes(visits, clock)
    outcome = with_competing(visits, clock, outcome, reason == KEPT)
    return with_entry(visits, clock, outcome, reason) if data.entry else (outcome, reason)


def _refuse_leaks(records: Records, visits: Visits, later: dict[str, str]) -> dict[str, str]:
    reached = None
    if visits.data.outcome:
        known, _, at_event, _ = diagnoses(visits, visits.data.outcome)
        reached = np.where(known, at_event, np.nan)
    leaks = find_leaks(records, visits.data, reached)
    leaks = later | {name: f"restates {restated}" for name, restated in leaks.items()}
    for name, cause in leaks.items():
        visits.findings.problem(
            f"{visits.column(name).table.name}: the input '{name}' {cause}, so a model would only seem to "
            "predict. Take it off the inputs or, if it was truly known at the visit, list it in [data] trusted."
        )
    return leaks


def _localised(study: Study, local: LocalColumns) -> DataSettings:
    data = local.applied_to(study.data)
    if len(data.images) != len(study.data.images):
        raise UserError(
            f"the site's image setting has {len(data.images)} contrasts; the study has {study.data.images}."
        )
    return data


def _spread(visits: Visits, values: NDArray[Any], fill: object) -> NDArray[Any]:
    """Values of the visits' patients, as an array over every id."""
    spread = np.full(len(visits.ids), fill, values.dtype)
    spread[visits.owner[visits.starts]] = values
    return spread


def _held_out(visits: Visits) -> NDArray[np.bool_]:
    column = visits.column(visits.data.split or "")
    positions = column.positions((*_TRAIN, *_TEST))
    wrong = (positions == UNLISTED) | visits.all_rows(positions == BLANK)
    column.refuse(wrong, "which is neither train nor test. Correct it, or recode it.")
    test = np.where(positions < 0, np.nan, positions >= len(_TRAIN))
    return visits.per_patient(column, test, "A patient in both train and test would flatter the model: pick one.") == 1


def _eligible(visits: Visits, rows: Visits, outcomes: bool) -> NDArray[np.bool_]:
    """By the first visit or, for a fact about the patient, by the first of the `rows` that has it."""
    data, eligible = visits.data, np.ones(len(visits.starts), bool)
    available, facts = data.columns(outcomes=outcomes), (data.site, data.split, data.origin, data.time, data.entry)
    for name, rule in data.include.items():
        if name not in available or visits.column(name).absent:
            continue
        first = rows.take(rows.filled(rows.column(name))) if name in facts else visits.take(visits.starts)
        if rule.values is not None:
            eligible &= first.column(name).positions(rule.values) >= 0
        else:
            values = numbers_of(first, name)
            eligible &= values >= (-np.inf if rule.min is None else rule.min)
            eligible &= values <= (np.inf if rule.max is None else rule.max)
    return eligible
