"""Bringing all that a site stores into line with its list of exclusions. Every step can be repeated."""

import re
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

from surlon.core.errors import UserError
from surlon.core.files import locked, sync_tree
from surlon.core.terminal import Watcher, unwatched
from surlon.data.scans.cache import ScanCache
from surlon.protocol.codes import Refusal
from surlon.service.database import databases_in
from surlon_client.cover import Grouping
from surlon_client.data import data_hash, objection_of, pinned_hash, read_as_approved, reading_of
from surlon_client.exclusions import Exclusions, names_of
from surlon_client.folder import SiteFolder
from surlon_client.settings import DataSet
from surlon_client.snapshot import erase_from_snapshot, write_snapshot
from surlon_client.store import Approval, Store

_IN_CONTEXT = re.compile(r"patient ([^,)]+)|patient (\S+?)[.:]?(?:\s|$)|'([^']+)'")
_PATH = re.compile(r"\S*(?:/|\w\.[A-Za-z])\S*")
_WORD = re.compile(r"\w[\w-]*")
_SHORT_NUMBER = re.compile(r"\d{1,4}")
_TIME = re.compile(r"\d{4}-\d\d-\d\d \S+ [A-Z]+ |")


def exclusively(folder: SiteFolder) -> AbstractContextManager[None]:
    """Held while the list of exclusions changes, or a copy of records does."""
    return locked(folder.state / "exclude.lock")


def unfinished_mark(folder: SiteFolder) -> Path:
    """It exists from before the list changes until nothing holds the patients any more."""
    return folder.state / "exclude.unfinished"


def apply_exclusions(folder: SiteFolder) -> None:
    """Take everyone on the list out of the site's studies, copies, databases, caches and logs."""
    with exclusively(folder), databases_in(folder.state), closing(Store(folder.database)) as store:
        erase(folder, store, unwatched)


def finish_exclusions(folder: SiteFolder) -> None:
    """After a `site exclude` that was interrupted."""
    if unfinished_mark(folder).exists():
        apply_exclusions(folder)


def erase(folder: SiteFolder, store: Store, watch: Watcher) -> None:
    if (exclusions := Exclusions.at(folder.exclusions)).entries:
        for approval in store.approvals():
            if objection_to(folder, approval):
                store.withdraw(approval.study)
                folder.audit.append("withdrawn", study=approval.study, cause="exclusion")
        drop_unused_copies(folder, store)
        # Private studies first: they need no reading, and go on with the patient until their turn.
        for approval in sorted(store.approvals(), key=lambda each: not each.is_private):
            own = exclusions.of(approval.data_set)
            if approval.is_private:
                erase_from_snapshot(folder.snapshot(approval.study), approval.data, own)
            if set(own.ids) - set(approval.exclusions):
                store.amend(approval, _amended(folder, store, approval, own, watch))
        store.forget(exclusions, lambda lines: naming(lines, exclusions))
        ScanCache().keep_only(store.register.files())
        for log in folder.state.glob(f"{folder.log_file.name}*"):
            _blank_lines(log, exclusions)
    unfinished_mark(folder).unlink(missing_ok=True)


def drop_unused_copies(folder: SiteFolder, store: Store) -> None:
    """A crash can leave a copy without its approval, or half of one."""
    used = {folder.snapshot(approval.study) for approval in store.approvals() if approval.is_private}
    for copy in set(folder.snapshot("any").parent.glob("*")) - used:
        shutil.rmtree(copy)


def rebuild_copy(folder: SiteFolder, approval: Approval) -> bool:
    """Write a private study's copy again, if the export still holds it. `apply_exclusions` must follow."""
    data_set, exclusions = folder.settings().data.get(approval.data_set), Exclusions.at(folder.exclusions)
    for heeded in dict.fromkeys((exclusions.ids, approval.exclusions, ())) if data_set else ():
        with suppress(UserError, Refusal):
            assert data_set is not None
            study = approval.as_it_was_read(approval.approved_study())
            records = reading_of(study, data_set.heeding(heeded), approved=True).checked()
            held = data_hash(records)
            if approval.data in (held, *(copy.approved for copy in exclusions.copies_holding(held))):
                with exclusively(folder):
                    write_snapshot(records, folder.snapshot(approval.study), approval.data)
                return True
    return False


def naming(lines: Iterable[str], exclusions: Exclusions) -> list[bool]:
    """Whether each line may name a patient who has withdrawn. A short number does so only where an id can stand."""
    words = [_possible_ids(line) for line in lines]
    distinct = list(set().union(*words))
    listed = exclusions.lists("names", names_of(distinct))
    withdrawn = {word for word, is_listed in zip(distinct, listed, strict=True) if is_listed}
    return [not withdrawn.isdisjoint(own) for own in words]


def _possible_ids(line: str) -> set[str]:
    found = {word for word in _WORD.findall(line) if not _SHORT_NUMBER.fullmatch(word)}
    found.update(word for groups in _IN_CONTEXT.findall(line) for word in groups if word)
    found.update(re.findall(r"patient ([^\s,):]+)", line))
    for path in _PATH.findall(line):
        found.update(word for marks in ("/.", "/._", "/._-") for word in re.findall(f"[^'\"(),:{marks}]+", path))
    return found


def _blank_lines(log: Path, exclusions: Exclusions) -> None:
    """In place and at the same length, because a running node appends to the file."""
    with suppress(FileNotFoundError), log.open("r+b") as file:
        lines = file.read().split(b"\n")
        texts = [line.decode(errors="replace") for line in lines]
        starts = [time.end() if (time := _TIME.match(text)) else 0 for text in texts]
        messages, at = (text[start:] for text, start in zip(texts, starts, strict=True)), 0
        for line, start, names in zip(lines, starts, naming(messages, exclusions), strict=True):
            if names:
                file.seek(at + start)
                file.write(b"-" * (len(line) - start))
            at += len(line) + 1
        file.flush()
        sync_tree(log)


def objection_to(folder: SiteFolder, approval: Approval) -> str | None:
    """Why the study cannot go on after the exclusions."""
    data_set = folder.settings().data.get(approval.data_set)
    export = data_set.path if data_set else Path(approval.path or folder.settings_file)
    with suppress(Refusal):
        return objection_of(Exclusions.at(folder.exclusions).of(approval.data_set), approval.approved_study(), export)
    return None


def _amended(folder: SiteFolder, store: Store, approval: Approval, exclusions: Exclusions, watch: Watcher) -> Approval:
    """An exact study's approval passes to its data without the patients, if those are still what was approved."""
    changes: dict[str, object] = {"exclusions": exclusions.ids}
    data_set: DataSet | None = folder.settings().data.get(approval.data_set)
    if data_set and not approval.is_private:
        with suppress(Refusal, UserError):
            study = approval.as_it_was_read(approval.approved_study())
            before = read_as_approved(study, data_set.heeding(approval.exclusions), approval.data, watch)
            reading = reading_of(study, data_set, watch, approved=True, legacy=before.all_visits.legacy)
            records = reading.checked()
            grouping = store.note_reading(
                approval.data_set, reading, Grouping.of(study.at_sites(approval.sites), records)
            )
            changes |= {"data": pinned_hash(records, data_set), "grouping": grouping}
    return approval.model_copy(update=changes)
