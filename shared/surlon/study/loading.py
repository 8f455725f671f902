"""Reading TOML settings, with messages that name the file and the key."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from surlon.errors import UserError
from surlon.study.scans import MNI152, NO_TEMPLATE, template_keys
from surlon.study.schema import Study
from surlon.tables.spelling import quoted

Settings = TypeVar("Settings", bound=BaseModel)
StudySource = Study | Path | str | Mapping[str, Any]
_IN_TOML_TERMS = {"missing": "is required.", "tuple_type": "must be a list: put [ and ] around it."}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else ""
        # As Python writes it, a no-break space shows.
        shown = f" The line is {quoted(line)}." if line else ""
        hint = " Write a path with / in place of \\." if "\\" in line else ""
        raise UserError(f"{path} is not valid TOML: {error}.{shown}{hint}") from error


def validate(schema: type[Settings], given: Mapping[str, Any], source: Path | str) -> Settings:
    """`given` as a `schema`, or a `UserError` with one line for each wrong key."""
    try:
        return schema.model_validate(dict(given))
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            key = ".".join(str(part) for part in problem["loc"])
            message = _IN_TOML_TERMS.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
            lines.append(f"{source}, {key}: {message}" if key else f"{source}: {message}")
        raise UserError("\n".join(lines)) from error


def _with_template(study: Study, folder: Path) -> Study:
    if study.scans.template in (MNI152, NO_TEMPLATE) or study.scans.template_image:
        return study
    scans = study.scans.model_copy(update=template_keys(study.scans.template, folder))
    return study.model_copy(update={"scans": scans})


def load_study(source: StudySource) -> Study:
    """A study from a TOML file, or from a mapping of the same shape. Paths are relative to the file that names them."""
    if isinstance(source, Study):
        return source
    if isinstance(source, Mapping):
        return _with_template(validate(Study, source, "study"), Path())
    path = Path(source)
    study = _with_template(validate(Study, read_toml(path), path), path.parent)
    located = {key: path.parent / value.expanduser() for key, value in study.data if isinstance(value, Path)}
    return study.model_copy(update={"data": study.data.model_copy(update=located)})
