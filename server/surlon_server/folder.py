"""The coordinator's folder and its server.toml."""

from pathlib import Path

from pydantic import Field, IPvAnyAddress

from surlon.core.errors import UserError
from surlon.core.settings import read_toml, validate
from surlon.protocol.roster import FederationFile
from surlon.service.backups import require_whole
from surlon.service.documents import Versioned
from surlon.service.monitoring import MonitoringSettings, Port


class ServerSettings(Versioned):
    listen: IPvAnyAddress
    port: Port
    monitoring: MonitoringSettings = Field(default_factory=MonitoringSettings)


class ServerFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.settings_file = self.path / "server.toml"
        self.federation_file = self.path / "federation.json"
        self.state = self.path / "state"
        """Readable by its owner alone."""
        self.authority = self.state / "authority.pem"
        self.identity = self.state / "coordinator.pem"
        """The certificate chain and its key in one file, so that a renewal replaces both at once."""
        self.link_database = self.state / "superlink-1.42.sqlite"
        """Named for the release of Flower whose tables it has. It is made anew from federation.json if absent."""
        self.runs = self.state / "runs"
        self.endpoints = self.state / "endpoints.json"
        self.service_lock = self.state / "start.lock"

    @classmethod
    def existing(cls, path: Path | str) -> "ServerFolder":
        require_whole(Path(path), "server")
        folder = cls(path)
        if not folder.settings_file.is_file():
            raise UserError(f"{path} holds no server.toml. Make a coordinator's folder with `surlon server init`.")
        return folder

    def settings(self) -> ServerSettings:
        return validate(ServerSettings, read_toml(self.settings_file), self.settings_file)

    def federation(self) -> FederationFile:
        return FederationFile.read(self.federation_file)

    def checkpoint(self, run: str) -> Path:
        return self.runs / f"{run}.sqlite"

    def progress_file(self, run: str) -> Path:
        return self.runs / f"{run}.json"
