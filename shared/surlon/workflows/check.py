"""Read everything, report every problem, and summarise the cohort."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from surlon.core.errors import UserError
from surlon.core.spelling import listed
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.flow import CohortFlow, count_flow
from surlon.data.cohort.reading import read
from surlon.data.cohort.records import Records
from surlon.data.cohort.scan_files import VisitScans
from surlon.data.study_file import StudySource, load_study
from surlon.data.tables.findings import Findings
from surlon.data.tables.reading import TableSource
from surlon.study.kinds import BUILT_IN
from surlon.study.local import LocalColumns
from surlon.study.schema import Study
from surlon.survival.grid import time_grid
from surlon.workflows.cohort_summary import Summary, summaries
from surlon.workflows.scan_quality import ScanQuality
from surlon.workflows.units.profiles import unlike_sites

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class CheckedData:
    study: Study
    problems: tuple[str, ...]
    """Each of them would stop a run. While there are any, the summaries count only what could be read."""
    notes: tuple[str, ...] = ()
    records: Records | None = None
    flow: CohortFlow | None = None
    tables: tuple[Summary, ...] = ()
    scans: VisitScans | None = None
    quality: ScanQuality | None = None

    @property
    def scan_quality(self) -> "pd.DataFrame | None":
        """The rows of scan-quality.csv: each scan's measures, flags and verdict. None without scans."""
        return self.quality.frame() if self.quality else None

    @property
    def headline(self) -> str:
        if self.problems:
            return f"The data has {len(self.problems)} problem{'s' * (len(self.problems) > 1)}."
        assert self.records is not None
        patients, visits, events = len(self.records), len(self.records.visit_time), self.records.outcome.event.sum()
        failed = len(self.scans.errors) if self.scans else 0
        left_out = f" {failed:,} failed {'scan is' if failed == 1 else 'scans are'} left out." if failed else ""
        counts = f"{patients:,} patients, {visits:,} visits, {events:,} events"
        if self.records.episodes:
            counts = f"{patients:,} patients, {visits:,} rows, {events:,} first events"
            counts += f" of {self.records.episodes.event.sum():,} in all"
        if self.records.competing is not None:
            counts += f", {self.records.competing.sum():,} competing events"
        return f"No problems: {counts}.{left_out}"


def check_data(
    study: StudySource,
    data: "TableSource | None" = None,
    *,
    local: LocalColumns | None = None,
    watch: Watcher = unwatched,
) -> CheckedData:
    """Problems with the data are returned, not raised."""
    study, findings = load_study(study), Findings()
    try:
        if study.is_private:
            from surlon.questions.allocation import require_enough_budget

            require_enough_budget(study)
        if study.model.kind not in BUILT_IN:
            from surlon.models.conformance import check_plugin

            check_plugin(study)
        reading = read(study, data, findings, local=local, watch=watch)
    except UserError as error:
        if not any(problem in str(error) for problem in findings.problems):
            findings.problem(str(error))
        return CheckedData(study, tuple(findings.problems))
    records = reading.records
    study = study.with_scans_found(records.scan_method)
    flow = CohortFlow.of(study, count_flow(records, study))
    if not findings.problems:
        _check_landmarks(study, records, flow, findings)
        findings.notes += _sites_without_events(records) + unlike_sites(study, records)
    found = CheckedData(study, tuple(findings.problems), tuple(findings.notes), records, flow, scans=reading.scans)
    if not len(records):
        return replace(found, tables=(Summary("Cohort flow", flow.header(), flow.rows()),))
    quality = ScanQuality.of(records, reading.scans) if reading.scans and reading.scans.files else None
    tables = (*summaries(study, reading, flow), *(quality.summaries() if quality else ()))
    return replace(found, tables=tables, quality=quality)


def _check_landmarks(study: Study, records: Records, flow: CohortFlow, findings: Findings) -> None:
    if not len(records):
        findings.problem("Every patient is left out. The cohort flow says why.")
        return
    end = float(records.outcome.time.max())
    try:
        time_grid(study.prediction, end)
    except UserError as error:
        findings.problem(str(error))
    if not study.is_private and flow.events.max() < (min_cell := study.privacy.min_cell):
        findings.notes.append(
            f"Fewer than [privacy] min_cell = {min_cell} patients have the event. A study without epsilon needs at "
            "least that many over all its sites."
        )
    if records.competing is not None and not records.competing.any():
        findings.note("The study names a competing event, and no patient here has one. Check its codes or its column.")
    for landmark, patients, without_scan in zip(flow.landmarks, flow.patients, flow.without_scan, strict=True):
        if not patients and without_scan:
            findings.problem(
                f"Nobody in the cohort at landmark {landmark:g} has a usable scan. Correct or replace the scans that "
                "failed."
            )
        elif not patients:
            findings.problem(
                f"Nobody is in the cohort at landmark {landmark:g}: visits start at {records.visit_time.min():g} and "
                f"follow-up ends at {end:g} {study.data.time_unit}. Check landmarks, time_unit and origin."
            )


def _sites_without_events(records: Records) -> list[str]:
    if not (names := records.sites_without("event")):
        return []
    return [
        f"No patient has the event at {'site' if len(names) == 1 else 'the sites'} {listed(names)}. Check that events "
        "were recorded there. With a baseline hazard for each site, such patients tell the model nothing."
    ]
