"""Prepared scans on disk, so that each is worked out once and an interrupted run goes on where it stopped.

Every entry is one file, named by a hash of its scan's path and one of all that it depends on. A checksum makes a
half-written one a miss. So there is no index to lock or to corrupt, and any entry can be deleted at any time.
"""

# pathlib takes longer than reading a small scan.
# ruff: noqa: PTH100, PTH112, PTH123
import hashlib
import os
import re
import tempfile
import time
import zlib
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import IO

from surlon.core.errors import UserError

FORMAT_VERSION = 5
"""Raise it with any change to what preprocessing computes."""
DEFAULT_LIMIT_GB = 20.0
UNUSED_DAYS = 90
_PAIRED = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE)


def fingerprint(path: str) -> str:
    """Changes whenever the file does, or any file of a DICOM folder or of a header and image pair."""
    members = [path]
    if os.path.isdir(path):
        members = sorted(str(member) for member in Path(path).rglob("*"))
    elif pair := _PAIRED.fullmatch(path):
        endings = ("hdr", "img", "mat", "HDR", "IMG", "MAT")
        members += filter(os.path.exists, (f"{pair[1]}.{ending}{pair[3] or ''}" for ending in endings))
    stats = map(os.stat, members)
    return repr([os.path.abspath(path), *((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)])


def file_tag(path: str) -> str:
    """How the names of a scan's entries begin, whatever settings it was prepared with."""
    return hashlib.blake2b(os.fsencode(os.path.abspath(path)), digest_size=8).hexdigest()


class ScanCache:
    def __init__(self) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "surlon"
        self.folder = Path(os.environ.get("SURLON_CACHE") or home).expanduser() / "scans"
        try:
            self.limit = float(os.environ.get("SURLON_CACHE_GB") or DEFAULT_LIMIT_GB) * 2**30
        except ValueError as error:
            raise UserError("SURLON_CACHE_GB must be a number of gigabytes, such as 50.") from error
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        self._grown = False

    def _path(self, scan: str, key: str) -> str:
        entry = hashlib.blake2b(f"{FORMAT_VERSION} {key}".encode(), digest_size=16).hexdigest()
        return f"{self.folder}/{file_tag(scan)}-{entry}"

    def get(self, scan: str, key: str) -> bytes | None:
        try:
            with open(self._path(scan, key), "rb", buffering=0) as file:
                stored = file.read()
                os.utime(file.fileno())
        except FileNotFoundError:
            return None
        content = stored[4:]
        return content if content and zlib.crc32(content).to_bytes(4) == stored[:4] else None

    def put(self, scan: str, key: str, content: bytes) -> None:
        with open(os.open(self._path(scan, key), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(zlib.crc32(content).to_bytes(4) + content)
        self._grown = True

    def scratch_file(self) -> IO[bytes]:
        """A file without a name, which goes when its last user does, even after a kill."""
        return tempfile.TemporaryFile(dir=self.folder, buffering=0)

    def keep_only(self, files: Set[str]) -> None:
        """Drop every entry but those of these `file_tag`s: one of unknown origin could be anybody's."""
        for entry in self.folder.iterdir():
            if entry.name.partition("-")[0] not in files:
                entry.unlink(missing_ok=True)

    def trim(self) -> None:
        """Drop what has long been unused, and then the least recently used, down to the size limit."""
        if not self._grown:
            return
        entries = []
        with os.scandir(self.folder) as listing:
            for entry in listing:
                with suppress(FileNotFoundError):
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total, stale = 0, time.time() - UNUSED_DAYS * 86_400
        for used, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit or used < stale:
                Path(path).unlink(missing_ok=True)
