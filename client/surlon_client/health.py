"""`site health`: whether the node could answer for every study that it has approved.

No check changes a reply or the link, and none looks at the files that a private study was copied from.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path

from surlon.core.devices import resolve_device
from surlon.core.files import stamp
from surlon.service.health import Health, OpenDatabase, lack_of_room
from surlon.service.tls import CERTIFICATE_NOTICE, authority_expiry, expiry_warning
from surlon_client.data import ApprovedData
from surlon_client.folder import SiteFolder
from surlon_client.ledger import Ledger
from surlon_client.metrics import SiteMetrics
from surlon_client.notices import notices, unfinished
from surlon_client.offers import open_offers
from surlon_client.settings import DataSet
from surlon_client.snapshot import read_snapshot
from surlon_client.store import Approval, Store

CHECKS = ("link", "settings", "ledger", "database", "audit", "disk", "device", "data")
_EVERY = 2.0
_FILES_AT_ONCE = 256


class SiteChecks:
    """Run in the node's serving thread, between requests, so they contend for no lock and no random number."""

    def __init__(self, folder: SiteFolder, health: Health, metrics: SiteMetrics) -> None:
        self._folder, self._health, self._metrics = folder, health, metrics
        self._ledger, self._store = Ledger(folder.ledger), Store(folder.database)
        self._ledger_file, self._store_file = OpenDatabase(folder.ledger), OpenDatabase(folder.database)
        self._settings, self._federation = folder.settings(), folder.federation()
        self._name, self._devices, self._readings = self._settings.name, dict[str, str](), dict[str, _Reading]()
        self._approvals, self._unfinished = list[Approval](), list[Approval]()
        self._next = -math.inf

    def close(self) -> None:
        self._store.close()
        self._ledger.close()

    def run_if_due(self, certificate_expiry: datetime | None) -> None:
        if time.monotonic() >= self._next:
            self.run(certificate_expiry)

    def run(self, certificate_expiry: datetime | None = None) -> None:
        """`certificate_expiry` is that of the certificate that the coordinator last showed."""
        began, run = time.monotonic(), self._health.run
        run("settings", self._settings_faults)
        run("ledger", self._ledger_faults)
        run("database", self._database_faults)
        run("audit", self._audit_faults)
        run("disk", lambda: lack_of_room(self._folder.state, self._folder.results))
        run("device", self._device_faults)
        self._show_expiries(certificate_expiry)
        # With many studies the checks become rarer, and leave the node its time.
        self._next = began + max(_EVERY, min(50 * (time.monotonic() - began), 30))
        run("data", self._data_faults)

    def _show_expiries(self, certificate: datetime | None) -> None:
        self._metrics.show("authority_expiry_timestamp_seconds", authority_expiry(self._federation.ca).timestamp())
        ends = {approval.study: approval.expires.timestamp() for approval in self._unfinished if approval.expires}
        self._metrics.show_by_study("approval_expiry_timestamp_seconds", ends)
        warnings = list(notices(self._federation, self._unfinished))
        if certificate:
            self._metrics.show("certificate_expiry_timestamp_seconds", certificate.timestamp())
            remedy = "Ask the coordinator to renew it."
            warnings += expiry_warning("The coordinator's certificate", certificate, CERTIFICATE_NOTICE, remedy)
        self._health.warn(warnings)

    def _settings_faults(self) -> Iterator[str]:
        self._settings = self._folder.settings()
        if self._settings.name != self._name:
            yield f"{self._folder.settings_file} renames {self._name}. Put the name back."
        self._federation = self._folder.federation()

    def _ledger_faults(self) -> Iterator[str]:
        if faults := list(self._ledger_file.faults()):
            yield from faults
            return
        spent, left = self._ledger.spent(self._settings.policy), self._ledger.left(self._settings.policy)
        self._metrics.epsilon_spent.set(spent[0])
        self._metrics.epsilon_left.set(left[0])
        self._metrics.show("delta_spent", spent[1])
        self._metrics.show("delta_left", left[1])
        if self._ledger.unsettled_since():
            yield "Since a restore, the site does not know what it has spent. Run `surlon site settle`."

    def _database_faults(self) -> Iterator[str]:
        if faults := list(self._store_file.faults()):
            yield from faults
            return
        self._approvals = self._store.approvals()
        self._metrics.show("offers", len(open_offers(self._folder.path)))
        self._unfinished = unfinished(self._approvals, self._store.runs())
        current = [approval.study for approval in self._approvals if not approval.has_expired]
        self._metrics.show_by_study("study_warned", {study: bool(self._store.warnings(study)) for study in current})

    def _audit_faults(self) -> Iterator[str]:
        audit = self._folder.audit
        if audit.has_lost_its_end():
            yield f"{audit.path} has lost its last lines. Put the whole log back."
        audit.path.open("ab").close()
        if audit.anchor.exists():
            audit.anchor.open("r+b").close()

    def _device_faults(self) -> Iterator[str]:
        # What "auto" chose must go on working, because the loaded studies are on it.
        name = self._settings.device
        self._devices = {name: resolve_device(self._devices.get(name, name))}
        yield from ()

    def _data_faults(self) -> Iterator[str]:
        """One study is read at a time, so that requests get their turn in between."""
        readings, has_read = {}, False
        for approval in (approval for approval in self._approvals if not approval.has_expired):
            source = approval, self._settings.data.get(approval.data_set)
            reading = self._readings.get(approval.study)
            if reading is None or reading.source != source or reading.is_due():
                if has_read:
                    self._next = -math.inf
                else:
                    reading, has_read = _read(self._folder, *source), True
            if reading:
                readings[approval.study] = reading
            study = f"Study {approval.settings['name']!r} ({approval.study[:12]})"
            if reading is None:
                yield "The approved data are being read."
            elif reading.fault:
                yield f"{study} cannot be answered: {reading.fault}"
        self._readings = readings


