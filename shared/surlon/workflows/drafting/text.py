"""Settings as TOML, each under its own description from the schema."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import tomli_w
from pydantic import BaseModel

from surlon.study.data import DataSettings, DerivedOutcome
from surlon.study.model import ModelSettings
from surlon.study.prediction import PredictionSettings
from surlon.study.scans import ScanSettings

_WIDTH = 110
_Questions = Mapping[str, tuple[Any, str]]


def study_text(
    name: str,
    data: Mapping[str, Any],
    scans: Mapping[str, Any],
    prediction: Mapping[str, Any],
    questions: _Questions,
    omitted: Mapping[str, str],
) -> str:
    lines = [
        *_comment(
            "This study was drafted from the columns' names and values, so read it through, and settle each TO DECIDE. "
            "Keep only inputs that were known at the time of the visit."
        ),
        _assignment("name", name),
        *_table(
            "data",
            DataSettings,
            {key: value for key, value in data.items() if not isinstance(value, dict) or not value},
            {key: question for key, question in questions.items() if key != "wide"},
        ),
    ]
    if omitted:
        lines += ["# Not used:", *(line for key, why in omitted.items() for line in _comment(f"- {key}: {why}."))]
    if wide := data.get("wide") or questions.get("wide", [None])[0]:
        table = "\n".join(["[data.wide]", *(_assignment(measure, columns) for measure, columns in wide.items())])
        lines += ["", *_comment(DataSettings.model_fields["wide"].description or "")]
        lines += _comment(f"TO DECIDE: {questions['wide'][1]}") if "wide" in questions else []
        lines += ["# " * ("wide" in questions) + line for line in table.split("\n")]
    if data.get("categorical"):
        lines += [
            "",
            "[data.categorical]",
            *_comment("The categorical inputs. List every level that any site has. The first is the reference."),
        ]
        lines += [_assignment(column, levels) for column, levels in data["categorical"].items()]
    if "outcome" in data:
        asked = {key.removeprefix("outcome."): value for key, value in questions.items() if key.startswith("outcome.")}
        lines += _table("data.outcome", DerivedOutcome, data["outcome"], asked)
    if scans:
        lines += _table("scans", ScanSettings, scans, {})
    lines += _table("model", ModelSettings, {"kind": ModelSettings().kind}, {})
    return "\n".join([*lines, *_table("prediction", PredictionSettings, prediction, questions), ""])


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap("".join(c if c.isprintable() else " " for c in text), _WIDTH)]


def _assignment(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"{key} = {{}}"
    spread = tomli_w.dumps({key: value}).rstrip()
    # Line breaks inside a string are escaped, so these are all the writer's own.
    compact = re.sub(r"\n +", " ", spread.replace("[\n    ", "[")).replace(",\n]", "]")
    return compact if len(compact) <= _WIDTH else spread


def _table(title: str, schema: type[BaseModel], values: Mapping[str, Any], questions: _Questions) -> Iterator[str]:
    yield from ("", f"[{title}]")
    for name, field in schema.model_fields.items():
        key = field.alias or name
        if key in values or key in questions:
            yield from _comment(field.description or "")
        if key in questions:
            yield from _comment(f"TO DECIDE: {questions[key][1]}")
        if key in values:
            yield _assignment(key, values[key])
        elif key in questions:
            yield from (f"# {line}" for line in _assignment(key, questions[key][0]).split("\n"))
