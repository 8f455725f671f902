"""Whom a site has read and summed, as hashes in site.sqlite. A withdrawal finds in it all that holds a patient."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from surlon.core.bundle import Bundle
from surlon.data.cohort.fingerprint import Fingerprint
from surlon.data.cohort.ids import id_keys
from surlon.data.scans.cache import file_tag
from surlon_client.cover import Grouping
from surlon_client.exclusions import Exclusions, Hashes, names_of

if TYPE_CHECKING:
    from surlon.data.cohort.reading import Reading

TABLES = (
    """CREATE TABLE IF NOT EXISTS patients (  -- everyone who was in a data set at an approval, and their scans' files
    data_set TEXT NOT NULL,
    name INTEGER NOT NULL,
    key INTEGER NOT NULL,
    file TEXT NOT NULL,
    PRIMARY KEY (data_set, name, key, file)
) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS cohorts (  -- each different fingerprint and grouping, once
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,  -- of what was first stored
    kind TEXT NOT NULL,
    data_set TEXT NOT NULL,
    summed INTEGER NOT NULL,
    description TEXT NOT NULL,
    arrays BLOB NOT NULL
)""",
    """CREATE TABLE IF NOT EXISTS fingerprints (  -- of each exact run's patients
    run TEXT PRIMARY KEY,
    sites TEXT NOT NULL,
    cohort INTEGER NOT NULL REFERENCES cohorts
) WITHOUT ROWID""",
)


class Register:
    """It begins and ends no transaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def note_patients(self, data_set: str, reading: "Reading") -> None:
        if not reading.all_visits.data.patient:
            return
        scans = reading.scans.files if reading.scans else ()
        rows = [(patient, "") for patient in (*reading.records.patients, *reading.records.left_out.patients)]
        rows += [(reading.all_visits.ids[visit.patient], file_tag(path)) for visit in scans for path in visit.paths]
        names, keys = names_of(row[0] for row in rows), id_keys(row[0].encode() for row in rows)
        self._database.executemany(
            "INSERT OR IGNORE INTO patients VALUES (?, ?, ?, ?)",
            sorted(zip([data_set] * len(rows), _signed(names), _signed(keys), (row[1] for row in rows), strict=True)),
        )

    def patients(self, data_set: str) -> tuple[Hashes, Hashes]:
        """Their names and their keys."""
        rows = self._database.execute("SELECT DISTINCT name, key FROM patients WHERE data_set = ?", (data_set,))
        names, keys = np.array(rows.fetchall(), np.int64).reshape(-1, 2).view(np.uint64).T
        return names, keys

    def files(self) -> set[str]:
        return {file for (file,) in self._database.execute("SELECT DISTINCT file FROM patients WHERE file != ''")}

    def note(self, data_set: str, cohort: Fingerprint | Grouping, *, summed: bool = False) -> int:
        """Its number, which an equal one shares."""
        description, arrays = cohort.pack()
        digest = hashlib.sha256(json.dumps([data_set, description]).encode() + arrays).hexdigest()
        self._database.execute(
            "INSERT INTO cohorts VALUES (NULL, ?, ?, ?, 0, ?, ?) ON CONFLICT DO NOTHING",
            (digest, type(cohort).__name__, data_set, description, arrays),
        )
        (number,) = self._database.execute("SELECT id FROM cohorts WHERE digest = ?", (digest,)).fetchone()
        if summed:
            self.mark_summed(number)
        return int(number)

    def mark_summed(self, number: int | None) -> None:
        self._database.execute("UPDATE cohorts SET summed = 1 WHERE id = ? AND NOT summed", (number,))

    def summed_groupings(self) -> list[tuple[str, Grouping]]:
        """Each with its data set."""
        query = "SELECT data_set, description, arrays FROM cohorts WHERE kind = 'Grouping' AND summed"
        return [(data_set, Grouping.unpack(*packed)) for data_set, *packed in self._database.execute(query)]

    def fingerprint(self, number: int) -> Fingerprint:
        return Fingerprint.unpack(*self._packed(number))

    def fingerprinted_keys(self, data_set: str) -> Iterator[Hashes]:
        query = "SELECT description, arrays FROM cohorts WHERE kind = 'Fingerprint' AND data_set = ?"
        return (Fingerprint.unpack(*packed).patients for packed in self._database.execute(query, (data_set,)))

    def forget(self, exclusions: Exclusions) -> None:
        for (data_set,) in self._database.execute("SELECT DISTINCT data_set FROM patients").fetchall():
            names, _ = self.patients(data_set)
            gone = _signed(names[exclusions.of(data_set).lists("names", names)])
            self._database.executemany(
                "DELETE FROM patients WHERE data_set = ? AND name = ?", [(data_set, name) for name in gone]
            )
        for number, kind, data_set in self._database.execute("SELECT id, kind, data_set FROM cohorts").fetchall():
            if (rest := _without(kind, self._packed(number), exclusions.of(data_set))) is not None:
                update = "UPDATE cohorts SET description = ?, arrays = ? WHERE id = ?"
                self._database.execute(update, (*rest.pack(), number))

    def _packed(self, number: int) -> tuple[str, bytes]:
        query = "SELECT description, arrays FROM cohorts WHERE id = ?"
        description, arrays = self._database.execute(query, (number,)).fetchone()
        return description, arrays


def _without(kind: str, packed: tuple[str, bytes], exclusions: Exclusions) -> Bundle | None:
    """None if it holds nobody who has withdrawn."""
    if kind == Grouping.__name__:
        grouping = Grouping.unpack(*packed)
        return grouping.take(~gone) if (gone := exclusions.lists("names", grouping.names)).any() else None
    fingerprint = Fingerprint.unpack(*packed)
    return fingerprint.forgetting(gone) if (gone := exclusions.lists("keys", fingerprint.patients)).any() else None


def _signed(hashes: Hashes) -> list[int]:
    """As SQLite holds integers."""
    return [int(each) for each in hashes.view(np.int64).tolist()]
