"""The checkpoint of a deployed run, on disk."""

from contextlib import closing
from pathlib import Path
from sqlite3 import Connection

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.estimation.checkpoint import B, Checkpoint, Entry
from surlon.estimation.descent import Descent
from surlon.estimation.ensemble import STAGE
from surlon.estimation.job import Stored
from surlon.features.question import Ask, Question
from surlon.models.optimisers import Adam
from surlon.questions.bounded import BoundedQuestion
from surlon.service.database import open_database
from surlon_server.checkpoint_upgrade import EARLIER, upgrade_version_1

_VERSION = 2
_TOTAL = "total of "
_SCHEMA = """
CREATE TABLE IF NOT EXISTS steps (
    key TEXT PRIMARY KEY,
    failure TEXT,
    description TEXT,
    arrays BLOB
)"""


class StoredCheckpoint(Checkpoint):
    def __init__(self, path: Path, ancestor: Path | None = None) -> None:
        super().__init__()
        self._database, self._ancestor = _opened(path), ancestor
        self._latest_total: tuple[str, Stored] | None = None

    def keeping_totals(self, ask: Ask) -> Ask:
        """A private step is answered once, so the question that follows from its total must not change."""

        def keeping(question: Question, /) -> NDArray[np.float64]:
            assert isinstance(question, BoundedQuestion)
            key = _TOTAL + question.identity()
            if kept := _read(self._database, key, Stored).state:
                return kept.array
            # Written only when a further question rests on it. Most steps have one.
            if self._latest_total:
                with self._database:
                    self._write(self._latest_total[0], Entry(self._latest_total[1]))
            total = ask(question)
            self._latest_total = key, Stored(array=total.copy())
            return total

        return keeping

    def inherited(self, key: str, kind: type[B]) -> B | None:
        earlier = _read(self._database, EARLIER + key, kind).state
        if earlier is not None or self._ancestor is None or not self._ancestor.exists():
            return earlier
        with closing(_opened(self._ancestor)) as database:
            return _read(database, key, kind).state

    def close(self) -> None:
        self._database.close()

    def _load(self, key: str, kind: type[B]) -> Entry[B]:
        return _read(self._database, key, kind)

    def _store(self, key: str, entry: Entry[B]) -> None:
        with self._database:
            self._write(key, entry)
            self._database.execute("DELETE FROM steps WHERE key GLOB ?", (_TOTAL + "*",))
        self._latest_total = None

    def _write(self, key: str, entry: Entry[B]) -> None:
        packed = (None, None) if entry.state is None else entry.state.pack()
        self._database.execute("REPLACE INTO steps VALUES (?, ?, ?, ?)", (key, entry.failure, *packed))


def keep_only_networks(path: Path, *, keep: bool) -> None:
    """A finished run is read only by `--start-from`, which takes its networks' best weights."""
    if not path.exists():
        return
    with closing(_opened(path)) as database:
        query = "SELECT key FROM steps WHERE key GLOB ? AND description NOT NULL AND ?"
        keys = [key for (key,) in database.execute(query, (f"*: {STAGE}", keep))]
        best = {key: state.validated_weights for key in keys if (state := _read(database, key, Descent).state)}
        with database:
            database.execute("DELETE FROM steps")
            rows = ((key, *Descent(optimiser=Adam.start(np.empty(0)), best=best[key]).pack()) for key in best)
            database.executemany("INSERT INTO steps VALUES (?, NULL, ?, ?)", rows)
        database.execute("VACUUM")
    if not best:
        for file in path.parent.glob(f"{path.name}*"):
            file.unlink()


def _opened(path: Path) -> Connection:
    return open_database(path, _VERSION, _SCHEMA, upgrades={1: upgrade_version_1})


def _read(database: Connection, key: str, kind: type[B]) -> Entry[B]:
    row = database.execute("SELECT failure, description, arrays FROM steps WHERE key = ?", (key,)).fetchone()
    failure, description, arrays = row or (None, None, b"")
    try:
        return Entry(None if description is None else kind.unpack(description, arrays), failure)
    except ValueError as error:
        raise UserError(f"The checkpoint's '{key}' was made by another release of surlon. Start a new run.") from error
