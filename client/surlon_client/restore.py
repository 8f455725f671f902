"""`site restore`: mend a site's folder from a backup, and go back in nothing that must only go forward.

Three records can know what happened after the backup: the folder's ledger, its audit log, and the journal. Each step
only adds to what the site knows, and the ledger is placed first, so a restore that is killed can be run again.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import reduce
from pathlib import Path

from surlon.protocol.codes import Refusal
from surlon.service.backups import Restoration, is_whole
from surlon.service.database import is_sound
from surlon_client.audit import AuditLog, Entry, entries_in, line_hash
from surlon_client.backup import needed_in, owner_of
from surlon_client.epoch import begin_epoch
from surlon_client.erasure import apply_exclusions, drop_unused_copies, rebuild_copy
from surlon_client.exclusions import Exclusions
from surlon_client.folder import SiteFolder
from surlon_client.journal import PLACES, Journal, find_journal, go_on_with, in_order
from surlon_client.ledger import Ledger
from surlon_client.restored_budget import restore_ledger
from surlon_client.settling import doubts, end_approvals, last_decisions, unlisted_exclusions, withdrawn_studies
from surlon_client.snapshot import read_snapshot
from surlon_client.store import Approval, Store


def restore_site(file: Path | str, path: Path | str) -> str:
    """Make a site's folder from a backup, or mend one. Whatever has survived in the folder is kept.

    No budget comes back, and no mask is used twice. The node must not be running.

    Args:
        file: What `back_up_site` wrote.
        path: The site's folder, or a new one.

    Returns:
        The text that `surlon site restore` prints, with anything that the operator still has to do.

    Examples:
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
        backup.member()
        Ledger(backup.ledger).close()
        before = {each.study for each in _approvals(backup.database)}
        place, journal = find_journal(backup, file) or (None, None)
        known, head = list(entries_in(backup.audit.path)), backup.audit.verify().head
        entries = in_order(known, entries_in(folder.audit.path), journal.entries if journal else ())
        later = [entry for entry in entries if entry not in known]
        log_survives = _holds(folder.audit, head)

        restoration.begin()
        begin_epoch(folder)
        go_on_with(folder, place)
        state = restore_ledger(restoration, folder, entries, later, journal, log_survives)
        if not log_survives:
            # An anchor that has survived stays, and shows that the backup's log lacks lines.
            if not folder.audit.anchor.exists():
                restoration.take(folder.audit.anchor)
            restoration.take(folder.audit.path)
        _restore_approvals(restoration, folder, entries, later)
        unlisted = _restore_exclusions(restoration, folder, later, journal)
        memberships = [entry["event"] for entry in entries if entry["event"] in ("joined", "left")]
        given_up = [folder.federation_file] if memberships[-1:] == ["left"] else []
        restoration.fill_gaps(but=[folder.state / PLACES, folder.audit.anchor, *given_up])
        folder.results.mkdir(mode=0o700, exist_ok=True)
        todo = [*_restore_copies(folder), *_outdated(restoration, folder, later, unlisted)]
        apply_exclusions(folder)
        time, ended = restoration.manifest.time, sorted(before - {each.study for each in _approvals(folder.database)})
        folder.audit.append("restored", backup_time=time, backup_head=head, ledger=state, ended=ended)
    if not (log_survives or journal):
        todo.append(
            "No record of later decisions was found. Before you start the node, withdraw again each study, and exclude "
            "again each patient, that was withdrawn or excluded after the backup."
        )
    return "\n".join([*restoration.summary(), *doubts(folder), *todo])


def _outdated(
    restoration: Restoration, folder: SiteFolder, later: Sequence[Entry], unlisted: list[str]
) -> Iterator[str]:
    """What was decided after the backup, and cannot be brought back."""
    if unlisted:
        yield (
            f"The exclusions of {', '.join(unlisted)} are lost, so every study has been withdrawn. Exclude those "
            "patients again, and then approve the studies again."
        )
    in_force = {approval.study for approval in _approvals(folder.database)}
    for study, entry in last_decisions(later).items():
        if entry["event"] == "approved" and study not in in_force:
            lost = f"The study {entry['name']!r} ({study[:12]}) was approved after the backup, and no longer is."
            yield lost + " Approve it again before you exclude a patient, so that the site can hide the change." * (
                "epsilon" not in entry
            )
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


def _approvals(database: Path, *, ended_too: bool = False) -> list[Approval]:
    with closing(Store(database)) as store:
        return store.approvals(ended_too=ended_too)


def _restore_approvals(
    restoration: Restoration, folder: SiteFolder, entries: Sequence[Entry], later: Sequence[Entry]
) -> None:
    """An approval ends if a later decision on its study is known."""
    backup = SiteFolder(restoration.unpacked)
    saved = [each.study for each in _approvals(backup.database, ended_too=True)]
    # A site that has lost this database begins a new one, which is sound and has none of the history.
    history = (
        [each.study for each in _approvals(folder.database, ended_too=True)] if is_sound(folder.database) else None
    )
    survives = history is not None and history[: len(saved)] == saved
    over = withdrawn_studies(entries)
    if survives:
        _presume_summed(folder)
        end_approvals(folder, over)
    else:
        _presume_summed(backup)
        end_approvals(backup, over | set(last_decisions(later)))
        restoration.take(folder.database)


def _presume_summed(folder: SiteFolder) -> None:
    with closing(Store(folder.database)) as store:
        store.presume_summed()


def _restore_exclusions(
    restoration: Restoration, folder: SiteFolder, later: Sequence[Entry], journal: Journal | None
) -> list[str]:
    """Returns the times of exclusions that are on record, and in no list that has survived."""
    survives = is_whole(folder.exclusions)
    lists = [Exclusions.at(SiteFolder(restoration.unpacked).exclusions), (journal or Journal()).exclusions]
    merged = reduce(Exclusions.merged, lists, Exclusions.at(folder.exclusions) if survives else Exclusions())
    if unlisted := [] if survives else unlisted_exclusions(merged, later):
        # Before the list is written: a restore that is run again would take that list for a survivor.
        end_approvals(folder, [approval.study for approval in _approvals(folder.database)])
    if merged.entries or unlisted or folder.exclusions.exists():
        merged.write(folder.exclusions, private=True)
    return unlisted


def _restore_copies(folder: SiteFolder) -> Iterator[str]:
    """Make each private study's copy of the records again, and say for which that cannot be done."""
    with closing(Store(folder.database)) as store:
        drop_unused_copies(folder, store)
        private = [approval for approval in store.approvals() if approval.is_private]
    for approval in private:
        try:
            read_snapshot(folder.snapshot(approval.study), approval.data)
        except Refusal:
            if not rebuild_copy(folder, approval):
                yield (
                    f"The private study {approval.settings['name']!r} ({approval.study[:12]}) needs the export that it "
                    f"was approved on. Put that back as the data set {approval.data_set!r}, and restore again."
                )
