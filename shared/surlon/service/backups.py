"""What a site's backups and the coordinator's have in common: copying a live folder, and filling a folder's gaps."""

import json
import shutil
import sqlite3
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path

from surlon.core.errors import UserError
from surlon.core.files import locked, replace_durably, write_atomically, writing_to
from surlon.service.archive import Kind, Manifest, checksum, read_manifest, unpack, write_archive
from surlon.service.database import copy_database, databases_in, is_sound
from surlon.service.documents import Document

UNFINISHED = "restoring"
"""A file in the state folder, there from a restore's first change to its last."""
_LAST = "backup.json"
_SIDE_FILES = ("-journal", "-wal", "-shm")
_NOT_STATE = (
    *(".*", "*.partial", "*.damaged*", "*.lock", "*.pid", "*.log", "*.log.*", "endpoints.json", _LAST, UNFINISHED),
    *(f"*.sqlite{side}" for side in _SIDE_FILES),
)
_OWNERS = {"site": "a site", "server": "a coordinator"}
_PARSERS: dict[str, Callable[[str], object]] = {
    ".json": json.loads,
    ".toml": tomllib.loads,
    ".pem": lambda text: text.index("-----END"),
}


class _LastBackup(Document):
    time: datetime
    file: str


def last_backup(state: Path) -> datetime | None:
    """When the latest backup of this state folder began, if one has succeeded."""
    return _LastBackup.read(state / _LAST).time if (state / _LAST).exists() else None


def require_whole(path: Path, kind: Kind) -> None:
    """Refuse a folder in which a restore was stopped half way."""
    if (path / "state" / UNFINISHED).exists():
        raise UserError(f"A restore of {path} has not finished. Run `surlon {kind} restore FILE {path}` again.")


def files_under(folder: Path, but: Collection[str] = ()) -> Iterator[Path]:
    """Those that are worth keeping. `but` has patterns for further names to leave out."""
    with suppress(FileNotFoundError):
        for path in sorted(folder.iterdir()):
            if not any(fnmatch(path.name, pattern) for pattern in (*_NOT_STATE, *but)):
                yield from files_under(path, but) if path.is_dir() else [path] if path.is_file() else []


