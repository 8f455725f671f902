"""`site backup`: one file with all that a site needs to go on, and none of its patients' records."""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from surlon.core.errors import UserError
from surlon.protocol.roster import EnrolmentRequest
from surlon.service.backups import Owner, files_under
from surlon_client.audit import entries_in
from surlon_client.erasure import exclusively
from surlon_client.folder import SiteFolder
from surlon_client.integrity import require_intact, require_no_loss
from surlon_client.journal import PLACES, begin_journal, end_journals

_LEFT_OUT = ("approved", "epoch.json")
"""The copies of patients' records, and what each restore makes anew."""


def back_up_site(path: Path | str, file: Path | str, *, journal: bool = True) -> str:
    """Write a site's settings, keys, approvals, ledger, audit log and results to one file. The node may be running.

    Args:
        path: The site's folder.
        file: The backup. An earlier backup of this site under that name is replaced.
        journal: Note later approvals, withdrawals and exclusions in a small file beside the backup. Without it, a
            site that has lost its folder takes part in no private study until `settle_ledger` is called.

    Returns:
        The text that `surlon site backup` prints.

    Examples:
        >>> from surlon_client import init_site
        >>> Path("visits.csv").touch()
        >>> site = init_site("site", "St Mary", "visits.csv")
        >>> print(back_up_site("site", "site.backup"))  # doctest: +ELLIPSIS
        site.backup holds the site's private keys...
    """
    folder, file = SiteFolder.existing(path), Path(file)
    settings = folder.settings()
    owner_of(folder).require_place(file)
    with exclusively(folder):
        require_intact(folder)
        require_no_loss(folder, file)
        if journal:
            begin_journal(folder, file)
        began = datetime.now(UTC)
        folder.audit.append("backup", file=str(file.absolute()), began=began.isoformat())
        left_out = _LEFT_OUT if journal else (*_LEFT_OUT, PLACES)
        others = [folder.request_file, folder.federation_file, *files_under(folder.state, left_out)]
        if (bundle := settings.network.ca_bundle) and bundle.resolve().is_relative_to(folder.path.resolve()):
            others.append(folder.path / bundle.resolve().relative_to(folder.path.resolve()))
        others += files_under(folder.results)
        owner_of(folder).back_up(file, settings.name, began, needed_in(folder), others)
        unreached = end_journals(folder, but_beside=file if journal else None)
    lines = [f"{file} holds the site's private keys. Keep it as safe as {folder.path} itself."]
    if journal:
        lines.append("Leave the two journal files beside it where they are: later decisions are noted in them.")
    remedy = "No private study can be approved until it is back" if journal else "Delete it if it turns up"
    return "\n".join([*lines, *(f"The earlier journal {each} is out of reach. {remedy}." for each in unreached)])


def needed_in(folder: SiteFolder) -> list[Path]:
    """In the order of copying. The node writes them in the reverse order, so none is behind the one before."""
    return [folder.audit.anchor, folder.audit.path, folder.ledger, folder.keys_file, folder.settings_file]


def owner_of(folder: SiteFolder) -> Owner:
    """A site is known by its keys, and after they have been renewed by the first line of its audit log."""
    marks = set[str]()
    with suppress(UserError):
        marks.update(secrets.public("site").mask_key for secrets in folder.keys().newest_first)
    with suppress(UserError):
        marks.add(EnrolmentRequest.read(folder.request_file).site.mask_key)
    if first := next(entries_in(folder.audit.path), None):
        marks.add(hashlib.sha256(repr(first).encode()).hexdigest())
    return Owner(folder.path, "site", frozenset(marks))
