"""The hash by which a site approves a study."""

import hashlib
import json
from typing import Any

from surlon.study.schema import Study

# Where the data lie is each site's own matter, and who takes part is pinned by the roster's hash.
_NOT_SHARED: dict[str, Any] = {
    "simulation": True,
    "data": {"path", "patients", "site"},
    "federation": {"sites"},
}


def shared_settings(study: Study) -> dict[str, Any]:
    """Every setting that all parties must agree on, with the defaults filled in."""
    return study.model_dump(mode="json", exclude=_NOT_SHARED)


def study_hash(study: Study) -> str:
    settings = json.loads(json.dumps(shared_settings(study)), parse_float=_plain_number)
    # Keys stay unsorted: the order of the categorical columns is the order of the model's inputs.
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()


def _plain_number(text: str) -> float:
    """A default of 0 and a given 0.0 are the same setting."""
    number = float(text)
    return int(number) if number.is_integer() else number
