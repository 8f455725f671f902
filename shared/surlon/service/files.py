"""Files that survive a crash whole, and locks that a crash releases."""

import fcntl
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from surlon.errors import UserError


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        os.fchmod(descriptor, 0o600 if private else 0o644)
        file.write(text)
        file.flush()
        os.fsync(descriptor)
    Path(draft).replace(path)


def require_unused(out: Path) -> None:
    """Refuse to put results anywhere but in a new or empty folder."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is in use already. Give --out a new folder.")


def stamp(path: Path) -> tuple[int, ...]:
    """A value that changes whenever the file is written, replaced or removed."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def locked(path: Path, if_taken: str | None = None) -> Iterator[None]:
    """Hold the lock on a file or folder. With `if_taken`, raise that as a `UserError` instead of waiting."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        if if_taken is None:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        elif not _try_lock(descriptor, fcntl.LOCK_EX):
            # `is_locked` holds it for an instant, and so does a process that is on its way out.
            time.sleep(1)
            if not _try_lock(descriptor, fcntl.LOCK_EX):
                raise UserError(if_taken)
        yield
    finally:
        os.close(descriptor)


def is_locked(path: Path) -> bool:
    if not path.exists():
        return False
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return not _try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def open_database(path: Path, version: int, schema: str) -> sqlite3.Connection:
    """A SQLite database whose every commit is on the disk before it returns."""
    database = sqlite3.connect(path, timeout=60)
    try:
        found = database.execute("PRAGMA user_version").fetchone()[0]
        if found not in (0, version):
            raise UserError(
                f"{path} has format {found}, and this surlon reads {version}. Use the release that made it."
            )
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")
        if not found:
            database.executescript(f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT")
    except BaseException as error:
        database.close()
        if isinstance(error, sqlite3.DatabaseError):
            raise UserError(f"{path} cannot be opened: {error}.") from error
        raise
    return database