@dataclass(frozen=True)
class Owner:
    """A site's folder or the coordinator's, with what tells it from any other."""

    path: Path
    kind: Kind
    marks: frozenset[str]
    """Empty if nothing that would tell has survived."""

    @property
    def state(self) -> Path:
        return self.path / "state"

    def require_place(self, file: Path) -> None:
        """Refuse to put a backup where it would be lost with the folder, or would replace anything but its like."""
        if file.resolve().is_relative_to(self.path.resolve()):
            raise UserError(f"{file} is inside {self.path}, and would be lost with it. Choose a place outside.")
        if not file.parent.is_dir():
            raise UserError(f"There is no folder {file.parent}. Make or mount it first.")
        if file.exists() and not (file.is_file() and file.stat().st_size == 0):
            try:
                self._require_own(read_manifest(file), file)
            except UserError as error:
                raise UserError(
                    f"{file} exists, and is not a backup of {self.path}. Remove it, or choose another name."
                ) from error

    def back_up(self, file: Path, name: str, began: datetime, needed: Iterable[Path], others: Iterable[Path]) -> None:
        """Copy the files in their order, and put the archive in the place of `file` only once it has been read back."""
        draft = file.with_name(f".{file.name}.partial")
        with locked(self.state / "backup.lock"), _scratch(draft), writing_to(file), databases_in(draft):
            files, required = dict[str, str](), list(needed)
            for path in dict.fromkeys([*required, *others]):
                relative = path.relative_to(self.path).as_posix()
                if _copied(path, copy := draft / "files" / relative):
                    files[relative] = checksum(copy)
                elif path in required or _size(path):
                    raise UserError(
                        f"{path} is missing or damaged, so no backup was made, and any earlier one stays. `surlon "
                        f"{self.kind} restore` repairs the folder."
                    )
            marks = tuple(sorted(self.marks))
            manifest = Manifest(kind=self.kind, name=name, marks=marks, time=began.isoformat(), files=files)
            write_archive(draft / "archive", manifest, draft / "files")
            shutil.rmtree(draft / "files")
            unpack(draft / "archive")
            replace_durably(draft / "archive", file)
        _LastBackup(time=began, file=str(file.absolute())).write(self.state / _LAST)

    @contextmanager
    def restoring(self, file: Path, needed: Iterable[Path]) -> Iterator["Restoration"]:
        """Check the backup and the folder, lock the service out, and unpack the backup beside the state."""
        manifest = unpack(file)
        self._require_own(manifest, file)
        for path in needed:
            if (name := path.relative_to(self.path).as_posix()) not in manifest.files:
                raise UserError(f"{file} lacks {name}, so surlon did not make it. Use another backup.")
        self._require_folder()
        self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        running = f"`surlon {self.kind} start {self.path}` or another restore is running. Stop it first."
        with ExitStack() as stack:
            stack.enter_context(locked(self.state / "start.lock", running))
            stack.enter_context(databases_in(self.state))
            unpacked = stack.enter_context(_scratch(self.state / "restore.partial"))
            with writing_to(unpacked):
                if unpack(file, unpacked) != manifest:
                    raise UserError(f"{file} was replaced while it was being read. Run the same command again.")
            yield Restoration(self.path, unpacked, manifest)
            (self.state / UNFINISHED).unlink()

    def _require_own(self, manifest: Manifest, file: Path) -> None:
        if manifest.kind != self.kind:
            raise UserError(f"{file} is the backup of {_OWNERS[manifest.kind]}. Use `surlon {manifest.kind} restore`.")
        if self.marks and self.marks.isdisjoint(manifest.marks):
            raise UserError(
                f"{file} is the backup of {manifest.name}, and {self.path} holds {_OWNERS[self.kind]} with other keys. "
                "Nothing was changed. Give that folder's own backup, or restore into a new folder."
            )

    def _require_folder(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give the backup first, and then the folder.")
        found = {path.name for path in self.path.iterdir()} - {"lost+found"} if self.path.exists() else set()
        settings = {f"{kind}.toml" for kind in _OWNERS}
        is_own = self.marks or found & {"state", f"{self.kind}.toml"}
        if found & settings - {f"{self.kind}.toml"} or (found and not is_own):
            raise UserError(f"{self.path} is in use, and not by {_OWNERS[self.kind]}. Restore into a new folder.")


@dataclass(frozen=True)
class Restoration:
    """A backup that has been checked and unpacked, and the folder that it is to mend."""

    path: Path
    unpacked: Path
    manifest: Manifest
    taken: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    set_aside: list[Path] = field(default_factory=list)

    def begin(self) -> None:
        """From now until the restore has finished, every other command refuses the folder."""
        (self.path / "state").chmod(0o700)
        write_atomically(self.path / "state" / UNFINISHED, "")

    def take(self, path: Path) -> None:
        """Put the backup's file in this place. What was there is kept under another name."""
        name, stamp = path.relative_to(self.path).as_posix(), f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}"
        # SQLite would apply a side file to whichever database has its name.
        for ending in ("", *_SIDE_FILES):
            if _size(old := path.with_name(path.name + ending)):
                self.set_aside.append(old.rename(path.with_name(f"{path.name}.damaged-{stamp}{ending}")))
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_durably(self.unpacked / name, path)
        self.taken.append(name)

    def fill_gaps(self, but: Collection[Path] = ()) -> None:
        """Take each file that is missing or damaged. One that has survived is at least as new as the backup's."""
        for name in self.manifest.files:
            if name in self.taken or (path := self.path / name) in but:
                continue
            if is_whole(path):
                self.kept.append(name)
            else:
                self.take(path)

    def summary(self) -> Iterator[str]:
        yield f"Restored {self.path} from the backup of {self.manifest.time[:19].replace('T', ' ')} UTC."
        if self.kept:
            yield (
                f"Files taken from it: {len(self.taken)}. Files that have survived in the folder, and were kept: "
                f"{len(self.kept)}. To get the backup's copy of one, move it away and restore again."
            )
        yield from (f"{path} was replaced. Delete it once you have looked into it." for path in self.set_aside)


def is_whole(path: Path) -> bool:
    """Whether the file is there, and can be read as what its name says."""
    if path.suffix == ".sqlite":
        return is_sound(path)
    parse = _PARSERS.get(path.suffix)
    try:
        if parse:
            parse(path.read_text("utf-8-sig"))
        return path.stat().st_size > 0 or not parse
    except (FileNotFoundError, ValueError):
        return False


def _size(path: Path) -> int:
    """0 for a file that a run has just deleted, as for a database that it has only begun to make."""
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _copied(path: Path, copy: Path) -> bool:
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        if path.suffix == ".sqlite":
            copy_database(path, copy)
            shutil.copymode(path, copy)
        else:
            shutil.copy(path, copy)
    except FileNotFoundError:
        return False
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.OperationalError) and path.exists():
            raise
        return False
    return is_whole(copy)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """A private folder under a fixed name, so that one which a kill left behind is cleared by the next try."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
