"""The reference page of the study file, made from its schema.

python -m surlon.study.reference > docs/study-file.md
"""

import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from surlon.core.settings import Section
from surlon.study.schema import Study

_INTRODUCTION = """\
# The study file

A study is a TOML file. Only `[data]` and `[prediction]` are required. An unknown key is an error. Paths are relative
to the file, and times are in `[data] time_unit`. `surlon init TABLE` drafts a study from your data.

This page is made from the schema by `python -m surlon.study.reference`.
"""
_WORDS = {bool: "true or false", int: "whole number", float: "number", str: "text", Path: "path"}


def reference_page() -> str:
    return "\n".join([_INTRODUCTION, *_tables(Study, "")])


def _tables(section: type[Section], name: str) -> Iterator[str]:
    rows, inner = ["| Key | Value | Default | Meaning |", "|---|---|---|---|"], []
    for key, field in section.model_fields.items():
        key = field.alias or key
        for table, suffix in _sections(field.annotation):
            inner.append((table, f"{name}.{key}{suffix}".lstrip(".")))
        if field.description:
            rows.append(f"| `{key}` | {_in_words(field.annotation)} | {_default(field)} | {field.description} |")
    heading = f"## `[{name}]`\n\n{section.__doc__}" if name else "## Top level"
    yield "\n".join([heading, "", *rows, ""])
    for table, path in inner:
        yield from _tables(table, path)


def _sections(annotation: Any) -> Iterator[tuple[type[Section], str]]:
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation, ""
    for part in get_args(annotation):
        yield from ((table, ".COLUMN" if get_origin(annotation) is dict else rest) for table, rest in _sections(part))


def _in_words(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _in_words(parts[0])
    if origin is Literal:
        return ", ".join(f"`{json.dumps(choice)}`" for choice in parts)
    if origin in (Union, UnionType):
        return " or ".join(_in_words(part) for part in parts if part is not NoneType)
    return "list" if origin is tuple else _WORDS.get(annotation, "table")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default_factory or field.default in (None, (), {}) else f"`{json.dumps(field.default)}`"


if __name__ == "__main__":
    print(reference_page(), end="")
