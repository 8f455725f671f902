"""The journal: the operator's decisions, kept beside the backup, for the day when the site's folder is lost.

A private study can spend only once it is approved, and it is approved only once that is in the journal. So a backup
and its journal bound what has been spent, and the node itself never needs the backups' disk.

An old copy of a journal would hide approvals. So the seal, a second file, holds the journal's inode and the time of its
last change, which no copy shares. A journal without its seal proves nothing.
"""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field

from surlon.core.errors import UserError
from surlon.core.files import locked, stamp
from surlon.core.settings import Section
from surlon.service.backups import is_whole
from surlon.service.documents import Document
from surlon_client.audit import Entry, entries_in
from surlon_client.exclusions import Exclusions
from surlon_client.folder import SiteFolder

PLACES = "journals.json"
_DECISIONS = ("approved", "withdrawn", "charged", "settled", "excluded", "joined", "left", "keys renewed")


class Journal(Document):
    max_bytes: ClassVar[int] = 2 * Exclusions.max_bytes

    entries: tuple[Entry, ...] = ()
    """As the audit log has them."""
    exclusions: Exclusions = Field(default_factory=Exclusions)


class _Seal(Document):
    stamp: tuple[int, ...]


class Place(Section):
    name: Annotated[str, Field(pattern="^journal-[0-9a-f]{16}$")]
    """Random, so that a journal vouches only for the backups that were made while it was kept."""
    folder: Path
    disk: tuple[int, int]
    """Tells the folder from an empty mount point, and from another disk in its place."""

    @classmethod
    def at(cls, folder: Path, name: str) -> Self:
        return cls(name=name, folder=folder.resolve(), disk=(os.statvfs(folder).f_fsid, folder.stat().st_ino))

    @property
    def file(self) -> Path:
        return self.folder / f"{self.name}.json"

    def read(self) -> Journal | None:
        """None unless this is the very file that the site last wrote."""
        with suppress(UserError):
            if _Seal.read(self.file.with_suffix(".seal")).stamp == stamp(self.file):
                return Journal.read(self.file)
        return None

    def write(self, journal: Journal) -> None:
        journal.write(self.file, private=True)
        _Seal(stamp=stamp(self.file)).write(self.file.with_suffix(".seal"), private=True)

    def remove(self) -> None:
        """Raises `OSError` unless it is certain that no restore can find the journal with its seal."""
        if self.read() is None and self.at(self.folder, self.name).disk != self.disk:
            raise OSError(0, "another folder is in its place")
        self.file.unlink(missing_ok=True)
        self.file.with_suffix(".seal").unlink(missing_ok=True)


class _Places(Document):
    places: tuple[Place, ...] = ()


def update_journal(folder: SiteFolder, *, done: bool = False) -> None:
    """Bring the journal up to date, if the site keeps one. Raises `UserError` if it is out of reach.

    `done` says that the decision holds already, as a withdrawal does, which nothing may delay.
    """
    failures = []
    with _places(folder) as places:
        for place in list(places):
            try:
                if not _updated(folder, place):
                    place.remove()
                    places.remove(place)
            except OSError as error:
                failures.append(f"{place.file} is out of reach ({error.strerror})")
    if failures:
        outcome, then = ("That is done here", "make a backup") if done else ("Nothing was changed", "try again")
        raise UserError(
            f"{outcome}. The journal {failures[0]}. It tells a restore about decisions made after a backup, so it must "
            f"stay up to date. Mount its disk, and {then}. If it is gone for good, run `surlon site backup "
            f"{folder.path} FILE --no-journal` once."
        )


def begin_journal(folder: SiteFolder, beside: Path) -> None:
    """Keep a journal in the folder of this backup. One that is there already goes on."""
    with _places(folder) as places:
        if not any(place.folder == beside.parent.resolve() and _updated(folder, place) for place in places):
            places.append(place := Place.at(beside.parent, f"journal-{secrets.token_hex(8)}"))
            place.write(_joined(Journal(), folder))


def end_journals(folder: SiteFolder, *, but_beside: Path | None) -> list[Path]:
    """Remove the journals, and return those out of reach. They are given up only if none at all is to be kept."""
    unreached = []
    with _places(folder) as places:
        for place in list(places):
            if but_beside and place.folder == but_beside.parent.resolve() and place.read() is not None:
                continue
            try:
                place.remove()
            except OSError:
                unreached.append(place.file)
                if but_beside:
                    continue
            places.remove(place)
    return unreached


def journals_of(folder: SiteFolder) -> list[Journal]:
    """Those that are within reach."""
    return [journal for place in _read(folder) if (journal := place.read()) is not None]


def find_journal(backup: SiteFolder, file: Path) -> tuple[Place, Journal] | None:
    """The journal of an unpacked backup: where it was kept, or beside `file` if its disk is now mounted elsewhere."""
    for kept in _read(backup):
        for place in (kept, Place.at(file.parent, kept.name)):
            if (journal := place.read()) is not None:
                return Place.at(place.folder, place.name), journal
    return None


def go_on_with(folder: SiteFolder, found: Place | None) -> None:
    """A restored site keeps the journal that was found, and any that its folder still lists."""
    if not is_whole(folder.state / PLACES):
        (folder.state / PLACES).unlink(missing_ok=True)
    if found:
        with _places(folder) as places:
            places[:] = [*(other for other in places if other.name != found.name), found]


def in_order(*sources: Iterable[Entry]) -> list[Entry]:
    """The entries of several records of one site, each once."""
    entries = {(entry["time"], entry["previous"]): entry for source in sources for entry in source}
    return [entries[key] for key in sorted(entries)]


def _updated(folder: SiteFolder, place: Place) -> bool:
    if (journal := place.read()) is not None:
        place.write(_joined(journal, folder))
    return journal is not None


def _joined(journal: Journal, folder: SiteFolder) -> Journal:
    decisions = (entry for entry in entries_in(folder.audit.path) if entry["event"] in _DECISIONS)
    exclusions = journal.exclusions.merged(Exclusions.at(folder.exclusions))
    return Journal(entries=tuple(in_order(journal.entries, decisions)), exclusions=exclusions)


def _read(folder: SiteFolder) -> tuple[Place, ...]:
    return _Places.read(folder.state / PLACES).places if (folder.state / PLACES).exists() else ()


@contextmanager
def _places(folder: SiteFolder) -> Iterator[list[Place]]:
    with locked(folder.state / "journal.lock"):
        places = list(before := _read(folder))
        yield places
        if tuple(places) != before:
            _Places(places=tuple(places)).write(folder.state / PLACES, private=True)
