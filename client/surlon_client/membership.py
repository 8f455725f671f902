"""Joining a federation, renewing a site's keys, and leaving. All keep the privacy ledger and the audit log."""

from contextlib import closing
from pathlib import Path

from surlon.core.errors import UserError
from surlon.core.files import locked
from surlon.protocol.roster import FederationFile, Member
from surlon.service.database import databases_in
from surlon_client.approval import end_study
from surlon_client.folder import Confirm, SiteFolder, require_member
from surlon_client.journal import update_journal
from surlon_client.store import Store


def join(path: Path | str, federation_file: Path | str, confirm: Confirm) -> bool:
    """Pin the coordinator's address and authority, and the other sites' keys, if `confirm` agrees.

    Args:
        path: The site's folder.
        federation_file: The federation.json that the coordinator sent after enrolling this site.
        confirm: Is shown the address and the fingerprints, and says whether to accept them.

    Returns:
        Whether the site joined.

    Examples:
        >>> from pathlib import Path
        >>> from surlon_client import init_site
        >>> Path("visits.csv").touch()
        >>> site = init_site("site", "St Mary", "visits.csv")
        >>> from surlon_server import enrol, init_server
        >>> _ = init_server("coordinator", "localhost", 8443)
        >>> read_out_by_phone = enrol("coordinator", ["site/request.json"]).fingerprint
        >>> join("site", "coordinator/federation.json", confirm=lambda shown: read_out_by_phone in shown)
        True
    """
    folder = SiteFolder.existing(path)
    federation = FederationFile.read(Path(federation_file))
    require_member(federation, folder, Path(federation_file))
    lines = [
        f"Coordinator: {federation.address}",
        "Sites:",
        *(f"  {site.fingerprint}  {site.name}" for site in federation.sites),
        f"Fingerprint: {federation.fingerprint}",
        "Confirm this fingerprint by another channel, with the coordinator and with another hospital. If a site in "
        "this list were made up, the coordinator could defeat secure aggregation, which hides each site's own sums.",
    ]
    is_new = not (folder.federation_file.exists() or folder.keys().earlier)
    if is_new and any(site.name == folder.settings().name for site in federation.revoked):
        lines.append(
            "WARNING: a site of this name has taken part before, and this folder may not hold its privacy ledger. If "
            "its folder is still there, run `surlon site renew-keys` on that. If not, lower max_epsilon and max_delta "
            "here by what it spent."
        )
    if not confirm("\n".join(lines)):
        return False
    folder.audit.append("joined", coordinator=federation.address, fingerprint=federation.fingerprint)
    federation.write(folder.federation_file)
    _delete_unused_keys(folder, federation)
    update_journal(folder, done=True)
    return True


def _delete_unused_keys(folder: SiteFolder, federation: FederationFile) -> None:
    """Whoever has recorded a site's answers and steals an old mask key can unmask them, so none is kept idle."""
    with locked(folder.keys_lock):
        name, keys = folder.settings().name, folder.keys()
        if not keys.earlier or keys.public(name) not in federation.sites:
            return
        with databases_in(folder.state), closing(Store(folder.database)) as store:
            finished = {run.study for run in store.runs() if folder.result_folder(run.study, run.run).exists()}
            # A private study that was withdrawn half way can be approved again, with the keys that it began with.
            begun = {run.study for run in store.runs()} - finished
            resumable = [each for each in store.approvals(ended_too=True) if each.is_private and each.study in begun]
            approved = {member for approval in (*store.approvals(), *resumable) for member in approval.roster}
        needed = tuple(earlier for earlier in keys.earlier if earlier.public(name) in approved)
        keys.model_copy(update={"earlier": needed}).write(folder.keys_file, private=True)


def renew_keys(path: Path | str) -> Member:
    """Give the site new keys, and write the request.json that the coordinator enrols them from.

    The site keeps its name, ledger, audit log and approvals. A running node uses the earlier keys until the new ones
    are enrolled, and a study that was approved with the earlier ones finishes with them.

    Args:
        path: The site's folder.

    Returns:
        The site's name and new public keys, with their `fingerprint`.

    Examples:
        >>> from surlon_client import init_site
        >>> Path("visits.csv").touch()
        >>> before = init_site("site", "St Mary", "visits.csv")
        >>> after = renew_keys("site")
        >>> after.name, after.fingerprint == before.fingerprint
        ('St Mary', False)
    """
    folder = SiteFolder.existing(path)
    with locked(folder.keys_lock):
        name, earlier = folder.settings().name, folder.keys()
        keys = earlier.renewed()
        member = keys.public(name)
        folder.audit.append("keys renewed", fingerprint=member.fingerprint, earlier=earlier.public(name).fingerprint)
        keys.write(folder.keys_file, private=True)
        keys.request(name).write(folder.request_file)
    update_journal(folder, done=True)
    return member


def leave(path: Path | str, confirm: Confirm) -> bool:
    """Withdraw every study and stop calling the coordinator, if `confirm` agrees. `join` is the way back.

    Args:
        path: The folder of a site that has joined.
        confirm: Is shown what will end, and says whether to go ahead.

    Returns:
        Whether the site left.

    Examples:
        >>> leave("site", lambda text: input(text + "\\nLeave? ") == "yes")  # doctest: +SKIP
    """
    folder = SiteFolder.existing(path)
    federation = folder.federation()
    with databases_in(folder.state), closing(Store(folder.database)) as store:
        approvals, runs = store.approvals(), store.runs()
    lines = [f"This site will no longer connect to {federation.address}. Its ledger, audit log and results stay here."]
    for approval in approvals:
        study = f"{approval.settings['name']!r} ({approval.study[:12]})"
        closed = [run.closed for run in runs if run.study == approval.study]
        if approval.is_private and closed and not any(closed):
            raise UserError(
                f"The private study {study} is under way, and every site has paid for it. Leave once it has finished, "
                f"or end it for all of them with `surlon site withdraw {path} {approval.study[:12]}`."
            )
        lines.append(f"Study {study} will be withdrawn" + ("." if all(closed) else ", and its open run cannot finish."))
    if not confirm("\n".join(lines)):
        return False
    for approval in approvals:
        end_study(folder, approval.study)
    folder.audit.append("left", coordinator=federation.address)
    folder.federation_file.unlink()
    update_journal(folder, done=True)
    return True
