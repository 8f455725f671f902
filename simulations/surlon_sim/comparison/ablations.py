"""PROMISE-AD with one part taken out at a time."""

from dataclasses import replace
from typing import Any

from surlon.core.errors import UserError
from surlon.study.schema import Study
from surlon_sim.comparison.variants import Variant

_OF_THE_MODEL: dict[str, dict[str, Any]] = {
    "no dynamic features": {"changes": False},
    "no linear path": {"linear_path": False},
    "no calibration": {"calibration": "none"},
}
_OF_THE_NETWORK: dict[str, dict[str, Any]] = {
    **{f"{view} view only": {"views": (view,)} for view in ("global", "attention", "latest")},
    "one hazard": {"components": 1},
    **{f"no {loss} loss": {f"{loss}_weight": 0} for loss in ("survival", "focal", "ranking", "smoothness", "balance")},
}


def ablations_of(study: Study, variant: Variant) -> list[Variant]:
    """A part that `variant` already lacks is skipped."""
    ablated = variant.applied_to(study)
    model = ablated.model
    if not ablated.kind.insight:
        raise UserError(
            f"--ablations takes PROMISE-AD apart, but the first model is {model.kind}. Add --models promise."
        )
    own = model.promise.model_dump()
    changes = _OF_THE_MODEL | {name: {"promise": own | keys} for name, keys in _OF_THE_NETWORK.items()}
    variants = [replace(variant.joined(Variant("", {"model": keys})), name=name) for name, keys in changes.items()]
    return [each for each in variants if each.applied_to(study).model.model_dump() != model.model_dump()]
