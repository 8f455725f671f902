"""The privacy ledger: what each study has cost this site, and every noisy answer that it has given.

A study is charged its whole ε and δ with its first question. Each question takes up one step of the plan before any
patient is looked at, and its answer is stored before it is sent. Nothing is ever removed. It all belongs to the study
and not to a run, so a second run gets the first one's answers, or none.

Answers that hold only a share of the noise are bound to the roster that shares it. Summed with other sites' answers,
they could be told apart from the first total.

Each charge and each answer is also noted in the audit log beside the ledger. A ledger that is behind those notes, such
as an old copy, takes the charges from them. The answers are gone, so their studies get no more.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import fsum
from pathlib import Path
from sqlite3 import Connection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.roster import Member, roster_hash
from surlon.service.database import open_database
from surlon.study.hashing import shared_settings, stored_study, study_hash
from surlon.study.schema import Study
from surlon_client.audit import AuditLog
from surlon_client.settings import Policy
from surlon_client.spending import Cost, Spending, spending_in

if TYPE_CHECKING:
    from surlon.privacy.budget import Budget
    from surlon.questions.bounded import BoundedQuestion

_VERSION = 2
_SINCE_VERSION_2 = (
    """CREATE TABLE IF NOT EXISTS lost (  -- studies that have had answers which this ledger lacks
    study TEXT PRIMARY KEY,
    presumed INTEGER NOT NULL  -- 1 if it is known only that they may have
)""",
    "CREATE TABLE IF NOT EXISTS unsettled (since TEXT PRIMARY KEY)  /* any amount may have been spent since then */",
)
_SCHEMA = f"""{";".join(_SINCE_VERSION_2)};
CREATE TABLE IF NOT EXISTS charges (
    study TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    epsilon REAL NOT NULL,
    delta REAL NOT NULL,
    began TEXT NOT NULL,
    planned INTEGER NOT NULL,
    data TEXT NOT NULL,
    settings TEXT NOT NULL,
    plan TEXT NOT NULL,
    first_method INTEGER NOT NULL DEFAULT 0,
    roster TEXT,
    colluding_sites INTEGER,
    worst_epsilon REAL
);
CREATE TABLE IF NOT EXISTS answers (
    study TEXT NOT NULL REFERENCES charges,
    stage TEXT NOT NULL,
    step INTEGER NOT NULL,
    question TEXT NOT NULL,
    noisy BLOB,  -- NULL until the question has been answered
    PRIMARY KEY (study, stage, step)
);
CREATE UNIQUE INDEX IF NOT EXISTS unanswered ON answers (study) WHERE noisy IS NULL"""
"""`first_method` is 1 if 0.1.0 made the charge. The three columns after it are NULL unless the noise is shared.

A charge that is known only from the audit log has no settings and no plan."""
_ANY_QUESTION = "format 1"
_IF_LOST = (
    "The site no longer knows what it has spent, and would spend it again. Move the file back, or run "
    "`surlon site restore`. Failing both, make a new site, and lower its max_epsilon and max_delta by what the audit "
    "log's approvals come to."
)
UNSETTLED = (
    "the privacy ledger lacks what was spent after {since}. Run `surlon site settle` with the audit log from your log "
    "server, or with the amount."
)
_WORST_CASE_COUNTS = (
    " That is its ε if all other sites collude with the coordinator. Its stated ε counts instead if the policy sets "
    "colluding_sites to the study's value or a lower one."
)
_AT = "WHERE study = ? AND stage = ? AND step = ?"
_ANSWERED = "SELECT count(*) FROM answers WHERE typeof(noisy) = 'blob' AND answers.study"
"""typeof does not read the blob."""
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Charge:
    study: str
    name: str
    epsilon: float
    delta: float
    began: str
    planned: int
    """How many answers the plan allows."""
    answered: int
    colluding_sites: int | None
    """How many `epsilon` allows for, if the noise is shared."""
    worst_epsilon: float
    """If all other sites collude."""
    lost: bool
    """The study has had answers that the ledger lacks, so it gets no more."""
    presumed: bool
    """It is known only that it may have, because it was approved while the ledger's last records were lost."""


