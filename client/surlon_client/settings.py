"""site.toml: the site's data sets, its device, its way out to the coordinator, and its policy."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, PrivateAttr, field_validator

from surlon.core.settings import Section, Settings, read_toml, validate
from surlon.protocol.roster import FEWEST_SITES_TO_HIDE_AMONG
from surlon.service.documents import Versioned
from surlon.service.monitoring import MonitoringSettings
from surlon.study.federation import SiteName
from surlon.study.local import LocalColumns
from surlon.study.schema import Study
from surlon_client.exclusions import FILE, Exclusions, names_of

TEMPLATE = """\
version = 1
{name}
device = "auto"                     # or cpu, cuda, cuda:N

[data.main]
{path}
# time_unit = "days"                # if this table's is not the study's
# columns = {{ age = "AGE_AT_SCAN" }} # for a column of the study, its name here
# confirmed = ["age"]               # columns that are right, although they are unlike the other sites'

[network]
# proxy = "http://proxy.example:3128"
# ca_bundle = "proxy-root.pem"      # also trusted, for a proxy that inspects TLS

[policy]
min_patients = 10                   # take part in no study with fewer patients here
min_cell = 10                       # a study must sum over groups of at least this many patients
require_secure_aggregation = true   # hide this site's own sums in a total over at least three sites
require_privacy = false             # if true, not even --trust-coordinator approves a study without epsilon
max_epsilon = 10                    # the privacy budget that all private studies together may spend here
max_delta = 1e-4                    # the same for their delta
# colluding_sites = 1               # the most other sites that could side with the coordinator; by default all
share_metrics = false               # let the coordinator see this site's own metrics
# max_approval_days = 365           # the longest term of an approval; by default it need not expire

[monitoring]
listen = "{monitoring}"
# metrics_port = 9472
# health_port = 9473
"""


def is_masked(study: Study, sites: int) -> bool:
    """Whether a site's answers are hidden among the others'."""
    return study.federation.secure_aggregation and sites >= FEWEST_SITES_TO_HIDE_AMONG


class DataSet(LocalColumns):
    path: Path
    confirmed: tuple[str, ...] = ()
    """Columns of the study that the operator has checked, and that are right although they look wrong."""
    _name: str = PrivateAttr("")
    _exclusions_file: Path | None = PrivateAttr(None)
    _heeded: Collection[str] | None = PrivateAttr(None)

    def of_site(self, folder: Path, name: str) -> Self:
        """Whatever reads it then passes over the patients who have withdrawn at that site."""
        own = self.model_copy()
        own._name, own._exclusions_file = name, folder / FILE
        return own

    def heeding(self, exclusions: Collection[str]) -> Self:
        """As it was read when the list had only these entries."""
        earlier = self.model_copy()
        earlier._heeded = exclusions
        return earlier

    @property
    def files(self) -> list[Path]:
        """All that a reading depends on, except the scans."""
        return [value for value in (*dict(self).values(), self._exclusions_file) if isinstance(value, Path)]

    def exclusions(self) -> Exclusions:
        own = Exclusions.at(self._exclusions_file).of(self._name) if self._exclusions_file else Exclusions()
        return own if self._heeded is None else own.only(self._heeded)

    def withdrawn(self, ids: Sequence[str]) -> list[int]:
        exclusions = self.exclusions()
        return exclusions.lists("names", names_of(ids)).nonzero()[0].tolist() if exclusions.entries else []


class NetworkSettings(Section):
    proxy: str | None = Field(None, repr=False)
    ca_bundle: Path | None = None

    @field_validator("proxy")
    @classmethod
    def _http_proxy(cls, proxy: str | None) -> str | None:
        if proxy is not None:
            parts = urlsplit(proxy)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("write it as http://host:port, or http://user:password@host:port.")
        return proxy


class Policy(Section):
    min_patients: PositiveInt = 10
    min_cell: PositiveInt = 10
    require_secure_aggregation: bool = True
    require_privacy: bool = False
    max_epsilon: NonNegativeFloat = 10
    max_delta: float = Field(1e-4, ge=0, lt=1)
    colluding_sites: NonNegativeInt | None = None
    share_metrics: bool = False
    max_approval_days: int | None = Field(None, ge=1, le=36_500)

    def counted(self, epsilon: float, colluding_sites: int | None, worst_epsilon: float) -> float:
        """What a study takes from `max_epsilon`. The site's own belief decides, so that no study can weaken the cap."""
        allowed_for = colluding_sites is not None and self.colluding_sites in range(colluding_sites + 1)
        return epsilon if allowed_for else worst_epsilon

    def objections(self, study: Study, sites: int, patients: int) -> list[str]:
        """Each rule that the study breaks, with this many sites and this many patients here."""
        found = []
        if patients < self.min_patients:
            found.append(f"min_patients is {self.min_patients}, and the study has {patients} patients here.")
        if study.privacy.min_cell < self.min_cell:
            found.append(
                f"min_cell is {self.min_cell}, and the study's is {study.privacy.min_cell}, so it would sum over "
                "smaller groups of patients."
            )
        if self.require_secure_aggregation and not is_masked(study, sites):
            reason = "the study switches it off"
            if study.federation.secure_aggregation:
                reason = (
                    f"it takes {FEWEST_SITES_TO_HIDE_AMONG} sites to hide one site's sums, and the study has {sites}"
                )
            found.append(f"require_secure_aggregation is true, but {reason}.")
        if study.evaluation.leave_site_out and not self.share_metrics:
            found.append(
                "share_metrics is false, and with [evaluation] leave_site_out the coordinator learns this site's own "
                "metrics, and by difference its own totals."
            )
        if objection := self.objection_to_no_noise(study):
            found.append(objection)
        return found

    def objection_to_no_noise(self, study: Study) -> str | None:
        if self.require_privacy and not study.is_private:
            return "require_privacy is true, and the study sets no [privacy] epsilon."
        return None


class SiteSettings(Versioned):
    name: SiteName
    device: str = "auto"
    data: dict[str, DataSet] = Field(min_length=1)
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    policy: Policy = Field(default_factory=Policy)
    monitoring: MonitoringSettings = Field(default_factory=MonitoringSettings)


def load_settings(path: Path) -> SiteSettings:
    """Paths in the file are relative to it."""
    settings = validate(SiteSettings, read_toml(path), path)

    def located(section: Settings) -> Settings:
        paths = {key: path.parent / value.expanduser() for key, value in section if isinstance(value, Path)}
        return section.model_copy(update=paths)

    data = {name: located(data_set).of_site(path.parent, name) for name, data_set in settings.data.items()}
    return settings.model_copy(update={"data": data, "network": located(settings.network)})
