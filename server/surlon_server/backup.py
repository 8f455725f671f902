"""`server backup` and `server restore`."""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from surlon.core.errors import UserError
from surlon.core.files import locked
from surlon.service.backups import Owner, files_under, is_whole
from surlon_server.folder import ServerFolder
from surlon_server.progress import Progress

_MADE_ANEW = ("superlink-*", "flower", "nginx*")


def back_up_server(path: Path | str, file: Path | str) -> str:
    """Write the coordinator's settings, keys, sites and checkpoints to one file. The service and runs may be running.

    Args:
        path: The coordinator's folder. Run folders lie outside it, and are not in the backup.
        file: The backup. An earlier backup of this coordinator under that name is replaced.

    Returns:
        The text that `surlon server backup` prints.

    Examples:
        >>> from surlon_server import init_server
        >>> _ = init_server("coordinator", "localhost", 8443)
        >>> print(back_up_server("coordinator", "coordinator.backup"))  # doctest: +ELLIPSIS
        coordinator.backup holds the coordinator's private keys...
    """
    folder, file = ServerFolder.existing(path), Path(file)
    owner = _owner_of(folder)
    owner.require_place(file)
    # A renewal changes the certificate and federation.json together.
    with locked(folder.state):
        others = files_under(folder.state, _MADE_ANEW)
        owner.back_up(file, folder.federation().address, datetime.now(UTC), _needed_in(folder), others)
    return f"{file} holds the coordinator's private keys. Keep it as safe as {folder.path} itself."


def restore_server(file: Path | str, path: Path | str) -> str:
    """Make the coordinator's folder from a backup, or mend one. Whatever has survived in the folder is kept.

    Args:
        file: What `back_up_server` wrote.
        path: The coordinator's folder, or a new one. Neither its service nor a run may be running.

    Returns:
        The text that `surlon server restore` prints, with anything that the operator still has to do.

    Examples:
        >>> from surlon_server import init_server
        >>> _ = init_server("coordinator", "localhost", 8443)
        >>> _ = back_up_server("coordinator", "coordinator.backup")
        >>> print(restore_server("coordinator.backup", "restored"))  # doctest: +ELLIPSIS
        Restored restored from the backup of ...
    """
    folder, notes = ServerFolder(path), list[str]()
    with _owner_of(folder).restoring(Path(file), _needed_in(folder)) as restoration:
        backup = ServerFolder(restoration.unpacked)
        saved = backup.federation()
        _require_no_run(folder)
        current = folder.federation() if is_whole(folder.federation_file) else None
        restoration.begin()
        if current is None:
            notes.append(
                f"The sites are those of the backup: {', '.join(site.name for site in saved.sites) or 'none'}. Before "
                "you start the service, revoke again any that was revoked since, and enrol again any that was enrolled "
                "or has renewed its keys."
            )
        elif not set(saved.revoked) <= set(current.revoked):
            # Revocations are for good, so the folder's file is an old copy.
            revoked = tuple(dict.fromkeys([*saved.revoked, *current.revoked]))
            staying = {
                key: tuple(m for m in getattr(current, key) if m not in revoked) for key in ("sites", "replaced")
            }
            current.model_copy(update=staying | {"revoked": revoked}).write(folder.federation_file)
        for link in folder.state.glob(f"{folder.link_database.name}*"):
            link.unlink()
        restoration.fill_gaps()
        folder.runs.mkdir(exist_ok=True)
    return "\n".join([*restoration.summary(), *notes])


def _require_no_run(folder: ServerFolder) -> None:
    for file in filter(is_whole, folder.runs.glob("*.json")):
        if (run := Progress.read(file)).has_process:
            raise UserError(f"`surlon server run` is writing to {run.out}. Stop it first, and resume it afterwards.")


def _needed_in(folder: ServerFolder) -> list[Path]:
    return [folder.settings_file, folder.federation_file, folder.identity]


def _owner_of(folder: ServerFolder) -> Owner:
    """A coordinator is known by its keys, and once those are renewed by its address and its sites."""
    marks = [path.read_text("ascii", "ignore") for path in (folder.authority, folder.identity) if is_whole(path)]
    with suppress(UserError):
        federation = folder.federation()
        members = (*federation.sites, *federation.revoked, *federation.replaced)
        marks += [federation.host + federation.ca, *(federation.address + member.mask_key for member in members)]
    return Owner(folder.path, "server", frozenset(hashlib.sha256(mark.encode()).hexdigest() for mark in marks))
