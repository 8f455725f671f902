"""A site's folder: making it, and joining a federation."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import tomli_w

from surlon.core.errors import UserError
from surlon.core.files import locked, write_atomically
from surlon.core.settings import validate
from surlon.protocol.roster import FederationFile, Member
from surlon.service.backups import require_whole
from surlon.service.database import databases_in
from surlon_client.audit import AuditLog
from surlon_client.keys import SiteKeys
from surlon_client.ledger import Ledger
from surlon_client.settings import TEMPLATE, SiteSettings, load_settings
from surlon_client.store import Store

Confirm = Callable[[str], bool]
"""Shown what is about to happen, and says whether to go ahead."""


class SiteFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.settings_file = self.path / "site.toml"
        self.request_file = self.path / "request.json"
        self.federation_file = self.path / "federation.json"
        self.results = self.path / "results"
        self.state = self.path / "state"
        """Like `results`, readable by its owner alone."""
        self.keys_file = self.state / "keys.json"
        self.keys_lock = self.state / "keys.lock"
        self.database = self.state / "site.sqlite"
        self.ledger = self.state / "ledger.sqlite"
        self.exclusions = self.state / "excluded.json"
        self.log_file = self.state / "site.log"
        self.audit = AuditLog(self.state / "audit.jsonl")
        self.endpoints = self.state / "endpoints.json"
        self.service_lock = self.state / "start.lock"

    @classmethod
    def existing(cls, path: Path | str) -> "SiteFolder":
        require_whole(Path(path), "site")
        folder = cls(path)
        if not folder.settings_file.is_file():
            raise UserError(f"{path} holds no site.toml. Make a site's folder with `surlon site init`.")
        return folder

    def settings(self) -> SiteSettings:
        return load_settings(self.settings_file)

    def keys(self) -> SiteKeys:
        return SiteKeys.read(self.keys_file)

    def member(self) -> Member:
        return self.keys().public(self.settings().name)

    def federation(self) -> FederationFile:
        if not self.federation_file.exists():
            raise UserError(
                f"{self.path} has joined no federation. Run `surlon site join {self.path} federation.json`."
            )
        federation = FederationFile.read(self.federation_file)
        _require_member(federation, self, self.federation_file)
        return federation

    def snapshot(self, study: str) -> Path:
        return self.state / "approved" / study

    def result_folder(self, study: str, run: str) -> Path:
        return self.results / f"{study[:12]}-{run[:12]}"


def init_site(path: Path | str, name: str, data: Path | str, *, monitoring_listen: str = "127.0.0.1") -> Member:
    """Make a site's folder, with its settings, its keys and the request.json that the coordinator needs.

    Args:
        path: The folder to make.
        name: What the coordinator and the other sites call this site.
        data: The site's visit table, or its BIDS folder.
        monitoring_listen: The address on which health and metrics are served.

    Returns:
        The site's name and public keys, with their `fingerprint`.

    Examples:
        >>> Path("visits.csv").touch()
        >>> init_site("site", "St Mary", "visits.csv").name
        'St Mary'
    """
    folder, data = SiteFolder(path), Path(data).expanduser().absolute()
    for file in (folder.settings_file, folder.keys_file):
        if file.exists():
            raise UserError(
                f"{file} exists. For new keys, run `surlon site renew-keys {path}`: a new site on the same patients "
                "would not know what they have spent. For other patients, choose another folder."
            )
    if not data.exists():
        raise UserError(f"--data: there is no {data}. Give the site's visit table, or its BIDS folder.")
    given = {"name": name, "data": {"main": {"path": data}}, "monitoring": {"listen": monitoring_listen}}
    settings = validate(SiteSettings, given, "surlon site init")
    text = TEMPLATE.format(
        name=tomli_w.dumps({"name": name}).strip(),
        path=tomli_w.dumps({"path": str(data)}).strip(),
        monitoring=settings.monitoring.listen,
    )
    folder.path.mkdir(parents=True, exist_ok=True)
    for private in (folder.state, folder.results):
        private.mkdir(exist_ok=True)
        private.chmod(0o700)
    Ledger(folder.ledger, new=True).close()
    keys = SiteKeys.generate()
    keys.write(folder.keys_file, private=True)
    keys.request(name).write(folder.request_file)
    # It may come to hold a proxy's password.
    write_atomically(folder.settings_file, text, private=True)
    return keys.public(name)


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
    _require_member(federation, folder, Path(federation_file))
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


def _require_member(federation: FederationFile, folder: SiteFolder, source: Path) -> None:
    name = folder.settings().name
    me, *earlier = (keys.public(name) for keys in folder.keys().newest_first)
    if not {me, *earlier}.isdisjoint(federation.sites):
        return
    if me in federation.revoked or me in federation.replaced:
        raise UserError(
            f"{source}: these keys of {name} have been {'revoked' if me in federation.revoked else 'replaced'}. Run "
            f"`surlon site renew-keys {folder.path}`, which keeps the privacy ledger, and have the request enrolled."
        )
    for site in federation.sites:
        if site.shares_a_key_with(me) and site.name != me.name:
            raise UserError(f"{source} knows this site as {site.name}. Put that name back in {folder.settings_file}.")
    raise UserError(
        f"{source}: {me.name} is not enrolled with this site's keys. Send {folder.request_file} to the coordinator, "
        "and join with the federation.json that comes back."
    )
