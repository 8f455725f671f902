"""The audit log: one JSON line for every reply, every charge and every decision of the operator.

Lines are only ever appended. Each holds the hash of the one before, so a changed or removed line shows. A power cut
or a full disk can leave part of a line. It stays, and the chain passes over it.

A chain cannot show the loss of its own end. So the anchor, a small file beside the log, names the last line. It is
written after that line is on the disk: a crash can leave it behind the log, and never ahead.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from surlon.core.files import locked, write_atomically, writing_to

Entry = dict[str, Any]

_VERSION = 2
"""Version 1 had no anchor, and did not note charges."""
_TAIL = 2**16
_LINK = re.compile(rb'"previous": "([0-9a-f]{64})"}$')
_FIRST_VERSION = b'{"version": 1,'
_REPLY = re.compile(rb'{"version": \d+, "time": "[^"]*", "event": "reply"')
_ANCHOR = '{{"version": 1, "end": {:20}, "head": "{}"}}\n'
"""Of one length, so that it is overwritten in place, which takes no room on a full disk."""
_NO_LINE = "0" * 64


@dataclass(frozen=True)
class Verdict:
    entries: int
    torn: int
    """Lines that were never finished."""
    head: str
    """The hash of the last line. Kept elsewhere, it also shows a log that was written anew with its anchor."""
    broken_at: int | None
    """The first line that does not follow from the one before, or that is missing from the end."""


class AuditLog:
    def __init__(self, path: Path) -> None:
        self.path, self.anchor = path, path.with_suffix(".anchor")

    def append(self, event: str, **details: object) -> None:
        """Returns once the line is on the disk."""
        with writing_to(self.path), locked(self.path), self.path.open("a+b") as file:
            end = file.tell()
            # After lost lines the chain goes on from the last of them, so the gap stays in the log for good.
            previous = self._lost_head(file) or line_hash(_line_before(file, end))
            if self._anchored() is None:
                write_atomically(self.anchor, _ANCHOR.format(end, previous), private=True)
            entry = {"version": _VERSION, "time": datetime.now(UTC).isoformat(), "event": event}
            line = json.dumps(entry | details | {"previous": previous}).encode()
            file.seek(max(end - 1, 0))
            file.write((b"" if file.read() in (b"", b"\n") else b"\n") + line + b"\n")
            file.flush()
            os.fsync(file.fileno())
            with self.anchor.open("r+", encoding="ascii") as anchor:
                anchor.write(_ANCHOR.format(file.tell(), line_hash(line)))

    def has_lost_its_end(self) -> bool:
        """Reads only the end of the log. Once a line has been added after the loss, only `verify` shows it."""
        with locked(self.path), self.path.open("rb") as file:
            return self._lost_head(file) is not None

    def verify(self) -> Verdict:
        head, entries, torn, broken_at = line_hash(b""), 0, 0, None
        with locked(self.path), self.path.open("rb") as file:
            is_cut, left = self._lost_head(file) is not None, file.seek(0, os.SEEK_END)
        # Without the lock, so that the node goes on answering while a long log is read.
        with self.path.open("rb") as file:
            while line := file.readline(left):
                left -= len(line)
                if (previous := link_of(line)) is None:
                    torn += 1
                    continue
                if broken_at is None and previous != head:
                    broken_at = entries + torn + 1
                head, entries = line_hash(line), entries + 1
        return Verdict(entries, torn, head, broken_at or (entries + torn + 1 if is_cut else None))

    def _anchored(self) -> tuple[int, str] | None:
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            anchor = json.loads(self.anchor.read_bytes())
            return int(anchor["end"]), anchor["head"]
        return None

    def _lost_head(self, file: BinaryIO) -> str | None:
        """The hash of the line that the anchor names, if the log no longer has it."""
        if anchored := self._anchored():
            end, head = anchored
            return None if line_hash(_line_before(file, end)) == head else head
        last = _line_before(file, file.seek(0, os.SEEK_END))
        return _NO_LINE if last and not last.startswith(_FIRST_VERSION) else None


def entries_in(path: Path, *, first_replies: bool = False) -> Iterator[Entry]:
    """Every whole line but the replies, which are most of a log. `first_replies` keeps those that 0.1.0 wrote."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            if not _REPLY.match(line) or (first_replies and line.startswith(_FIRST_VERSION)):
                # A damaged line is for `verify` to show, and must not keep the others from being read.
                with suppress(ValueError):
                    if link_of(line) and (entry := json.loads(line)).keys() >= {"time", "event"}:
                        yield entry


def link_of(line: bytes) -> str | None:
    """The hash of the line before this one. None for a line that was never finished."""
    link = _LINK.search(line)
    return link[1].decode() if link else None


def line_hash(line: bytes) -> str:
    return hashlib.sha256(line.removesuffix(b"\n")).hexdigest()


def _line_before(file: BinaryIO, end: int) -> bytes:
    """The last finished line that ends at or before this byte."""
    start = file.seek(max(end - _TAIL, 0))
    return next(filter(_LINK.search, reversed(file.read(end - start).split(b"\n"))), b"")
