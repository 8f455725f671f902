"""Renewing a site's keys, and leaving a federation. Both keep the privacy ledger and the audit log."""

from contextlib import closing
from pathlib import Path

from surlon.core.errors import UserError
from surlon.core.files import locked
from surlon.protocol.roster import Member
from surlon.service.database import databases_in
from surlon_client.approval import withdraw
from surlon_client.folder import Confirm, SiteFolder
from surlon_client.store import Store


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
        withdraw(path, approval.study)
    folder.audit.append("left", coordinator=federation.address)
    folder.federation_file.unlink()
    return True
