"""The privacy ledger: what each study has cost this site, and every noisy answer that it has given.

A study is charged its whole ε and δ with its first question. Each question takes up one step of the plan before any
patient is looked at, and its answer is stored before it is sent. Nothing is ever removed. It all belongs to the study
and not to a run, so a second run gets the first one's answers, or none.

Answers that hold only a share of the noise are bound to the roster that shares it. Summed with other sites' answers,
they could be told apart from the first total.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import fsum
from pathlib import Path
from sqlite3 import Connection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surlon.protocol.codes import Code, Refusal
from surlon.protocol.roster import Member, roster_hash
from surlon.service.database import open_database
from surlon.study.hashing import shared_settings, stored_study, study_hash
from surlon.study.schema import Study
from surlon_client.settings import Policy

if TYPE_CHECKING:
    from surlon.privacy.budget import Budget
    from surlon.questions.bounded import BoundedQuestion

_VERSION = 2
_SCHEMA = """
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
"""`first_method` is 1 if 0.1.0 made the charge. The three columns after it are NULL unless the noise is shared."""
_ANY_QUESTION = "format 1"
_IF_LOST = (
    "The site no longer knows what it has spent, and would spend it again. Move the file back. Failing that, make a "
    "new site, and lower its max_epsilon and max_delta by what the audit log's approvals come to."
)
_WORST_CASE_COUNTS = (
    " That is its ε if all other sites collude. Its own counts if the policy's colluding_sites is at most the study's."
)
_AT = "WHERE study = ? AND stage = ? AND step = ?"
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


class Ledger:
    def __init__(self, path: Path, *, new: bool = False) -> None:
        self._database = open_database(
            path, _VERSION, _SCHEMA, upgrades={1: _from_version_1}, if_lost=None if new else _IF_LOST
        )

    def close(self) -> None:
        self._database.close()

    def charges(self) -> list[Charge]:
        answered = "SELECT count(noisy) FROM answers WHERE answers.study = charges.study"
        sharing = "colluding_sites, coalesce(worst_epsilon, epsilon)"
        query = (
            f"SELECT study, name, epsilon, delta, began, planned, ({answered}), {sharing} FROM charges ORDER BY rowid"
        )
        return [Charge(*row) for row in self._database.execute(query)]

    def has_first_method(self, study: str) -> bool:
        query = "SELECT 1 FROM charges WHERE study = ? AND first_method"
        return self._database.execute(query, (study,)).fetchone() is not None

    def spent(self, policy: Policy) -> tuple[float, float]:
        """The sums of ε and of δ: a bound that holds however each study was chosen after the others."""
        query = "SELECT epsilon, delta, colluding_sites, coalesce(worst_epsilon, epsilon) FROM charges"
        rows = self._database.execute(query).fetchall()
        return fsum(policy.counted(row[0], *row[2:]) for row in rows), fsum(row[1] for row in rows)

    def left(self, policy: Policy) -> tuple[float, float]:
        epsilon, delta = self.spent(policy)
        return max(policy.max_epsilon - epsilon, 0), max(policy.max_delta - delta, 0)

    def objection(self, study: Study, data: str, policy: Policy, roster: Sequence[Member] = ()) -> str | None:
        """Why the site cannot answer for this private study, from the records with the hash `data`."""
        from surlon.questions.allocation import budget_of, worst_epsilon

        plan, hashed, colluding = budget_of(study), study_hash(study), study.privacy.colluding_sites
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
        # A model's study has been checked to have this hash, and its text varies with paths and releases.
        digest = question.digest(exclude={"model": {"study"}})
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
        if noisy is None:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                self._require_no_objection(study, data, policy, roster)
                if asked is None:
                    self._charge(study, slot[0], data, roster)
                    self._take_step(slot, digest)
            noisy = draw().astype("<f8").tobytes()
            with self._database:
                self._database.execute(f"UPDATE answers SET noisy = ? {_AT}", (noisy, *slot))
        return question.restored(np.frombuffer(noisy, "<f8"), study)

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
