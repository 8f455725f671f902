"""The ledger after a restore: exact where the folder still knows what was spent, and otherwise on the safe side."""

from collections.abc import Sequence
from contextlib import closing

from surlon.service.backups import Restoration
from surlon.service.database import is_sound
from surlon_client.audit import Entry, entries_in
from surlon_client.folder import SiteFolder
from surlon_client.journal import Journal
from surlon_client.ledger import Ledger
from surlon_client.settling import last_decisions
from surlon_client.spending import Cost, spending_in, spending_of
from surlon_client.store import Store


def restore_ledger(
    restoration: Restoration,
    folder: SiteFolder,
    entries: Sequence[Entry],
    later: Sequence[Entry],
    journal: Journal | None,
    log_survives: bool,
) -> str:
    """`entries` is all that is on record, and `later` what the backup lacks. Returns how sure the ledger now is."""
    backup, survives = SiteFolder(restoration.unpacked), is_sound(folder.ledger)
    log = folder.audit.verify()
    is_intact = log.entries > 0 and log.broken_at is None
    with closing(Ledger(backup.ledger)) as saved:
        answered = {charge.study: charge.answered for charge in saved.charges() if charge.planned}
    with closing(Ledger(folder.ledger if survives else backup.ledger)) as ledger:
        held = {charge.study: charge.answered for charge in ledger.charges()}
        is_current = survives and all(held.get(study, -1) >= count for study, count in answered.items())
        if is_intact:
            # A folder that is itself an old copy has an intact log too, but not the latest lines.
            last = max(entry["time"] for entry in entries_in(folder.audit.path))
            is_current = log_survives and all(cost.time <= last for cost in _private_approvals(later))
        if not is_current:
            open_since = _open_since(backup, later)
            if journal is None or open_since is None:
                ledger.unsettle(restoration.manifest.time)
            else:
                ledger.presume(open_since)
        if survives:
            ledger.take_in(backup.ledger)
        for spending in (spending_of(entries), spending_in(backup.audit.path), spending_in(folder.audit.path)):
            ledger.catch_up(spending)
        state = "unsettled" if ledger.unsettled_since() else "presumed" if ledger.is_in_doubt() else "whole"
    if not survives:
        restoration.take(folder.ledger)
    return state


def _private_approvals(entries: Sequence[Entry]) -> list[Cost]:
    return [Cost.of(entry) for entry in entries if entry["event"] == "approved" and "epsilon" in entry]


def _open_since(backup: SiteFolder, later: Sequence[Entry]) -> list[Cost] | None:
    """The private studies that could spend after the backup, the dearest terms first. None if one is not on record."""
    costs = _private_approvals([*last_decisions(entries_in(backup.audit.path)).values(), *later])
    with closing(Store(backup.database)) as store:
        if {each.study for each in store.approvals() if each.is_private} - {cost.study for cost in costs}:
            return None
    return sorted(costs, key=lambda cost: -(cost.worst_epsilon or cost.epsilon))
