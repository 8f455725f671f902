"""The list of patients who have withdrawn, and of those who are set aside to hide that. It only ever grows."""

import secrets
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from hashlib import blake2b
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.settings import Section
from surlon.data.cohort.ids import bare, id_keys
from surlon.service.documents import Document
from surlon_client import term

FILE = Path("state", "excluded.json")
"""Within a site's folder."""
Hashes = NDArray[np.uint64]


def names_of(ids: Iterable[str]) -> Hashes:
    """A hash of each id that is the same however it is spelled: 7, 007 and sub-007 have one name."""
    return id_keys(bare(patient.strip().lower().removeprefix("sub-")).encode() for patient in ids)


def tags_of(hashes: Hashes, secret: str) -> tuple[str, ...]:
    """Without the secret, which stays in the list, a tag cannot be tested against an id."""
    key = bytes.fromhex(secret)
    return tuple(blake2b(each.to_bytes(8), key=key, digest_size=12).hexdigest() for each in hashes.tolist())


class Copy(Section):
    """The hashes of a private study's records, as they were approved and without the patients."""

    study: str
    approved: str
    remaining: str


class Exclusion(Section):
    """One use of `site exclude`. Every patient in it is a tag."""

    id: str
    time: datetime
    secret: str
    data_set: str | None
    """None for every data set, present and future."""
    names: tuple[str, ...]
    keys: tuple[str, ...]
    """Of their `Records.keys`, which is all that copies and fingerprints know of them."""
    cover: tuple[str, ...] = ()
    """The patients whom exact studies set aside from now on."""
    returned: tuple[str, ...] = ()
    """Those of an earlier cover who take part again."""
    retired_seeds: tuple[int, ...] = ()
    """No exact study may deal its test sets by these again."""
    covered: bool = True
    """False if exact runs had summed the patients, and the site had too few others like them."""
    copies: tuple[Copy, ...] = ()


class Exclusions(Document):
    max_bytes: ClassVar[int] = 2**30
    """A national list of those who have opted out can hold millions."""

    entries: tuple[Exclusion, ...] = ()

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls.read(path) if path.exists() else cls()

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(entry.id for entry in self.entries)

    @property
    def retired_seeds(self) -> set[int]:
        return {seed for entry in self.entries for seed in entry.retired_seeds}

    def merged(self, other: Self) -> Self:
        entries = {entry.id: entry for entry in (*self.entries, *other.entries)}
        return type(self)(entries=tuple(sorted(entries.values(), key=lambda entry: entry.time)))

    def of(self, data_set: str) -> Self:
        return type(self)(entries=tuple(entry for entry in self.entries if entry.data_set in (None, data_set)))

    def only(self, ids: Collection[str]) -> Self:
        return type(self)(entries=tuple(entry for entry in self.entries if entry.id in ids))

    def secret(self) -> str:
        """For a new entry. Each further secret costs one more hash of every patient."""
        return self.entries[0].secret if self.entries else secrets.token_hex(16)

    def lists(self, part: Literal["names", "keys", "cover", "returned"], hashes: Hashes) -> NDArray[np.bool_]:
        """For each hash, whether that part of any entry has it."""
        found = np.zeros(len(hashes), bool)
        for secret in {entry.secret for entry in self.entries}:
            if tags := {tag for entry in self.entries if entry.secret == secret for tag in getattr(entry, part)}:
                found |= np.array([tag in tags for tag in tags_of(hashes, secret)], bool)
        return found

    def set_aside(self, names: Hashes) -> NDArray[np.bool_]:
        return self.lists("cover", names) & ~self.lists("returned", names)

    def copies_holding(self, remaining: str) -> list[Copy]:
        return [copy for entry in self.entries for copy in entry.copies if copy.remaining == remaining]

    def in_words(self) -> Iterator[str]:
        if self.entries:
            withdrawn = {tag for entry in self.entries for tag in entry.names}
            aside = {tag for entry in self.entries for tag in entry.cover}
            aside -= withdrawn.union(*(entry.returned for entry in self.entries))
            yield (
                f"Patients who have withdrawn: {len(withdrawn)}, the last on {term.shown(self.entries[-1].time)}. "
                f"Others whom studies without epsilon set aside to hide them: {len(aside)}"
            )
        if seeds := self.retired_seeds:
            yield f"Seeds that a study without epsilon cannot use here: {', '.join(map(str, sorted(seeds)))}"
