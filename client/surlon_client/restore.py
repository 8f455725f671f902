"""`site restore`: mend a site's folder from a backup, and go back in nothing that must only go forward.

Three records can know what happened after the backup: the folder's ledger, its audit log, and the journal. Each step
only adds to what the site knows, and the ledger is placed first, so a restore that is killed can be run again.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from surlon.core.errors import UserError
from surlon.service.backups import Restoration
from surlon.service.database import is_sound
from surlon_client.audit import AuditLog, Entry, entries_in, line_hash
from surlon_client.backup import needed_in, owner_of
from surlon_client.epoch import begin_epoch
from surlon_client.folder import SiteFolder
from surlon_client.journal import PLACES, Journal, find_journal, go_on_with, in_order
from surlon_client.ledger import Ledger
from surlon_client.settling import doubts, end_approvals, last_decisions
from surlon_client.spending import Cost, spending_in, spending_of
from surlon_client.store import Approval, Store


def restore_site(file: Path | str, path: Path | str) -> str:
    """Make a site's folder from a backup, or mend one. Whatever has survived in the folder is kept.

    No budget comes back, and no mask is used twice. The node must not be running.

    Args:
        file: What `back_up_site` wrote.
        path: The site's folder, or a new one.

    Returns:
        The text that `surlon site restore` prints, with anything that the operator still has to do.

    Example:
        >>> from surlon_client import back_up_site, init_site
        >>> Path("visits.csv").touch()
        >>> site = init_site("site", "St Mary", "visits.csv")
        >>> _ = back_up_site("site", "site.backup")
        >>> print(restore_site("site.backup", "restored"))  # doctest: +ELLIPSIS
        Restored restored from the backup of ...
    """
    folder, file = SiteFolder(path), Path(file)
    with owner_of(folder).restoring(file, needed_in(folder)) as restoration:
        backup = SiteFolder(restoration.unpacked)
        # What this release cannot read is refused before anything changes.
        backup.member(), Ledger(backup.ledger).close(), Store(backup.database).close()
        place, journal = find_journal(backup, file) or (None, None)
        known, head = list(entries_in(backup.audit.path)), backup.audit.verify().head
        entries = in_order(known, entries_in(folder.audit.path), journal.entries if journal else ())
        later = [entry for entry in entries if entry not in known]
        log_survives = _holds(folder.audit, head)

        restoration.begin()
        begin_epoch(folder)
        go_on_with(folder, place)
        state = _restore_ledger(restoration, folder, entries, later, journal, log_survives)
        if not log_survives:
            # An anchor that has survived stays, and shows that the backup's log lacks lines.
            if not folder.audit.anchor.exists():
                restoration.take(folder.audit.anchor)
            restoration.take(folder.audit.path)
        ended = _restore_approvals(restoration, folder, entries, later)
        memberships = [entry["event"] for entry in entries if entry["event"] in ("joined", "left")]
        given_up = [folder.federation_file] if memberships[-1:] == ["left"] else []
        restoration.fill_gaps(but=[folder.state / PLACES, folder.audit.anchor, *given_up])
        folder.results.mkdir(mode=0o700, exist_ok=True)
        todo = [*_restore_copies(folder, entries), *_outdated(restoration, folder, later)]
        time = restoration.manifest.time
        folder.audit.append("restored", backup_time=time, backup_head=head, ledger=state, ended=ended)
    if not (log_survives or journal):
        todo.append(
            "No record of later decisions was found. Before you start the node, withdraw again each study, and exclude "
            "again each patient, that was withdrawn or excluded after the backup."
        )
    return "\n".join([*restoration.summary(), *doubts(folder), *todo])


def _outdated(restoration: Restoration, folder: SiteFolder, later: Sequence[Entry]) -> Iterator[str]:
    events, taken = {entry["event"] for entry in later}, {folder.path / name for name in restoration.taken}
    if "keys renewed" in events and folder.keys_file in taken:
        yield (
            "The site renewed its keys after the backup, which has only the earlier ones. If the coordinator has "
            "enrolled the new ones, restore a later backup into a new folder."
        )
    if "joined" in events and folder.federation_file in taken:
        yield "The site joined again after the backup. Run `surlon site join` with the latest federation.json."


def _holds(log: AuditLog, head: str) -> bool:
    if not log.path.is_file():
        return False
    with log.path.open("rb") as lines:
        return any(line_hash(line) == head for line in lines)


def _restore_ledger(
    restoration: Restoration,
    folder: SiteFolder,
    entries: Sequence[Entry],
    later: Sequence[Entry],
    journal: Journal | None,
    log_survives: bool,
) -> str:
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
    if {each.study for each in _approvals(backup.database) if each.is_private} - {cost.study for cost in costs}:
        return None
    return sorted(costs, key=lambda cost: -(cost.worst_epsilon or cost.epsilon))


def _approvals(database: Path, *, ended_too: bool = False) -> list[Approval]:
    with closing(Store(database)) as store:
        return store.approvals(ended_too=ended_too)


def _restore_approvals(
    restoration: Restoration, folder: SiteFolder, entries: Sequence[Entry], later: Sequence[Entry]
) -> list[str]:
    """Returns the studies that were ended, because a later decision on them is known."""
    backup = SiteFolder(restoration.unpacked)
    saved = [each.study for each in _approvals(backup.database, ended_too=True)]
    # A site that has lost this database begins a new one, which is sound and has none of the history.
    history = (
        [each.study for each in _approvals(folder.database, ended_too=True)] if is_sound(folder.database) else None
    )
    survives = history is not None and history[: len(saved)] == saved
    over = {study for study, entry in last_decisions(entries).items() if entry["event"] == "withdrawn"}
    if survives:
        return end_approvals(folder, over)
    ended = end_approvals(backup, over | set(last_decisions(later)))
    restoration.take(folder.database)
    return ended


def _restore_copies(folder: SiteFolder, entries: Sequence[Entry]) -> Iterator[str]:
    """Make each private study's copy of the records again, and say which studies must be approved again."""
    approvals = {each.study: each for each in _approvals(folder.database)}
    for copy in folder.snapshot("").glob("*"):
        if copy.name not in approvals:
            shutil.rmtree(copy)
    for study, entry in last_decisions(entries).items():
        if entry["event"] == "approved" and study not in approvals:
            yield f"The study {entry['name']!r} ({study[:12]}) was approved after the backup, and no longer is."
    for study, approval in approvals.items():
        if approval.is_private and not folder.snapshot(study).exists() and not _rebuild_copy(folder, approval):
            yield (
                f"The private study {approval.settings['name']!r} ({study[:12]}) needs the export that it was approved "
                f"on. Put that back as the data set {approval.data_set!r}, and restore again."
            )


def _rebuild_copy(folder: SiteFolder, approval: Approval) -> bool:
    from surlon_client.data import data_hash, read_data
    from surlon_client.hospital import _approved_study
    from surlon_client.snapshot import write_snapshot

    try:
        study = approval.as_it_was_read(_approved_study(approval))
        records, _ = read_data(study, folder.settings().data[approval.data_set])
    except (UserError, KeyError):
        return False
    if is_same := data_hash(records) == approval.data:
        write_snapshot(records, folder.snapshot(approval.study))
    return is_same
