"""Noticing that a site's folder has lost what must only grow: its exclusions, its decisions or its approvals."""

from contextlib import closing
from pathlib import Path

from surlon.core.errors import UserError
from surlon.service.archive import read_manifest
from surlon.service.backups import is_whole
from surlon_client.audit import Entry, entries_in
from surlon_client.folder import SiteFolder
from surlon_client.journal import Journal, journals_of
from surlon_client.store import Store


def require_intact(folder: SiteFolder) -> None:
    """Refuse a folder that would bring back a withdrawn patient, or spend a budget twice."""
    require_exclusions(folder)
    for journal in journals_of(folder):
        _require_not_rolled_back(folder, journal)


def require_exclusions(folder: SiteFolder) -> None:
    if is_whole(folder.exclusions):
        return
    if folder.exclusions.exists() or any(entry["event"] == "excluded" for entry in entries_in(folder.audit.path)):
        raise UserError(
            f"{folder.exclusions} is missing or damaged, and it lists the patients who have withdrawn. Bring it back "
            'with `surlon site restore`. If you have no backup, write {"version": 1} into that file, and exclude each '
            "of those patients again."
        )


def _require_not_rolled_back(folder: SiteFolder, journal: Journal) -> None:
    """A folder that was put back agrees with itself, so only the journal can show it. A restore catches up."""
    own = list(entries_in(folder.audit.path))
    restored = max((entry["time"] for entry in own if entry["event"] == "restored"), default="")
    lacking = any(entry["time"] > restored and entry not in own for entry in journal.entries)
    if own and lacking and folder.audit.verify().broken_at is None:
        raise UserError(
            f"{folder.path} is older than its journal, as if it had been put back from a copy or a snapshot. It may "
            "not know what has been spent, or who has withdrawn. Run `surlon site restore` with the latest backup."
        )


def require_no_loss(folder: SiteFolder, backup: Path) -> None:
    """Refuse to replace a backup that knows more than the folder does."""
    if not (backup.exists() and backup.stat().st_size):
        return
    time, entries = read_manifest(backup).time, list(entries_in(folder.audit.path))
    if not any(entry["event"] == "backup" and entry["began"] == time for entry in entries):
        lost = f"{folder.audit.path} has lost lines"
    elif any(entry["event"] == "approved" for entry in _since_restore(entries)) and not _has_approvals(folder):
        lost = f"{folder.database} is missing or damaged"
    else:
        return
    raise UserError(
        f"{lost}, so no backup was made, and {backup} stays. `surlon site restore` mends the folder. To back it up as "
        "it is, choose another name."
    )


def _since_restore(entries: list[Entry]) -> list[Entry]:
    return entries[max((at for at, entry in enumerate(entries) if entry["event"] == "restored"), default=0) :]


def _has_approvals(folder: SiteFolder) -> bool:
    if not is_whole(folder.database):
        return False
    with closing(Store(folder.database)) as store:
        return bool(store.approvals(ended_too=True))
