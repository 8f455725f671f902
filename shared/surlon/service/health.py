"""Whether a long-lived process could do its work, and if not, why."""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from surlon.core.errors import UserError
from surlon.core.files import stamp
from surlon.service.backups import last_backup
from surlon.service.logs import log

Check = Callable[[], Iterable[str]]
"""Gives a sentence for each thing that is wrong. An exception counts as one."""

_THREAD = "thread"
_UNCHECKED = ("The process is starting.",)
_LEAST_ROOM = 2**27
"""Twice the largest message. A small disk need keep only a twentieth free."""
_LOCK_PATIENCE = 5
_WARN_EVERY = 24 * 3600


class Health(Collector):
    """The latest result of each check. The working thread notes them, and any other may read them.

    A cause can name a file or a patient, so the metrics hold only the names of the checks.
    """

    def __init__(self, checks: Iterable[str], folder: Path) -> None:
        self._causes: dict[str, tuple[str, ...]] = dict.fromkeys(checks, _UNCHECKED)
        self._folder, self._warned = folder, dict[str, float]()
        self.on_change: Callable[[], None] = lambda: None
        self.working_on("its start", 600)

    def run(self, name: str, check: Check) -> None:
        try:
            self.note(name, check())
        except OSError as error:
            self.note(name, [f"{error.filename}: {error.strerror}." if error.filename else str(error)])
        except Exception as error:
            self.note(name, [str(error)])

    def note(self, name: str, causes: Iterable[str]) -> None:
        now = tuple(causes)
        before, self._causes[name] = self._causes[name], now
        if now != before:
            for cause in (cause for cause in now if cause not in before):
                log.warning("Check '%s' fails. %s", name, cause)
            if not now and before is not _UNCHECKED:
                log.info("Check '%s' passes again.", name)
            self.on_change()

    def warn(self, warnings: Iterable[str]) -> None:
        """Note what does not stop the work yet. Each is logged once a day."""
        now, warned = time.monotonic(), {}
        for warning in warnings:
            warned[warning] = self._warned.get(warning, now)
            if warning not in self._warned or now - warned[warning] > _WARN_EVERY:
                warned[warning] = now
                log.warning("%s", warning)
        self._warned = warned

    def working_on(self, what: str, seconds: float) -> None:
        """A thread that hangs cannot say so. It says beforehand by when it will be back."""
        self._due = time.monotonic() + seconds, f"The process has been busy with {what} for over {seconds:g} s."

    @property
    def warnings(self) -> list[str]:
        return list(self._warned)

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(cause for causes in self._results().values() for cause in causes))

    def collect(self) -> Iterator[Metric]:
        failing = GaugeMetricFamily("surlon_check_failing", "Whether a health check fails.", labels=["check"])
        for name, causes in self._results().items():
            failing.add_metric([name], bool(causes))
        yield failing
        with suppress(OSError, UserError):
            disk = shutil.disk_usage(self._folder)
            yield GaugeMetricFamily("surlon_disk_free_bytes", "Room on the disk of the state folder.", disk.free)
            yield GaugeMetricFamily("surlon_disk_size_bytes", "The size of that disk.", disk.total)
            backed_up = last.timestamp() if (last := last_backup(self._folder)) else 0
            yield GaugeMetricFamily(
                "surlon_last_backup_timestamp_seconds",
                "When the last backup began, or 0 if there has been none.",
                backed_up,
            )

    def _results(self) -> dict[str, tuple[str, ...]]:
        due, cause = self._due
        return self._causes | {_THREAD: (cause,) if time.monotonic() > due else ()}


def backup_in_words(state: Path) -> str:
    last = last_backup(state)
    return f"Last backup: {last.astimezone():%Y-%m-%d %H:%M %Z}" if last else "Last backup: none"


def lack_of_room(*folders: Path) -> Iterator[str]:
    """It also writes, because free bytes show no quota, no lack of inodes and no read-only file system."""
    for folder in folders:
        disk = shutil.disk_usage(folder)
        if disk.free < (least := min(_LEAST_ROOM, disk.total / 20)):
            yield f"The disk of {folder} has less than {least / 2**20:.3g} MiB free. Make room."
            continue
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(b"\n")
        except OSError as error:
            yield f"Nothing can be written in {folder}: {error.strerror}."


class OpenDatabase:
    """A database that this process keeps open, which would go on working on a file that has been deleted."""

    def __init__(self, path: Path) -> None:
        self._path, self._inode = path, stamp(path)[:1]

    def faults(self) -> Iterator[str]:
        if stamp(self._path)[:1] != self._inode:
            yield f"{self._path} has been removed or replaced while it was in use. Move it back, or restart."
        else:
            yield from database_faults(self._path)


def database_faults(path: Path) -> Iterator[str]:
    """Only through SQLite: to close the file in any other way would drop this process's locks on it."""
    if not os.access(path, os.R_OK | os.W_OK):
        yield f"{path} {'cannot be read and written by this user' if path.exists() else 'is missing'}."
        return
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_PATIENCE)) as database:
            if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                yield f"{path} is empty. Restore it."
            database.execute("BEGIN IMMEDIATE")
    except sqlite3.DatabaseError as error:
        yield f"{path} cannot be used: {error}."
