"""Loading a study, with its paths resolved and its own template packed into it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surlon.core.settings import read_toml, validate
from surlon.study.scans import MNI152, NO_TEMPLATE
from surlon.study.schema import Study

StudySource = Study | Path | str | Mapping[str, Any]


def _with_template(study: Study, folder: Path) -> Study:
    """A study's own template is copied into it, so that sites and the model file need nothing beside the study."""
    if study.scans.template in (MNI152, NO_TEMPLATE) or study.scans.template_image:
        return study
    from surlon.data.scans.template import pack_template

    path = folder / Path(study.scans.template).expanduser()
    scans = study.scans.model_copy(update={"template": path.name, "template_image": pack_template(path)})
    return study.model_copy(update={"scans": scans})


def load_study(source: StudySource) -> Study:
    """Read and validate a study.

    Args:
        source: A TOML file, or a mapping of the same shape. Paths are relative to the file that names them.

    Returns:
        The study, with its defaults filled in.

    Raises:
        UserError: With a line for each wrong key.

    Example:
        >>> data = {"time": "days", "event": "died", "time_unit": "days", "numeric": ["age"]}
        >>> study = load_study({"data": data, "prediction": {"landmarks": [0], "horizons": [365]}})
        >>> study.model.kind
        'surlonformer'
    """
    if isinstance(source, Study):
        return _with_template(source, Path())
    if isinstance(source, Mapping):
        return _with_template(validate(Study, source, "study"), Path())
    path = Path(source)
    study = _with_template(validate(Study, read_toml(path), path), path.parent)
    located = {key: path.parent / value.expanduser() for key, value in study.data if isinstance(value, Path)}
    return study.model_copy(update={"data": study.data.model_copy(update=located)})