@dataclass
class _Reading:
    """How an approval's records were found, and the stamps that the files then had. The records are not kept."""

    source: tuple[Approval, DataSet | None]
    fault: str | None
    tables: list[tuple[Path, object]]
    scans: deque[tuple[Path, object]]
    not_before: float
    not_after: float
    """A stamp does not show a change deep inside a folder, or a failing disk."""
    has_changed: bool = False

    def is_due(self) -> bool:
        self.scans.rotate(_FILES_AT_ONCE)
        files = *self.tables, *islice(self.scans, _FILES_AT_ONCE)
        self.has_changed |= any(stamp(path) != seen for path, seen in files)
        return time.monotonic() >= (self.not_before if self.has_changed else self.not_after)


def _read(folder: SiteFolder, approval: Approval, data_set: DataSet | None) -> _Reading:
    began, copy, scans, fault = time.monotonic(), folder.snapshot(approval.study), list[Path](), None
    own_files = data_set.files if data_set else []
    files = [copy, *copy.glob("*")] if approval.is_private else own_files
    tables: list[tuple[Path, object]] = [(path, stamp(path)) for path in files]
    try:
        study = approval.approved_study()
        if data_set is None:
            fault = f"site.toml no longer has the data set '{approval.data_set}'."
        elif approval.is_private:
            read_snapshot(copy, approval.data)
        else:
            scans = ApprovedData(approval.as_it_was_read(study), data_set, approval.data).scan_files
    except Exception as error:
        fault = f"{str(error).rstrip('.')}. If the study is over, withdraw it."
    now = time.monotonic()
    pause = max(10, 100 * (now - began)) if fault else max(600, 1000 * (now - began))
    stamps = deque[tuple[Path, object]]((path, stamp(path)) for path in scans)
    return _Reading((approval, data_set), fault, tables, stamps, now + min(10 * (now - began), 60), now + pause)
