"""The audit log: one JSON line for every reply and every decision of the operator.

Lines are only ever appended. Each holds the hash of the one before, so a changed or removed line shows. A power cut
or a full disk can leave part of a line. It stays, and the chain passes over it.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from surlon.core.files import locked, writing_to

_VERSION = 1
_TAIL = 2**16
_LINK = re.compile(rb'"previous": "([0-9a-f]{64})"}$')


@dataclass(frozen=True)
class Verdict:
    entries: int
    torn: int
    """Lines that were never finished."""
    head: str
    """The hash of the last line. Kept elsewhere, it also shows a log that was cut short or written anew."""
    broken_at: int | None
    """The first line that does not follow from the one before."""


class AuditLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, event: str, **details: object) -> None:
        """Returns once the line is on the disk."""
        with writing_to(self.path), locked(self.path), self.path.open("a+b") as file:
            file.seek(max(file.tell() - _TAIL, 0))
            lines = file.read().split(b"\n")
            previous = _hash(next(filter(_LINK.search, reversed(lines)), b""))
            entry = {"version": _VERSION, "time": datetime.now(UTC).isoformat(), "event": event}
            start = b"\n" if lines[-1] else b""
            file.write(start + json.dumps(entry | details | {"previous": previous}).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def verify(self) -> Verdict:
        head, entries, torn, broken_at = _hash(b""), 0, 0, None
        with locked(self.path), self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not (link := _LINK.search(line)):
                    torn += 1
                    continue
                if broken_at is None and link[1].decode() != head:
                    broken_at = number
                head, entries = _hash(line.removesuffix(b"\n")), entries + 1
        return Verdict(entries, torn, head, broken_at)


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()
