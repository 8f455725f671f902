"""The audit log: one JSON line for every reply and every decision of the operator.

Lines are only ever appended. Each holds the hash of the one before, so a changed or removed line shows.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from surlon.service.files import locked

_VERSION = 1
_LONGEST_LINE = 2**16


@dataclass(frozen=True)
class Verdict:
    entries: int
    head: str
    """The hash of the last line. Kept elsewhere, it also shows a log that was cut short or written anew."""
    broken_at: int | None
    """The first line that does not follow from the one before."""


class AuditLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, event: str, **details: object) -> None:
        """Returns once the line is on the disk."""
        with locked(self.path), self.path.open("a+b") as file:
            file.seek(max(file.tell() - _LONGEST_LINE, 0))
            tail = file.read()
            # A power cut can leave half a line. It stays, and the chain goes on from it.
            torn = b"\n" if tail and not tail.endswith(b"\n") else b""
            previous = _hash(tail.removesuffix(b"\n").rpartition(b"\n")[2])
            entry = {"version": _VERSION, "time": datetime.now(UTC).isoformat(), "event": event}
            file.write(torn + json.dumps(entry | details | {"previous": previous}).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def verify(self) -> Verdict:
        head, entries, broken_at = _hash(b""), 0, None
        with locked(self.path), self.path.open("rb") as file:
            for entries, line in enumerate(file, 1):
                if broken_at is None and not line.endswith(f'"previous": "{head}"}}\n'.encode()):
                    broken_at = entries
                head = _hash(line.removesuffix(b"\n"))
        return Verdict(entries, head, broken_at)


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()
