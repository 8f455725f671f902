"""The hash by which a site approves a study."""

import hashlib
import json
from typing import Any

from surlon.study.schema import Study
from surlon.study.simulation import SimulationSettings


def _shared(study: Study) -> Study:
    """Where the data lie is each site's own matter, and who takes part is pinned by the roster's hash.

    An encoder is known by its hash, wherever it lies. Sites say what `auto` has found when they are greeted.
    """
    encoder = study.scans.encoder and study.scans.encoder_sha256
    local = {
        "data": study.data.model_copy(update=dict.fromkeys(("path", "patients", "site"))),
        "scans": study.scans.model_copy(update={"found": None, "encoder": encoder}),
        "federation": study.federation.model_copy(update={"sites": ()}),
        "simulation": SimulationSettings(),
    }
    return study.model_copy(update=local)


def shared_settings(study: Study) -> dict[str, Any]:
    """Every setting that all parties must agree on, with the defaults filled in."""
    return _shared(study).model_dump(mode="json", exclude={"simulation"})


def study_hash(study: Study) -> str:
    """Of the settings that differ from their defaults, so that a release that adds a key changes no study's hash."""
    return _hash(_shared(study).model_dump(mode="json", exclude_defaults=True))


def settings_digest(study: Study) -> str:
    """Of the defaults too. It differs between two releases that would read one study file differently."""
    return _hash(shared_settings(study))


def stored_study(settings: dict[str, Any], hashed: str) -> Study | None:
    """The study that had these `shared_settings` and this hash. None if a key or a default has changed since."""
    try:
        study = Study.model_validate(settings)
    except ValueError:
        return None
    return study if study_hash(study) == hashed else None


def _hash(settings: dict[str, Any]) -> str:
    plain = json.loads(json.dumps(settings), parse_float=_plain_number)
    # Keys stay unsorted: the order of the categorical columns is the order of the model's inputs.
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def _plain_number(text: str) -> float:
    """A default of 0 and a given 0.0 are the same setting."""
    number = float(text)
    return int(number) if number.is_integer() else number
