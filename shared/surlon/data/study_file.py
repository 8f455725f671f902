"""Loading a study, with its paths resolved and its own template packed into it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surlon.core.settings import read_toml, validate
from surlon.study.scans import MNI152, NO_TEMPLATE, template_keys
from surlon.study.schema import Study

StudySource = Study | Path | str | Mapping[str, Any]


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