class Ledger:
    def __init__(self, path: Path, *, new: bool = False) -> None:
        self._database = open_database(
            path, _VERSION, _SCHEMA, upgrades={1: _from_version_1}, if_lost=None if new else _IF_LOST
        )
        self._audit = AuditLog(path.with_name("audit.jsonl"))
        try:
            spending = spending_in(self._audit.path)
            self.catch_up(spending)
        except BaseException:
            self.close()
            raise
        self._noted = dict(spending.answers)

    def close(self) -> None:
        self._database.close()

    def charges(self) -> list[Charge]:
        answered = f"{_ANSWERED} = charges.study"
        sharing = "colluding_sites, coalesce(worst_epsilon, epsilon)"
        query = (
            f"SELECT study, name, epsilon, delta, began, planned, ({answered}), {sharing}, "
            "presumed IS NOT NULL, presumed IS 1 FROM charges LEFT JOIN lost USING (study) ORDER BY charges.rowid"
        )
        return [Charge(*row) for row in self._database.execute(query)]

    def unsettled_since(self) -> str | None:
        """The time after which the site may have spent any amount, if it lost its ledger and was restored."""
        since: str | None = self._database.execute("SELECT min(since) FROM unsettled").fetchone()[0]
        return since

    def require_settled(self) -> None:
        if since := self.unsettled_since():
            raise UserError(f"Any data may have been charged for a private study: {UNSETTLED.format(since=since)}")

    def is_in_doubt(self) -> bool:
        return bool(self.unsettled_since()) or any(charge.presumed for charge in self.charges())

    def catch_up(self, spending: Spending) -> None:
        """Take on every charge that an audit log knows of and this ledger does not."""
        with self._database:
            self._catch_up(spending)
            if spending.in_doubt_since and not self.is_in_doubt():
                self._database.execute("INSERT INTO unsettled VALUES (?)", (spending.in_doubt_since,))

    def take_in(self, other: Path) -> None:
        """Add the charges and answers that another copy of this site's ledger has, and this one lacks."""
        open_database(other, _VERSION, _SCHEMA, upgrades={1: _from_version_1}).close()
        self._database.execute("ATTACH ? AS other", (str(other),))
        self._database.executescript("""BEGIN IMMEDIATE;
            INSERT OR IGNORE INTO charges SELECT * FROM other.charges
                WHERE study NOT IN (SELECT study FROM other.lost WHERE presumed AND plan = '');
            REPLACE INTO answers SELECT * FROM other.answers AS theirs WHERE noisy IS NOT NULL AND NOT EXISTS (
                SELECT 1 FROM main.answers WHERE noisy IS NOT NULL
                    AND (study, stage, step) = (theirs.study, theirs.stage, theirs.step));
            INSERT OR IGNORE INTO answers SELECT * FROM other.answers WHERE noisy IS NULL;
            REPLACE INTO lost SELECT * FROM other.lost WHERE NOT presumed;
            COMMIT; DETACH other""")

    def unsettle(self, since: str) -> None:
        with self._database:
            self._database.execute("INSERT OR IGNORE INTO unsettled VALUES (?)", (since,))

    def presume(self, approved: Iterable[Cost]) -> None:
        """Count these studies as run to their end, until `settle` says otherwise."""
        finished = {charge.study for charge in self.charges() if 0 < charge.planned <= charge.answered}
        with self._database:
            for cost in (cost for cost in approved if cost.study not in finished):
                self._add(cost)
                self._database.execute("INSERT OR IGNORE INTO lost VALUES (?, 1)", (cost.study,))

    def settle(self, spending: Spending) -> None:
        """Put what was really spent in the place of all doubts and presumptions."""
        with self._database:
            self._database.execute(
                "DELETE FROM charges WHERE plan = '' AND study IN (SELECT study FROM lost WHERE presumed)"
            )
            self._database.execute("DELETE FROM lost WHERE presumed")
            self._database.execute("DELETE FROM unsettled")
            self._catch_up(spending)

    def has_first_method(self, study: str) -> bool:
        query = "SELECT 1 FROM charges WHERE study = ? AND first_method"
        return self._database.execute(query, (study,)).fetchone() is not None

    def spent(self, policy: Policy) -> tuple[float, float]:
        """The sums of ε and of δ: a bound that holds however each study was chosen after the others."""
        query = "SELECT epsilon, delta, colluding_sites, coalesce(worst_epsilon, epsilon) FROM charges"
        rows = self._database.execute(query).fetchall()
        return fsum(policy.counted(row[0], *row[2:]) for row in rows), fsum(row[1] for row in rows)

    def left(self, policy: Policy) -> tuple[float, float]:
        if self.unsettled_since():
            return 0, 0
        epsilon, delta = self.spent(policy)
        return max(policy.max_epsilon - epsilon, 0), max(policy.max_delta - delta, 0)

    def objection(self, study: Study, data: str, policy: Policy, roster: Sequence[Member] = ()) -> str | None:
        """Why the site cannot answer for this private study, from the records with the hash `data`."""
        from surlon.questions.allocation import budget_of, worst_epsilon

        plan, hashed, colluding = budget_of(study), study_hash(study), study.privacy.colluding_sites
        if since := self.unsettled_since():
            return UNSETTLED.format(since=since)
        if lost := self._database.execute("SELECT presumed FROM lost WHERE study = ?", (hashed,)).fetchone():
            return (
                f"this study {'may have' if lost[0] else 'has'} had answers that the ledger has lost, and new noise "
                "for the same steps would break its guarantee. Under a new name it is a new study, which is charged "
                f"again.{' If it had none, say so with `surlon site settle`.' if lost[0] else ''}"
            )
        query = "SELECT data, settings, plan, roster FROM charges WHERE study = ?"
        row = self._database.execute(query, (hashed,)).fetchone()
        if row and not (row[0] == data and stored_study(json.loads(row[1]), hashed) and _is_plan(row[2], plan)):
            return (
                f"this study has already spent its budget, {'on other data' if row[0] != data else 'by another plan'}. "
                "Under a new name it is a new study, which is charged again."
            )
        if row and row[3] not in (None, roster_hash(roster)):
            return (
                "this study has already answered with its noise shared among other sites or keys, and its answers are "
                "safe only in their total. Under a new name it is a new study, which is charged again."
            )
        costs = (
            (0, 0) if row else (policy.counted(plan.epsilon, colluding, worst_epsilon(study, len(roster))), plan.delta)
        )
        caps = {"max_epsilon": policy.max_epsilon, "max_delta": policy.max_delta}
        for (key, cap), spent, cost in zip(caps.items(), self.spent(policy), costs, strict=True):
            if spent + cost > cap * _ROUNDING:
                why = _WORST_CASE_COUNTS if key == "max_epsilon" and cost > plan.epsilon else ""
                return f"{key} is {cap:g}, of which {spent:g} is spent, and the study needs {cost:g} more.{why}"
        return None

    def once(
        self,
        study: Study,
        data: str,
        policy: Policy,
        question: "BoundedQuestion",
        draw: Callable[[], NDArray[np.float64]],
        roster: Sequence[Member] = (),
    ) -> NDArray[np.float64]:
        """The answer that this step of the plan has had; failing that `draw()`, on the disk before it is returned."""
        from surlon.questions.plan import private_plan

        slot = (
            study_hash(study),
            private_plan(study).release(question.planned_stage(), question.selection).name,
            question.step,
        )
        digest = question.identity()
        asked, noisy = self._database.execute(f"SELECT question, noisy FROM answers {_AT}", slot).fetchone() or (
            None,
            None,
        )
        if asked == _ANY_QUESTION:
            with self._database:
                self._database.execute(f"UPDATE answers SET question = ? {_AT}", (digest, *slot))
        elif asked not in (None, digest):
            raise Refusal(Code.BUDGET, f"step {slot[2]} of the plan's {slot[1]} was spent on another question")
        if noisy is not None and study.privacy.colluding_sites is not None:
            self._require_no_objection(study, data, policy, roster)
        (answers,) = self._database.execute(f"{_ANSWERED} = ?", slot[:1]).fetchone()
        if noisy is None:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                self._require_no_objection(study, data, policy, roster)
                if asked is None:
                    self._charge(study, slot[0], data, roster)
                    self._take_step(slot, digest)
            self._note(slot[0], answers)
            noisy, answers = draw().astype("<f8").tobytes(), answers + 1
            with self._database:
                self._database.execute(f"UPDATE answers SET noisy = ? {_AT}", (noisy, *slot))
        self._note(slot[0], answers)
        return question.restored(np.frombuffer(noisy, "<f8"), study)

    def _note(self, study: str, answers: int) -> None:
        """After the ledger's commit and before the reply, so the log is never ahead and covers all that has left."""
        if study not in self._noted:
            query = "SELECT name, epsilon, delta, colluding_sites, worst_epsilon FROM charges WHERE study = ?"
            name, epsilon, delta, colluding, worst = self._database.execute(query, (study,)).fetchone()
            terms = {"epsilon": epsilon, "delta": delta, "colluding_sites": colluding, "worst_epsilon": worst}
            self._audit.append("charged", study=study, name=name, **terms)
            self._noted[study] = 0
        if answers > self._noted[study]:
            self._audit.append("noised", study=study, answers=answers)
            self._noted[study] = answers

    def _catch_up(self, spending: Spending) -> None:
        held = {charge.study: charge for charge in self.charges()}
        for study in spending.closed.intersection(held):
            if held[study].presumed or not held[study].lost:
                self._database.execute("REPLACE INTO lost VALUES (?, 0)", (study,))
        for study, cost in spending.costs.items():
            charge = held.get(study)
            if charge and charge.lost and not charge.presumed:
                continue
            if not (charge and charge.planned and charge.answered >= min(spending.given(study), charge.planned)):
                self._add(cost)
                self._database.execute("REPLACE INTO lost VALUES (?, 0)", (study,))

    def _add(self, cost: Cost) -> None:
        began = re.sub(r"\.\d+", "", cost.time)  # In whole seconds, like the others.
        self._database.execute(
            "INSERT OR IGNORE INTO charges VALUES (?, ?, ?, ?, ?, 0, '', '', '', 0, NULL, ?, ?)",
            (cost.study, cost.name, cost.epsilon, cost.delta, began, cost.colluding_sites, cost.worst_epsilon),
        )

    def _require_no_objection(self, study: Study, data: str, policy: Policy, roster: Sequence[Member]) -> None:
        if objection := self.objection(study, data, policy, roster):
            raise Refusal(Code.BUDGET, objection)

    def _take_step(self, slot: tuple[str, str, int], digest: str) -> None:
        """That a question fails can depend on the data, and has no noise. So only the same one may follow it."""
        query = "SELECT step, stage FROM answers WHERE study = ? AND noisy IS NULL"
        if failed := self._database.execute(query, slot[:1]).fetchone():
            raise Refusal(Code.BUDGET, f"step {failed[0]} of the plan's {failed[1]} failed, and must be answered first")
        self._database.execute("INSERT INTO answers VALUES (?, ?, ?, ?, NULL)", (*slot, digest))

    def _charge(self, study: Study, hashed: str, data: str, roster: Sequence[Member]) -> None:
        from surlon.questions.allocation import budget_of, worst_epsilon

        plan, now = budget_of(study), datetime.now(UTC).isoformat(timespec="seconds")
        answers, settings = sum(release.answers for release in plan.releases), json.dumps(shared_settings(study))
        colluding = study.privacy.colluding_sites
        sharing = (
            (None,) * 3 if colluding is None else (roster_hash(roster), colluding, worst_epsilon(study, len(roster)))
        )
        self._database.execute(
            "INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?) ON CONFLICT (study) DO NOTHING",
            (
                hashed,
                study.name,
                plan.epsilon,
                plan.delta,
                now,
                answers,
                data,
                settings,
                plan.model_dump_json(),
                *sharing,
            ),
        )


def _is_plan(stored: str, plan: "Budget") -> bool:
    """Compared as values, so that a later release may add a field with a default."""
    try:
        return plan.model_validate_json(stored) == plan
    except ValueError:
        return False


def _from_version_1(database: Connection) -> None:
    """Format 1 hashed questions in another encoding, so each used step goes to the first that is now asked for it.

    Repeating a stored answer reveals nothing new. A step without one, as after a kill, gets one more try: its old
    question can never be asked again, and the study would be lost with its whole budget.
    """
    database.execute("UPDATE answers SET question = ?", (_ANY_QUESTION,))
    for column in (
        "first_method INTEGER NOT NULL DEFAULT 0",
        "roster TEXT",
        "colluding_sites INTEGER",
        "worst_epsilon REAL",
    ):
        database.execute(f"ALTER TABLE charges ADD COLUMN {column}")
    database.execute("UPDATE charges SET first_method = 1")
    for table in _SINCE_VERSION_2:
        database.execute(table)
