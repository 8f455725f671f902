"""SQLite databases whose every commit is on the disk, in the main file, before it returns."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from surlon.core.errors import RunError, UserError

Upgrade = Callable[[sqlite3.Connection], object]

_OLDEST_SQLITE = (3, 35)
# With a write-ahead log, a copy of the main file would lack the last commits. EXTRA also syncs the removal of the
# rollback journal, which would otherwise come back after a power cut and undo a commit.
_SETTINGS = "PRAGMA journal_mode = DELETE; PRAGMA synchronous = EXTRA; PRAGMA foreign_keys = ON"


def require_sqlite() -> None:
    """The coordinator's link uses RETURNING. Sites are held to the same release, so that there is one to test."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        found, needed = (".".join(map(str, each)) for each in (sqlite3.sqlite_version_info, _OLDEST_SQLITE))
        raise UserError(
            f"This Python has SQLite {found}, and surlon needs {needed} or later. "
            "Use surlon's container image, or a Python from uv or conda-forge."
        )


def open_database(
    path: Path, version: int, schema: str, *, upgrades: Mapping[int, Upgrade] = {}, if_lost: str | None = None
) -> sqlite3.Connection:
    """A database that is missing or empty is made from `schema`, unless `if_lost` says what to do about that.

    `upgrades` brings each earlier version to the next. They all run in one transaction.
    """
    require_sqlite()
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
            database.executescript(_SETTINGS)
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
        remedy = "Check that it is whole and its disk has room."
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            remedy = "If an earlier release of surlon has it open, stop that first."
        raise UserError(f"{path} cannot be opened: {error}. {remedy}") from error
    return database


def copy_database(source: Path, target: Path) -> None:
    """Copy the database as it is at one moment, whoever else is using it. Its format stays as it is."""
    existing = f"{source.absolute().as_uri()}?mode=rw"
    with closing(sqlite3.connect(existing, timeout=60, uri=True)) as live, closing(sqlite3.connect(target)) as copy:
        live.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")


def is_sound(path: Path) -> bool:
    """Whether this is a database that surlon made, in which SQLite finds no damage."""
    if not path.is_file():
        return False
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            return bool(version) and database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    except sqlite3.DatabaseError as error:
        # A database that is locked, or on a failing disk, may be whole. It must not be replaced by an older one.
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        return False


@contextmanager
def databases_in(folder: Path) -> Iterator[None]:
    """Turn the failure of a database in this folder into a message."""
    require_sqlite()
    try:
        yield
    except Exception as error:
        # Flower reaches SQLite through SQLAlchemy, which wraps its errors.
        if not isinstance(cause := getattr(error, "orig", error), sqlite3.OperationalError):
            raise
        raise RunError(
            f"A database in {folder} failed: {cause}. Check that its disk has room, and run the same command again."
        ) from error
