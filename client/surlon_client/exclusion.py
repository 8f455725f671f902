"""`site exclude`: a patient withdraws consent."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

import numpy as np

from surlon.core.errors import UserError
from surlon.core.files import sync_tree
from surlon.core.spelling import listed
from surlon.core.terminal import Watcher, unwatched
from surlon.data.cohort.roles import at_a_site
from surlon.features.workspace import Workspace
from surlon.protocol.codes import Refusal
from surlon.questions.differences import fingerprint_of
from surlon.service.database import databases_in
from surlon_client import term
from surlon_client.aftermath import what_it_means
from surlon_client.cover import Cover, Grouping, choose_cover
from surlon_client.data import data_hash, reading_of
from surlon_client.erasure import erase, exclusively, unfinished_mark
from surlon_client.exclusions import Copy, Exclusion, Exclusions, Hashes, names_of, tags_of
from surlon_client.folder import Confirm, SiteFolder
from surlon_client.integrity import require_exclusions
from surlon_client.journal import update_journal
from surlon_client.lookup import Found, look_up
from surlon_client.snapshot import read_snapshot
from surlon_client.store import Store

_NOBODY = np.empty(0, np.uint64)


def exclude(
    path: Path | str,
    patients: str | Iterable[str],
    confirm: Confirm,
    *,
    data_set: str | None = None,
    id_column: str | None = None,
    watch: Watcher = unwatched,
) -> str | None:
    """Take patients out of every study, present and future, and out of every copy and cache. It cannot be undone.

    The node may be running. If the call is interrupted, repeat it.

    Args:
        path: The site's folder.
        patients: One id or several. Leading zeros, letter case and BIDS's `sub-` make no difference.
        confirm: Is shown where each patient was found, and says whether to go ahead.
        data_set: Only this data set, where the same id is another person in the others. By default, all.
        id_column: The column in which to look for the ids, if no study has read it and its name is unusual.
        watch: Told how far the reading has come.

    Returns:
        What this means for each study and each finished model, or None if `confirm` declined.

    Raises:
        UserError: If any of the patients is unknown. Nothing has then changed.

    Examples:
        >>> from surlon_client import init_site
        >>> _ = Path("visits.csv").write_text("id,age\\n0412,71\\n0413,68\\n")
        >>> site = init_site("site", "St Mary", "visits.csv")
        >>> print(exclude("site", "412", lambda text: True))  # doctest: +ELLIPSIS
        Excluded from every data set. ...
    """
    folder = SiteFolder.existing(path)
    ids = list(dict.fromkeys(str(each).strip() for each in ([patients] if isinstance(patients, str) else patients)))
    if not ids or not all(ids):
        raise UserError("Name the patients who have withdrawn. An id cannot be blank.")
    require_exclusions(folder)
    with databases_in(folder.state), closing(Store(folder.database)) as store:
        found = look_up(folder, store, ids, data_set, id_column)
        if not confirm("\n".join(_about_to_happen(found, data_set))):
            return None
        with exclusively(folder):
            before, earlier = (store.approvals(), store.runs()), Exclusions.at(folder.exclusions)
            entry = None
            if new := [each for each in found if not each.is_excluded]:
                entry = _entry(folder, store, earlier, new, data_set, watch)
                # From its first line in the audit log, a missing list is a lost one.
                earlier.write(folder.exclusions, private=True)
                folder.audit.append(
                    "excluded", exclusion=entry.id, patients=entry.names, data_set=data_set, account=term.account()
                )
                unfinished_mark(folder).touch()
                sync_tree(unfinished_mark(folder))
                earlier.merged(Exclusions(entries=(entry,))).write(folder.exclusions, private=True)
            erase(folder, store, watch)
        report = "\n".join(what_it_means(folder, store, *before, entry, data_set))
    try:
        update_journal(folder, done=True)
    except UserError as error:
        raise UserError(f"{report}\n\n{error}") from error
    return report


def _about_to_happen(found: list[Found], data_set: str | None) -> Iterator[str]:
    for each in found:
        places = ["the list of exclusions already"] if each.is_excluded else each.places
        yield f"Patient {listed([each.typed])} is in {'; '.join(places)}."
    if data_set is None and any(len(each.data_sets) > 1 for each in found):
        yield "If an id is another person in one of these data sets, name the right one with --data-set."
    yield (
        "\nThey will be left out of every study, now and later, and erased from this site's copies, caches and logs. A "
        "study without epsilon that has used them loses its unfinished runs, and sets some other patients aside to "
        "hide the change. A study is withdrawn if it reads no patient ids, or its test sets here are too small to hide "
        "them. This cannot be undone."
    )


def _entry(
    folder: SiteFolder, store: Store, earlier: Exclusions, found: list[Found], data_set: str | None, watch: Watcher
) -> Exclusion:
    secret, names = earlier.secret(), np.unique(names_of(each.typed for each in found))
    keys = np.unique(np.concatenate([each.keys for each in found]))
    unfingerprinted = _register_older_approvals(folder, store, watch)
    cover = _cover(store, earlier, names, data_set)
    if cover is None:
        for run, sites, site in unfingerprinted:
            store.note_fingerprint(run, sites, fingerprint_of(site))
    return Exclusion(
        id=secrets.token_hex(4),
        time=term.now(),
        secret=secret,
        data_set=data_set,
        names=tags_of(names, secret),
        keys=tags_of(keys, secret),
        cover=tags_of(cover.fresh if cover else _NOBODY, secret),
        returned=tags_of(cover.returned if cover else _NOBODY, secret),
        retired_seeds=tuple(sorted(cover.retires if cover else ())),
        covered=cover is not None,
        copies=tuple(_copies(folder, store, keys, data_set)),
    )


def _cover(store: Store, earlier: Exclusions, names: Hashes, data_set: str | None) -> Cover | None:
    summed = [(earlier.of(own), each) for own, each in store.register.summed_groupings() if data_set in (None, own)]
    aside = [each.names[own.set_aside(each.names)] for own, each in summed]
    taking_part = [np.setdiff1d(each.names, theirs) for (_, each), theirs in zip(summed, aside, strict=True)]
    if not len(leaving := np.intersect1d(names, np.concatenate([_NOBODY, *taking_part]))):
        return Cover(_NOBODY, _NOBODY)
    # A cover would let runs pass that an earlier, uncovered patient must still stop.
    last_run = datetime.fromisoformat(store.last_fingerprinted() or "0001-01-01T00:00Z")
    if any(not entry.covered and last_run <= entry.time for own, _ in summed for entry in own.entries):
        return None
    used = np.concatenate([each.names[earlier.lists("cover", each.names)] for _, each in summed])
    retired = set.intersection(*(own.retired_seeds for own, _ in summed))
    return choose_cover([each for _, each in summed], leaving, used, np.concatenate(aside), retired)


def _register_older_approvals(
    folder: SiteFolder, store: Store, watch: Watcher
) -> list[tuple[str, tuple[str, ...], Workspace]]:
    """0.1.0 noted nothing of an exact study's patients. Returns those of its runs that have no fingerprint."""
    settings, runs = folder.settings(), []
    for approval in store.approvals():
        if approval.is_private or approval.grouping or approval.data_set not in settings.data:
            continue
        with suppress(Refusal, UserError):
            study = approval.as_it_was_read(approval.approved_study())
            reading = reading_of(study, settings.data[approval.data_set], watch, approved=True)
            own = [run.run for run in store.runs() if run.study == approval.study]
            grouping = Grouping.of(study.at_sites(approval.sites), reading.records)
            number = store.note_reading(approval.data_set, reading, grouping, summed=bool(own))
            store.amend(approval, approval.model_copy(update={"grouping": number}))
            site = Workspace(*at_a_site(study, reading.records, settings.name, approval.sites))
            runs += [(run, approval.sites, site) for run in own if not store.has_fingerprint(run)]
    return runs


def _copies(folder: SiteFolder, store: Store, keys: Hashes, data_set: str | None) -> Iterator[Copy]:
    for approval in store.approvals():
        if approval.is_private and data_set in (None, approval.data_set):
            with suppress(Refusal):
                records = read_snapshot(folder.snapshot(approval.study), approval.data)
                if (gone := np.isin(records.keys, keys)).any():
                    yield Copy(study=approval.study, approved=approval.data, remaining=data_hash(records.without(gone)))
