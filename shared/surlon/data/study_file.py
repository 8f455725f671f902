"""Loading a study, with its paths resolved, its own template packed into it, and its encoder hashed."""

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


def _with_encoder(study: Study, folder: Path) -> Study:
    """The only place where an encoder is downloaded. Whatever reads scans later takes it from the disk."""
    if not study.scans.encoder:
        return study
    from surlon.data.scans.encoder_files import encoder_files, location

    scans = study.scans.model_copy(update={"encoder": location(study.scans.encoder, folder)})
    found: dict[str, Any] = {"encoder_sha256": encoder_files(scans, download=True).sha256}
    if not (scans.encoder_sha256 and scans.encoder_width):
        from surlon.data.scans.encoder import load_encoder

        found["encoder_width"] = load_encoder(scans).width
    return study.model_copy(update={"scans": scans.model_copy(update=found)})


def _completed(study: Study, folder: Path) -> Study:
    return _with_encoder(_with_template(study, folder), folder)


def load_study(source: StudySource) -> Study:
    """Read and validate a study.

    Args:
        source: A TOML file, or a mapping of the same shape. Paths are relative to the file that names them.

    Returns:
        The study, with its defaults filled in.

    Raises:
        UserError: With a line for each wrong key.

    Examples:
        >>> data = {"time": "days", "event": "died", "time_unit": "days", "numeric": ["age"]}
        >>> study = load_study({"data": data, "prediction": {"landmarks": [0], "horizons": [365]}})
        >>> study.model.kind
        'surlonformer'
    """
    if isinstance(source, Study):
        return _completed(source, Path())
    if isinstance(source, Mapping):
        return _completed(validate(Study, source, "study"), Path())
    path = Path(source)
    study = _completed(validate(Study, read_toml(path), path), path.parent)
    located = {key: path.parent / value.expanduser() for key, value in study.data if isinstance(value, Path)}
    return study.model_copy(update={"data": study.data.model_copy(update=located)})
