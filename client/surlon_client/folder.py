"""A site's folder: its files, and making it."""

from collections.abc import Callable
from pathlib import Path

import tomli_w

from surlon.core.errors import UserError
from surlon.core.files import write_atomically
from surlon.core.settings import validate
from surlon.protocol.roster import FederationFile, Member
from surlon.service.backups import require_whole
from surlon_client import exclusions
from surlon_client.audit import AuditLog
from surlon_client.keys import SiteKeys
from surlon_client.ledger import Ledger
from surlon_client.settings import TEMPLATE, SiteSettings, load_settings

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
        self.exclusions = self.path / exclusions.FILE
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
        require_member(federation, self, self.federation_file)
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


def require_member(federation: FederationFile, folder: SiteFolder, source: Path) -> None:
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
