"""The privacy ledger: what each study has cost this site, and every noisy answer that it has given.

A study is charged its whole ε and δ in the transaction that stores its first answer, and each later answer takes up
one step of its plan. Rows are never changed or removed. They belong to the study and not to a run, so a second run
gets the first one's answers, or none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from math import fsum
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surlon.protocol.codes import Code, Refusal
from surlon.protocol.study_hash import study_hash
from surlon.service.files import open_database
from surlon.study.schema import Study
from surlon_client.settings import Policy

if TYPE_CHECKING:
    from surlon.questions.private import PrivateQuestion

_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS charges (
    study TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    epsilon REAL NOT NULL,
    delta REAL NOT NULL,
    began TEXT NOT NULL,
    data TEXT NOT NULL,
    plan TEXT NOT NULL,
    planned INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS answers (
    study TEXT NOT NULL REFERENCES charges,
    stage TEXT NOT NULL,
    step INTEGER NOT NULL,
    question TEXT NOT NULL,
    noisy BLOB NOT NULL,
    PRIMARY KEY (study, stage, step)
)"""
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Charge:
    study: str
    name: str
    epsilon: float
    delta: float
    began: str
    data: str
    plan: str
    planned: int
    """How many answers the plan allows."""
    answered: int


class Ledger:
    def __init__(self, path: Path) -> None:
        self._database = open_database(path, _VERSION, _SCHEMA)

    def close(self) -> None:
        self._database.close()

    def charges(self) -> list[Charge]:
        answered = "SELECT count(*) FROM answers WHERE answers.study = charges.study"
        return [Charge(*row) for row in self._database.execute(f"SELECT *, ({answered}) FROM charges ORDER BY rowid")]

    def spent(self) -> tuple[float, float]:
        """The sums of ε and of δ: a bound that holds however each study was chosen after the others."""
        rows = self._database.execute("SELECT epsilon, delta FROM charges").fetchall()
        return fsum(row[0] for row in rows), fsum(row[1] for row in rows)

    def left(self, policy: Policy) -> tuple[float, float]:
        epsilon, delta = self.spent()
        return max(policy.max_epsilon - epsilon, 0), max(policy.max_delta - delta, 0)

    def objection(self, study: Study, data: str, policy: Policy) -> str | None:
        """Why the site cannot answer for this private study, from the records with the hash `data`."""
        from surlon.privacy.plan import plan_of

        plan = plan_of(study)
        row = self._database.execute("SELECT data, plan FROM charges WHERE study = ?", (study_hash(study),)).fetchone()
        if row is not None and row != (data, plan.model_dump_json()):
            return (
                f"this study has already spent its budget, {'on other data' if row[0] != data else 'by another plan'}. "
                "Under a new name it is a new study, which is charged again."
            )
        costs = (0, 0) if row else (plan.epsilon, plan.delta)
        caps = {"max_epsilon": policy.max_epsilon, "max_delta": policy.max_delta}
        for (key, cap), spent, cost in zip(caps.items(), self.spent(), costs, strict=True):
            if spent + cost > cap * _ROUNDING:
                return f"{key} is {cap:g}, of which {spent:g} is spent, and the study needs {cost:g} more."
        return None

    def once(
        self,
        study: Study,
        data: str,
        policy: Policy,
        question: "PrivateQuestion",
        draw: Callable[[], NDArray[np.float64]],
    ) -> NDArray[np.float64]:
        """The answer that this step of the plan has had; failing that `draw()`, on the disk before it is returned."""
        slot, digest = (study_hash(study), question.release(study).name, question.step), question.digest()
        query = "SELECT question, noisy FROM answers WHERE study = ? AND stage = ? AND step = ?"
        if row := self._database.execute(query, slot).fetchone():
            if row[0] != digest:
                raise Refusal(Code.BUDGET, f"step {slot[2]} of the plan's {slot[1]} was spent on another question")
            return np.frombuffer(row[1], "<f8").reshape(question.shape(study))
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            if objection := self.objection(study, data, policy):
                raise Refusal(Code.BUDGET, objection)
            values = draw()
            self._charge(study, slot[0], data)
            answer = (*slot, digest, values.astype("<f8").tobytes())
            self._database.execute("INSERT INTO answers VALUES (?, ?, ?, ?, ?)", answer)
        return values

    def _charge(self, study: Study, hashed: str, data: str) -> None:
        from surlon.privacy.plan import plan_of

        plan, now = plan_of(study), datetime.now(UTC).isoformat(timespec="seconds")
        answers = sum(release.answers for release in plan.releases)
        self._database.execute(
            "INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (study) DO NOTHING",
            (hashed, study.name, plan.epsilon, plan.delta, now, data, plan.model_dump_json(), answers),
        )
