"""Studies that the coordinator has offered. Each becomes a study file for the operator to read, and nothing more."""

import hashlib
from contextlib import closing, suppress
from pathlib import Path

import tomli_w

from surlon.core.errors import UserError
from surlon.core.files import write_atomically
from surlon.core.settings import read_toml, validate
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.messages import Request
from surlon.protocol.offers import Offer
from surlon.service.database import databases_in
from surlon.service.logs import log
from surlon.study.hashing import study_hash
from surlon.study.scans import MNI152, NO_TEMPLATE
from surlon.study.schema import Study
from surlon_client.folder import SiteFolder
from surlon_client.store import Store

MOST_KEPT = 20
_MOST_BYTES = 16 * 2**20
_NAME_LENGTH = 32
"""Digits of the text's hash: so many that no other offer can take the place of a file that the operator has read."""


def keep_offer(folder: SiteFolder, request: Request) -> None:
    """Write the study out anew, so that the file holds nothing that the site has not checked."""
    if request.size > _MOST_BYTES:
        raise Refusal(Code.TOO_LARGE)
    try:
        study = Study.model_validate(request.body(Offer).settings)
        text = tomli_w.dumps(settings := Offer.of(study, study.federation.sites).settings)
    except (ValueError, TypeError) as error:
        raise Refusal(Code.VERSION, f"the offer is no valid study: {str(error)[:500]!r}") from error
    if study_hash(study) != request.header.terms.study:
        raise Refusal(Code.VERSION, "the offered study has another hash in this release")
    if not _is_printable(settings):
        raise Refusal(Code.MALFORMED, "the offer holds characters that an editor would not show")
    if study.scans.template not in (MNI152, NO_TEMPLATE) and not study.scans.template_image:
        raise Refusal(Code.POLICY, "the offer names a file on this machine as its template")
    _folder(folder).mkdir(exist_ok=True)
    path = _folder(folder) / f"{hashlib.sha256(text.encode()).hexdigest()[:_NAME_LENGTH]}.toml"
    write_atomically(path, text)
    for old in _oldest_first(folder)[:-MOST_KEPT]:
        old.unlink()
    log.info("The coordinator offers the study %r. It is in %s, and runs only if you approve it.", study.name, path)


def open_offers(path: Path | str) -> list[Path]:
    """The study files that the coordinator has offered and this site has not approved, the oldest first.

    Args:
        path: The site's folder.

    Returns:
        Files to read, and then to give to `approve` or to delete.

    Examples:
        >>> from surlon_client import init_site
        >>> Path("visits.csv").touch()
        >>> site = init_site("site", "St Mary", "visits.csv")
        >>> open_offers("site")
        []
    """
    folder = SiteFolder.existing(path)
    with databases_in(folder.state), closing(Store(folder.database)) as store:
        approved = {(each.study, frozenset(each.sites)) for each in store.approvals()}
    return [file for file in _oldest_first(folder) if _terms(file) not in approved]


def offered(file: Path) -> Study:
    """Unlike `load_study`, this opens no other file and downloads nothing."""
    return validate(Study, read_toml(file), file)


def _terms(file: Path) -> tuple[str, frozenset[str]] | None:
    """None for a file that its reader has left unreadable."""
    with suppress(UserError):
        study = offered(file)
        return study_hash(study), frozenset(study.federation.sites)
    return None


def _is_printable(setting: object) -> bool:
    if isinstance(setting, dict):
        setting = [*setting, *setting.values()]
    return all(map(_is_printable, setting)) if isinstance(setting, list | tuple) else str(setting).isprintable()


def _folder(folder: SiteFolder) -> Path:
    return folder.path / "offers"


def _oldest_first(folder: SiteFolder) -> list[Path]:
    return sorted(_folder(folder).glob("?" * _NAME_LENGTH + ".toml"), key=lambda file: file.stat().st_mtime_ns)
