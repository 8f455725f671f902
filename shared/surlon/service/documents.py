"""Small versioned JSON files."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import model_validator

from surlon.core.errors import UserError
from surlon.core.files import write_atomically
from surlon.core.settings import Section, validate

FORMAT_VERSION = 1


class Versioned(Section):
    version: int = FORMAT_VERSION

    @model_validator(mode="before")
    @classmethod
    def _readable_version(cls, given: Any) -> Any:
        if isinstance(given, dict) and str(given.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise ValueError(
                f"it has format version {given['version']!r}, and this surlon reads {FORMAT_VERSION}. "
                "Install the release that made it."
            )
        return given


class Document(Versioned):
    max_bytes: ClassVar[int] = 2**22

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                content = file.read(cls.max_bytes + 1)
            if len(content) > cls.max_bytes:
                raise ValueError(f"it is over {cls.max_bytes // 2**20} MiB")
            given = json.loads(content)
            if not isinstance(given, dict) or "version" not in given:
                raise ValueError("it names no format version")
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not a JSON file as surlon writes them: {error}. Get a new copy.") from error
        return validate(cls, given, path)

    def write(self, path: Path, *, private: bool = False) -> None:
        write_atomically(path, self.model_dump_json(indent=2) + "\n", private=private)
