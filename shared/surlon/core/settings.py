"""Settings files: the base of their tables, and reading them with messages that name the file and the key."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.fields import FieldInfo

from surlon.core.errors import UserError
from surlon.core.spelling import nearest, quoted

Settings = TypeVar("Settings", bound=BaseModel)
Ascending = AfterValidator(lambda values: tuple(sorted(set(values))))
"""For a list of numbers that may be typed in any order, or with repeats."""

_IN_TOML_TERMS = {
    "missing": "is required, and is missing. Add it.",
    "tuple_type": "must be a list: put [ and ] around it.",
    "dict_type": "must be a table of keys and values, such as { name = value }.",
    "model_type": "must be a table: put its name in [ and ] on a line of its own, and its keys below.",
    "string_type": "must be text: put quotes around it.",
    "too_short": "must list at least {min_length}, and lists {actual_length}.",
    "too_long": "must list at most {max_length}, and lists more.",
}


def _keyword(field: FieldInfo | None, value: Any) -> Any:
    if field is None or not isinstance(value, str):
        return value
    kinds = field.annotation, *get_args(field.annotation)
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    # Beside free text, such as a path, letter case matters.
    return value.lower() if value.lower() in choices and not {str, Path} & set(kinds) else value


class Section(BaseModel):
    """Frozen settings. An unknown key is an error that suggests the nearest."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        serialize_by_alias=True,
        validate_by_name=True,
    )
    switches: ClassVar[tuple[str, ...]] = ()
    """The keys that fill in others."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in known and key not in cls.model_fields:
                    meant = nearest(str(key), known)
                    hint = f"Did you mean '{meant}'?" if meant else f"The keys are: {', '.join(known)}."
                    raise ValueError(f"unknown key '{key}'. {hint}")
            # "Days" is "days". A switch has been acted on by now, so it must be exact.
            fields = {key: field for key, field in cls.model_fields.items() if key not in cls.switches}
            return {key: _keyword(fields.get(key), value) for key, value in given.items()}
        return given

    def keys_after(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The keys that were given, with `changes` over them. What a changed switch had filled in is dropped."""
        given, old = self.model_dump(exclude_unset=True), {name: getattr(self, name) for name in self.switches}
        if any(old.values()) and any(changes.get(name, value) != value for name, value in old.items()):
            filled = self.model_validate(old).model_dump(exclude_unset=True, exclude=set(old))
            given = {key: value for key, value in given.items() if key not in filled or filled[key] != value}
        return given | changes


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


def _in_plain_words(problem: Mapping[str, Any]) -> str:
    """Pydantic calls every value "Input", which in a study is a predictor."""
    if known := _IN_TOML_TERMS.get(problem["type"]):
        return known.format(**problem.get("ctx", {}))
    if rule := re.fullmatch(r"(?:Input|String) should (.*?)(?:, (?:unable|got) .*)?", problem["msg"]):
        return f"must {rule[1].replace('valid integer', 'whole number').replace('a valid boolean', 'true or false')}."
    return str(problem["msg"]).removeprefix("Value error, ")


def validate(schema: type[Settings], given: Mapping[str, Any], source: Path | str) -> Settings:
    """`given` as a `schema`, or a `UserError` with one line for each wrong key."""
    try:
        return schema.model_validate(dict(given))
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            key = ".".join(str(part) for part in problem["loc"])
            message = _in_plain_words(problem)
            lines.append(f"{source}, {key}: {message}" if key else f"{source}: {message}")
        raise UserError("\n".join(lines)) from error
