"""What durability costs: a commit in the main file, and a long audit log. Run `python -m benchmarks.backups`."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from surlon.service.database import open_database
from surlon_client.backup import back_up_site
from surlon_client.folder import SiteFolder, init_site
from surlon_client.ledger import Ledger
from surlon_client.restore import restore_site

_COMMITS = 300
_REPLIES = 100_000


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def commits(root: Path, size: int) -> str:
    """Each replaces one stored answer, as a site does. The two modes take turns, so both meet the same disk."""
    modes = {"main file": "", "write-ahead log": "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"}
    databases = {mode: open_database(root / f"{mode} {size}", 1, "CREATE TABLE answers (masked)") for mode in modes}
    times: dict[str, list[float]] = {mode: [] for mode in modes}

    def commit(mode: str, answer: bytes) -> None:
        with databases[mode] as database:
            database.execute("REPLACE INTO answers (rowid, masked) VALUES (1, ?)", (answer,))

    for mode, settings in modes.items():
        databases[mode].executescript(settings)
    for _ in range(_COMMITS):
        for mode in modes:
            times[mode].append(seconds(commit, mode, os.urandom(size)))
    for database in databases.values():
        database.close()
    return ", ".join(f"{mode} {1e3 * statistics.median(each):.2f} ms" for mode, each in times.items())


def main(root: Path) -> None:
    for size in (1_000, 800_000):
        print(f"Median commit of {size:,} bytes: {commits(root, size)}")
    (root / "visits.csv").touch()
    init_site(root / "site", "north", root / "visits.csv")
    folder, file = SiteFolder(root / "site"), root / "backup"
    with patch("os.fsync"):
        for number in range(_REPLIES):
            hashes = {key: os.urandom(32).hex() for key in ("request_sha256", "reply_sha256")}
            folder.audit.append("reply", kind="question", study="0" * 64, run="0" * 32, number=number, **hashes)
    print(f"With {_REPLIES:,} replies in the audit log, {folder.audit.path.stat().st_size / 1e6:.0f} MB:")
    print(f"  opening the ledger {seconds(lambda: Ledger(folder.ledger).close()):.2f} s")
    print(f"  backup {seconds(back_up_site, folder.path, file):.1f} s, {file.stat().st_size / 1e6:.0f} MB")
    print(f"  restore {seconds(restore_site, file, root / 'restored'):.1f} s")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
