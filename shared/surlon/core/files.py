"""Files that survive a crash whole, and locks that a crash releases."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from surlon.core.errors import UserError

_DRAFT = ".{}.partial"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Name the file in the error of a full disk, which by itself names none."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    # One name for all of a file's drafts, so that the next writer takes over what a killed one has left.
    draft = path.with_name(_DRAFT.format(path.name))
    with _sole_writer(draft):
        try:
            with writing_to(path):
                draft.chmod(0o600 if private else 0o644)
                draft.write_text(text, encoding="utf-8")
            _sync(draft)
        except BaseException:
            draft.unlink()
            raise
        draft.replace(path)
    _sync(path.parent)


@contextmanager
def _sole_writer(draft: Path) -> Iterator[None]:
    while True:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The writer before this one may have renamed the file while this one waited for it.
            if stamp(draft)[:1] == (os.fstat(file.fileno()).st_ino,):
                yield
                return


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` once the block has filled it."""
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        with writing_to(folder):
            yield draft
        sync_tree(draft)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _sync(folder.parent)


def sync_tree(folder: Path) -> None:
    """Returns once all that is in the folder would outlast a power cut."""
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def replace_durably(draft: Path, path: Path) -> None:
    """After a power cut, `path` is the old file or the whole new one."""
    _sync(draft)
    draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing_to(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_unused(out: Path) -> None:
    """Refuse to put results anywhere but in a new or empty folder."""
    if out.exists() and (not out.is_dir() or any(not each.match(_DRAFT.format("*")) for each in out.iterdir())):
        raise UserError(f"{out} is in use already, and surlon never overwrites results. Give --out a new folder.")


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
