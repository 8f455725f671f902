"""What a site has given out, read from its own files."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from typing import Any

from surlon_client.folder import SiteFolder


def audited_answers(log: bytes) -> list[dict[str, Any]]:
    """The questions that a site has answered, by these lines of its audit log."""
    entries = (json.loads(line) for line in log.split(b"\n")[:-1] if line.endswith(b'"}'))
    return [entry for entry in entries if entry.get("kind") == "question" and entry["code"] == "ok"]


def noisy_answers(site: SiteFolder) -> dict[tuple[str, str, int], bytes]:
    """By study, stage and step. Read with plain SQL, which upgrades nothing."""
    with closing(sqlite3.connect(f"{site.ledger.as_uri()}?mode=ro", uri=True)) as ledger:
        rows = ledger.execute("SELECT study, stage, step, noisy FROM answers WHERE noisy IS NOT NULL")
        return {(study, stage, step): noisy for study, stage, step, noisy in rows}


class Evidence:
    """Everything that the sites have ever given out. It is kept here too, because a site can lose its folder."""

    def __init__(self) -> None:
        self._masked = defaultdict[tuple[object, ...], set[str]](set)
        self._noisy = defaultdict[tuple[str, str, str, int], set[bytes]](set)

    def gather(self, name: str, site: SiteFolder) -> None:
        for entry in audited_answers(site.audit.path.read_bytes()):
            self._masked[name, entry["run"], entry["number"], *entry.get("epochs", ())].add(entry["reply_sha256"])
        for step, noisy in noisy_answers(site).items():
            self._noisy[name, *step].add(noisy)

    def masks(self) -> tuple[int, int]:
        """How many were used, and how many of them covered two different answers."""
        return len(self._masked), sum(len(answers) > 1 for answers in self._masked.values())

    def steps(self) -> tuple[int, int]:
        """How many steps of private plans were answered, and how many of them with noise drawn twice."""
        return len(self._noisy), sum(len(answers) > 1 for answers in self._noisy.values())
