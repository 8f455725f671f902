"""A backup's file: a gzipped tar archive, whose first member lists the others with their SHA-256."""

import gzip
import hashlib
import io
import json
import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator

from surlon.core.errors import UserError
from surlon.core.settings import validate
from surlon.service.documents import Document

MANIFEST = "surlon-backup.json"
_MAX_MANIFEST_BYTES = 2**26
_BLOCK = 2**20

Kind = Literal["site", "server"]


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or str(path) != name or not path.parts or "\0" in name:
        raise ValueError(f"{name!r} is no path inside a folder. surlon did not make this backup.")
    return name


class Manifest(Document):
    kind: Kind
    name: str
    """The site's name, or the coordinator's address."""
    marks: tuple[str, ...]
    """Public values of which this folder has one, and no other folder has any."""
    time: str
    files: dict[Annotated[str, AfterValidator(_inside)], str]
    """The SHA-256 of each."""


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_archive(file: Path, manifest: Manifest, folder: Path) -> None:
    """`file` must be new. Only its owner can read it."""
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    # Weights and noise hardly compress, and the log does at any level.
    with os.fdopen(descriptor, "wb") as raw, tarfile.open("", "w:gz", raw, compresslevel=1) as archive:
        listing, first = manifest.model_dump_json(indent=2).encode(), tarfile.TarInfo(MANIFEST)
        first.size = len(listing)
        archive.addfile(first, io.BytesIO(listing))
        for name in manifest.files:
            archive.add(folder / name, name)


def read_manifest(file: Path) -> Manifest:
    """Reads only the start of the file."""
    with _opened(file) as (manifest, _):
        return manifest


def unpack(file: Path, into: Path | None = None) -> Manifest:
    """Check every byte, and write the files into a folder if one is given. Only plain, listed files are taken."""
    with _opened(file) as (manifest, archive):
        awaited = dict(manifest.files)
        while member := archive.next():
            content = archive.extractfile(member) if member.isreg() and member.name in awaited else None
            if content is None:
                raise _damaged(file, f"it holds {member.name!r}, which is not a file on its list")
            target, digest = into / member.name if into else Path(os.devnull), hashlib.sha256()
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as copy:
                while block := content.read(_BLOCK):
                    digest.update(block)
                    copy.write(block)
            if digest.hexdigest() != awaited.pop(member.name):
                raise _damaged(file, f"{member.name} does not have its checksum")
            if into:
                target.chmod(0o644 if member.mode & 0o004 else 0o600)
        if awaited:
            raise _damaged(file, f"it lacks {next(iter(awaited))}")
        # gzip's own checksum is at the very end.
        while archive.fileobj.read(_BLOCK):
            pass
    return manifest


@contextmanager
def _opened(file: Path) -> Iterator[tuple[Manifest, tarfile.TarFile]]:
    if not file.is_file():
        raise UserError(f"There is no file {file}. Give the file that `backup` wrote.")
    foreign = UserError(f"{file} is not a backup by surlon, or its start is damaged. Give a file that `backup` wrote.")
    manifest = None
    try:
        with gzip.open(file) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            first = archive.next()
            if not (first and first.name == MANIFEST and first.isreg() and first.size < _MAX_MANIFEST_BYTES):
                raise foreign
            try:
                listing = json.loads(archive.fileobj.read(first.size))
            except (ValueError, RecursionError):
                raise foreign from None
            manifest = validate(Manifest, listing, file)
            yield manifest, archive
    except EOFError as error:
        raise _damaged(file, "it is cut short") from error
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error) as error:
        raise (_damaged(file, str(error)) if manifest else foreign) from error


def _damaged(file: Path, cause: str) -> UserError:
    return UserError(f"{file} is damaged: {cause}. Nothing was changed. Use another copy, or an earlier backup.")
