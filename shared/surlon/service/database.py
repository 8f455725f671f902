"""SQLite databases whose every commit is on the disk before it returns."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from surlon.core.errors import RunError, UserError

Upgrade = Callable[[sqlite3.Connection], object]


def open_database(
    path: Path, version: int, schema: str, *, upgrades: Mapping[int, Upgrade] = {}, if_lost: str | None = None
) -> sqlite3.Connection:
    """A database that is missing or empty is made from `schema`, unless `if_lost` says what to do about that.

    `upgrades` brings each earlier version to the next. They all run in one transaction.
    """
    try:
        with ExitStack() as on_error:
            database = sqlite3.connect(path, timeout=60)
            on_error.callback(database.close)
            found = database.execute("PRAGMA user_version").fetchone()[0]
            if not found and if_lost:
                raise UserError(f"{path} is missing or empty. {if_lost}")
            if found not in (0, version, *upgrades):
                raise UserError(
                    f"{path} has format {found}, and this surlon reads {version}. Use the release that made it."
                )
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")
            if not found:
                database.executescript(f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT")
            if found in upgrades:
                with database:
                    database.execute("BEGIN IMMEDIATE")
                    # Another process may have upgraded it meanwhile.
                    for earlier in range(database.execute("PRAGMA user_version").fetchone()[0], version):
                        upgrades[earlier](database)
                    database.execute(f"PRAGMA user_version = {version}")
            on_error.pop_all()
    except sqlite3.DatabaseError as error:
        raise UserError(f"{path} cannot be opened: {error}. Check that it is whole and its disk has room.") from error
    return database


@contextmanager
def databases_in(folder: Path) -> Iterator[None]:
    """Turn the failure of a database in this folder into a message."""
    try:
        yield
    except Exception as error:
        # Flower reaches SQLite through SQLAlchemy, which wraps its errors.
        if not isinstance(cause := getattr(error, "orig", error), sqlite3.OperationalError):
            raise
        raise RunError(
            f"A database in {folder} failed: {cause}. Check that its disk has room, and run the same command again."
        ) from error
