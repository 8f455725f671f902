"""What a site must not forget: its approvals, its runs, and the answers that it may be asked to repeat."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from surlon.core.settings import Section
from surlon.data.cohort.fingerprint import Fingerprint
from surlon.protocol.codes import Code, Refusal, require_within_quota
from surlon.protocol.messages import Reply, Request, Terms
from surlon.protocol.roster import Member
from surlon.service.database import open_database
from surlon.study.hashing import stored_study
from surlon.study.scans import Method
from surlon.study.schema import Study
from surlon_client import register, term
from surlon_client.cover import Grouping
from surlon_client.exclusions import Exclusions

if TYPE_CHECKING:
    from surlon.data.cohort.reading import Reading

_VERSION = 2
_SINCE_VERSION_2 = (
    """CREATE TABLE IF NOT EXISTS asked (  -- the different questions of each exact study, since it was last approved
    study BLOB NOT NULL,  -- the start of each hash: a network asks thousands
    kind TEXT NOT NULL,
    question BLOB NOT NULL,
    PRIMARY KEY (study, kind, question)
) WITHOUT ROWID""",
    *register.TABLES,
)
_SCHEMA = f"""{";".join(_SINCE_VERSION_2)};
CREATE TABLE IF NOT EXISTS approvals (
    study TEXT NOT NULL,
    approval TEXT NOT NULL,
    warnings TEXT NOT NULL DEFAULT '{{}}',
    in_force INTEGER NOT NULL DEFAULT 1  -- 0 once it is withdrawn or given anew
);
CREATE UNIQUE INDEX IF NOT EXISTS approved ON approvals (study) WHERE in_force;
CREATE TABLE IF NOT EXISTS runs (
    run TEXT PRIMARY KEY,
    study TEXT NOT NULL,
    roster TEXT NOT NULL,
    data TEXT NOT NULL,
    began TEXT NOT NULL,
    answered INTEGER NOT NULL DEFAULT 0,
    settled INTEGER NOT NULL DEFAULT 0,  -- every lower number is closed, and its answer dropped
    closed INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS answers (
    run TEXT NOT NULL REFERENCES runs,
    number INTEGER NOT NULL,
    question TEXT NOT NULL,
    code TEXT NOT NULL,
    masked BLOB NOT NULL,
    PRIMARY KEY (run, number)
)"""
_IS_CURRENT = "approvals.study = runs.study AND in_force AND json_extract(approval, '$.data') = runs.data"
_RENEWED_ALIKE = " AND ".join(
    f"json_extract(approval, '$.{key}') IS json_extract(:new, '$.{key}')"
    for key in ("roster", "data_set", "data", "path", "scan_method", "settings")
)


class Approval(Section):
    study: str
    """Its hash."""
    settings: dict[str, Any]
    roster: tuple[Member, ...]
    data_set: str
    data: str
    """A hash of the records that the operator approved."""
    path: str | None = None
    """The table that they were read from. 0.1.0 did not note it."""
    scan_method: Method = "intensity"
    """How their scans were prepared."""
    encoder: str | None = None
    """Where this site found the study's encoder."""
    approver: str | None = None
    given: datetime | None = None
    """0.1.0 noted neither by whom nor when."""
    expires: datetime | None = None
    exclusions: tuple[str, ...] = ()
    """The entries of the list of exclusions that it has taken in. A private study keeps its `data` through them."""
    grouping: int | None = None
    """The number of an exact study's `Grouping`."""

    @property
    def has_expired(self) -> bool:
        return _has_passed(self.expires)

    @property
    def term_in_words(self) -> str:
        by = f" by {self.approver} on {term.shown(self.given)}" if self.given else ""
        if self.expires is None:
            return f"Approved{by}, without expiry"
        return f"Approved{by}, {'EXPIRED' if self.has_expired else 'until'} {term.shown(self.expires)}"

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(member.name for member in self.roster)

    @property
    def is_private(self) -> bool:
        return self.settings["privacy"]["epsilon"] is not None

    def approved_study(self) -> Study:
        if (study := stored_study(self.settings, self.study)) is None:
            raise Refusal(
                Code.NOT_APPROVED, "the study was approved under a release with other defaults. Approve it again."
            )
        scans = study.scans.model_copy(update={"encoder": self.encoder})
        return study.model_copy(update={"scans": scans}).with_scans_found(self.scan_method)

    def as_it_was_read(self, study: Study) -> Study:
        """An approval from 0.1.0 covers the scans as that release registered them."""
        return (
            study if "registration" in self.settings["scans"] else study.with_settings(scans={"registration": "single"})
        )


@dataclass(frozen=True)
class SiteRun:
    run: str
    study: str
    began: str
    answered: int
    closed: bool


def _has_passed(moment: datetime | None) -> bool:
    return moment is not None and moment <= term.now()


class Store:
    def __init__(self, path: Path) -> None:
        self._database = open_database(
            path, _VERSION, _SCHEMA, upgrades={1: lambda earlier: list(map(earlier.execute, _SINCE_VERSION_2))}
        )
        self.register = register.Register(self._database)

    def close(self) -> None:
        self._database.close()

    def approve(self, approval: Approval) -> None:
        with self._database:
            self._end(approval.study)
            given = {"study": approval.study, "new": approval.model_dump_json()}
            # A renewal says all that the approval before it did, and takes its row. The audit log has both.
            latest = "rowid = (SELECT max(rowid) FROM approvals WHERE study = :study)"
            renew = f"UPDATE approvals SET approval = :new, in_force = 1 WHERE {latest} AND {_RENEWED_ALIKE}"
            if not self._database.execute(renew, given).rowcount:
                self._database.execute("INSERT INTO approvals (study, approval) VALUES (:study, :new)", given)
            self._drop_unused_groupings()

    def withdraw(self, study: str) -> None:
        with self._database:
            self._end(study)
            self._close_runs("study", study)
            self._drop_unused_groupings()

    def approval(self, study: str) -> str | None:
        """Unless it has expired. As JSON, which is quicker to compare with what is cached than to parse."""
        query = "SELECT approval, json_extract(approval, '$.expires') FROM approvals WHERE study = ? AND in_force"
        text, expires = self._database.execute(query, (study,)).fetchone() or (None, None)
        return None if expires and _has_passed(datetime.fromisoformat(expires)) else text

    def approvals(self, *, ended_too: bool = False) -> list[Approval]:
        """One that has expired has not ended: its runs and its copy of the records wait for the next approval."""
        rows = self._database.execute("SELECT approval FROM approvals WHERE in_force OR ? ORDER BY rowid", (ended_too,))
        return [Approval.model_validate_json(text) for (text,) in rows]

    def warn(self, study: str, topic: str, warnings: Sequence[str]) -> None:
        with self._database:
            self._database.execute(
                "UPDATE approvals SET warnings = json_patch(warnings, ?) WHERE study = ? AND in_force",
                (json.dumps({topic: list(warnings)}), study),
            )

    def warnings(self, study: str) -> list[str]:
        rows = self._database.execute("SELECT warnings FROM approvals WHERE study = ? AND in_force", (study,))
        return [warning for (text,) in rows for topic in json.loads(text).values() for warning in topic]

    def runs(self) -> list[SiteRun]:
        rows = self._database.execute("SELECT run, study, began, answered, closed FROM runs ORDER BY rowid")
        return [SiteRun(*row) for row in rows]

    def enter_run(self, terms: Terms, data: str, *, any_roster: bool = False) -> None:
        """Begin the run, or check that it is open and still has the terms and the data with which it began.

        A private run may go on with `any_roster`: each site's answers are private by themselves, and the ledger guards
        shared noise.
        """
        query = "SELECT study, roster, data, closed FROM runs WHERE run = ?"
        row = self._database.execute(query, (terms.run,)).fetchone()
        if row is None:
            with self._database:
                self._database.execute(
                    "INSERT INTO runs (run, study, roster, data, began) VALUES (?, ?, ?, ?, ?)",
                    (terms.run, terms.study, terms.roster, data, term.now().isoformat()),
                )
                query = "SELECT json_extract(approval, '$.grouping') FROM approvals WHERE study = ? AND in_force"
                for (grouping,) in self._database.execute(query, (terms.study,)).fetchall():
                    self.register.mark_summed(grouping)
        elif row[3] or row[0] != terms.study:
            raise Refusal(Code.CLOSED, "the run is closed, or belongs to another study")
        elif row[1] != terms.roster and not any_roster:
            raise Refusal(Code.ROSTER_CHANGED, "the run began with another roster")
        elif row[2] != data:
            raise Refusal(Code.DATA_CHANGED, "the run began on other data than are approved now")

    def unused_number(self, run: str) -> int:
        """The lowest number of the run from which none has been answered or closed."""
        answered = "SELECT coalesce(max(number) + 1, 0) FROM answers WHERE answers.run = runs.run"
        query = f"SELECT max(settled, ({answered})) FROM runs WHERE run = ?"
        return int((self._database.execute(query, (run,)).fetchone() or (0,))[0])

    def close_run(self, run: str) -> None:
        with self._database:
            self._close_runs("run", run)

    def once(self, request: Request, answer: Callable[[], Reply]) -> Reply:
        """One mask never covers two answers, and noise or a GPU can make two differ. So a repeat gets the first."""
        header, run = request.header, request.header.terms.run
        (settled,) = self._database.execute("SELECT settled FROM runs WHERE run = ?", (run,)).fetchone()
        settled = max(settled, header.settled)
        if header.number < settled:
            raise Refusal(Code.CLOSED, f"question {header.number} is closed, like all below {settled}")
        query = "SELECT question, code, masked FROM answers WHERE run = ? AND number = ?"
        if row := self._database.execute(query, (run, header.number)).fetchone():
            if row[0] != request.digest:
                raise Refusal(Code.MASK_USED, f"number {header.number} was another question")
            return Reply(Code(row[1]), blob=row[2])
        reply = answer()
        with self._database:
            update = (
                "UPDATE runs SET settled = ?, answered = answered + 1 "
                f"WHERE run = ? AND NOT closed AND EXISTS (SELECT 1 FROM approvals WHERE {_IS_CURRENT})"
            )
            if not self._database.execute(update, (settled, run)).rowcount:
                raise Refusal(Code.NOT_APPROVED, "the approval ended or changed while the answer was computed")
            self._database.execute("DELETE FROM answers WHERE run = ? AND number < ?", (run, settled))
            self._database.execute(
                "INSERT INTO answers VALUES (?, ?, ?, ?, ?)",
                (run, header.number, request.digest, reply.code.value, reply.blob),
            )
        return reply

    def count(self, request: Request, quota: int) -> None:
        """The same question tells nothing new, so a run that is repeated or resumed uses up no more."""
        kind = _shortened(request.header.terms.study), request.header.question or request.header.kind
        question = hashlib.sha256(request.description.encode() + request.blob).digest()[:16]
        with self._database:
            if self._database.execute("INSERT OR IGNORE INTO asked VALUES (?, ?, ?)", (*kind, question)).rowcount:
                query = "SELECT count(*) FROM asked WHERE study = ? AND kind = ?"
                require_within_quota(kind[1], self._database.execute(query, kind).fetchone()[0], quota)

    def has_fingerprint(self, run: str) -> bool:
        return self._database.execute("SELECT 1 FROM fingerprints WHERE run = ?", (run,)).fetchone() is not None

    def last_fingerprinted(self) -> str | None:
        """When the latest exact run that summed anything began."""
        query = "SELECT max(began) FROM runs JOIN fingerprints USING (run)"
        return cast(str | None, self._database.execute(query).fetchone()[0])

    def note_fingerprint(self, run: str, sites: tuple[str, ...], fingerprint: Fingerprint) -> None:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            query = (
                f"SELECT json_extract(approval, '$.data_set') FROM runs JOIN approvals ON {_IS_CURRENT} WHERE run = ?"
            )
            # Otherwise a patient has withdrawn meanwhile, and the run answers no more.
            if current := self._database.execute(query, (run,)).fetchone():
                row = run, json.dumps(sorted(sites)), self.register.note(current[0], fingerprint, summed=True)
                self._database.execute("INSERT OR IGNORE INTO fingerprints VALUES (?, ?, ?)", row)

    def fingerprints(self, sites: tuple[str, ...]) -> dict[str, Fingerprint]:
        """Of the runs with these very sites. Any other's totals differ by a whole site. Equal ones are one object."""
        query = "SELECT run, cohort FROM fingerprints WHERE sites = ?"
        runs = dict(self._database.execute(query, (json.dumps(sorted(sites)),)))
        distinct = {number: self.register.fingerprint(number) for number in set(runs.values())}
        return {run: distinct[number] for run, number in runs.items()}

    def note_reading(
        self, data_set: str, reading: "Reading", grouping: Grouping | None, *, summed: bool = False
    ) -> int | None:
        """Remember whom a study has read. Returns the number of its `grouping`, which an exact study has."""
        with self._database:
            self.register.note_patients(data_set, reading)
            return None if grouping is None else self.register.note(data_set, grouping, summed=summed)

    def presume_summed(self) -> None:
        """For a database that may have missed runs: a withdrawal from any of its exact studies needs a cover."""
        with self._database:
            self._database.execute("UPDATE cohorts SET summed = 1")

    def amend(self, approval: Approval, amended: Approval) -> None:
        """With other data, the study's runs are closed, and a new one has the whole of each quota."""
        with self._database:
            update = "UPDATE approvals SET approval = ? WHERE study = ? AND in_force"
            self._database.execute(update, (amended.model_dump_json(), approval.study))
            if amended.data != approval.data:
                self._forget_questions(approval.study)
                self._close_runs("study", approval.study)
            self._drop_unused_groupings()

    def forget(self, exclusions: Exclusions, naming: Callable[[list[str]], list[bool]]) -> None:
        """Remove the listed patients, and the warnings that `naming` picks, also from the file's free pages."""
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            self.register.forget(exclusions)
            for row, text in self._database.execute("SELECT rowid, warnings FROM approvals").fetchall():
                kept = {
                    topic: [line for line, names in zip(lines, naming(lines), strict=True) if not names]
                    for topic, lines in json.loads(text).items()
                }
                self._database.execute("UPDATE approvals SET warnings = ? WHERE rowid = ?", (json.dumps(kept), row))
        self._database.executescript("PRAGMA temp_store = MEMORY; VACUUM")

    def _end(self, study: str) -> None:
        self._forget_questions(study)
        self._database.execute("UPDATE approvals SET in_force = 0, warnings = '{}' WHERE study = ?", (study,))

    def _forget_questions(self, study: str) -> None:
        self._database.execute("DELETE FROM asked WHERE study = ?", (_shortened(study),))

    def _drop_unused_groupings(self) -> None:
        in_use = "SELECT coalesce(json_extract(approval, '$.grouping'), 0) FROM approvals WHERE in_force"
        self._database.execute(f"DELETE FROM cohorts WHERE NOT summed AND id NOT IN ({in_use})")

    def _close_runs(self, column: str, value: str) -> None:
        """A closed run's name stays for good, so that its masks are never used again."""
        self._database.execute(f"UPDATE runs SET closed = 1, roster = '', data = '' WHERE {column} = ?", (value,))
        self._database.execute(f"DELETE FROM answers WHERE run IN (SELECT run FROM runs WHERE {column} = ?)", (value,))


def _shortened(study: str) -> bytes:
    return bytes.fromhex(study[:16])
